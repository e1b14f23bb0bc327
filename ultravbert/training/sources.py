"""Each kind of source, and how one of its raw rows becomes an example."""

import hashlib
import json
import random
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from ultravbert.documents.folders import PDF, find_documents
from ultravbert.documents.pages import Page, open_document
from ultravbert.documents.text_layer import random_span
from ultravbert.images import to_rgb
from ultravbert.retrieval.image_datasets import decode_image
from ultravbert.tiling import IMAGE, Tiling

from .readers import ListReader, Reader, StreamReader
from .recipe import Recipe, Source
from .rendering import font_names, render_passages

# What the ``words`` and ``copying`` sources draw from. They need no download.
WORDS = ("oak", "elm", "fir", "yew", "ash", "bay", "fig", "box", "gum", "nut", "pod", "sap", "hip", "ivy", "rye", "pea")
_READING_PROMPTS = ("Read the text.", "Transcribe this page.", "What does the page say?", "Write out the text.")
_MIN_PAGE_WORDS = 8
_MAX_SPANS = 24


class Turn(NamedTuple):
    question: str | None
    """``None`` for an answer that follows the page directly, as the text of ``ultravbert fill`` does."""
    answer: str


class Example(NamedTuple):
    images: list[Image.Image]
    turns: list[Turn]


class NoTextError(ValueError):
    """A page with nothing to learn from. It is skipped, but is no sign of a broken source."""


@dataclass
class OpenSource:
    name: str
    category: str
    settings: Source
    reader: Reader
    weight: float = 1.0

    def example(self, raw: Any, tiling: Tiling, rng: random.Random) -> Example:
        match self.settings.kind:
            case "pdfs":
                return _page_example(raw, tiling, rng)
            case "words":
                return words_example(raw, tiling)
            case "copying":
                return Example([], [Turn(" ".join(_words(raw)), " ".join(_words(raw)))])
        row = json.loads(raw) if isinstance(raw, str) else raw
        if self.settings.kind == "passages":
            page, text = render_passages(_passages(row), tiling.longest_edge, rng, self.settings.fonts)
            return Example([page], [Turn(rng.choice(_READING_PROMPTS), text)])
        assert isinstance(self.reader, StreamReader)
        images = [_image(image, self.reader.folder) for image in row.get("images") or []]
        return Example(images, [Turn(_said(turn["user"]), _said(turn["assistant"])) for turn in row["texts"]])


def fingerprint(raw: Any) -> str:
    """Tells a raw row from the others, wherever in a stream it comes."""
    return hashlib.sha256(repr(raw).encode(errors="backslashreplace")).hexdigest()[:32]


def open_sources(recipe: Recipe) -> list[OpenSource]:
    opened: list[OpenSource] = []
    for category, entry in recipe.categories.items():
        first = len(opened)
        for source in entry.sources:
            for subset in source.subsets or [""]:
                name = f"{source.path or source.kind} {subset}".strip()
                opened.append(OpenSource(name, category, source, _reader(source, subset or None)))
        # In proportion to size, a small subset is not repeated thousands of times beside a large one.
        sized = all(each.reader.size and each.settings.weight is None for each in opened[first:])
        for each in opened[first:]:
            each.weight = (each.reader.size if sized else each.settings.weight) or 1.0
    return opened


def _reader(source: Source, subset: str | None) -> Reader:
    if source.kind in ("words", "copying"):
        return ListReader(range(len(WORDS) ** 4))
    if source.kind == "pdfs":
        return ListReader(_pdf_pages(Path(source.path)))
    font_names(source.fonts)
    return StreamReader(source.path, subset, source.split)


def _pdf_pages(folder: Path) -> list[Page]:
    pages = []
    for path in find_documents(folder, PDF):
        try:
            with closing(open_document(path)) as document:
                count = len(document)
        except OSError, ValueError:
            # It stays in as one row, to be skipped and counted with its reason like any other bad one.
            count = 1
        pages += [Page(path, number) for number in range(1, count + 1)]
    if not pages:
        raise ValueError(f"{folder} holds no PDF.")
    return pages


def _page_example(page: Page, tiling: Tiling, rng: random.Random) -> Example:
    """A few runs of the page's words, in no order, so that each has to be found on the page."""
    words = page.text().split()
    if len(words) < _MIN_PAGE_WORDS:
        raise NoTextError("the page has no text layer")
    taken: set[int] = set()
    turns = []
    for _ in range(rng.randint(1, _MAX_SPANS)):
        span = random_span(words, 6, 36, rng)
        # A repeated run would give its masked words away.
        if taken.isdisjoint(span):
            taken.update(span)
            turns.append(Turn(None, " ".join(words[span.start : span.stop])))
    return Example([page.render(tiling)], turns)


def _words(number: int) -> list[str]:
    return [WORDS[number // len(WORDS) ** place % len(WORDS)] for place in range(4)]


def words_example(number: int, tiling: Tiling) -> Example:
    side = tiling.tile_side
    page = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(page)
    for place, word in enumerate(_words(number)):
        draw.text(((0.25 + place % 2 / 2) * side, (0.25 + place // 2 / 2) * side), word, "black", anchor="mm")
    return Example([page], [Turn(None, " " + " ".join(_words(number)))])


def _passages(row: dict[str, Any]) -> list[str]:
    if "text" in row:
        return [row["text"]]
    passages = [*row["positive_passages"], *(row.get("negative_passages") or [])]
    return [f"{passage.get('title') or ''} {passage['text']}" for passage in passages]


def _said(text: str) -> str:
    return text.replace(IMAGE, "").strip()


def _image(stored: str | dict[str, Any], folder: Path) -> Image.Image:
    if isinstance(stored, str) or stored.get("bytes") is None:
        return to_rgb(folder / (stored if isinstance(stored, str) else stored["path"]))
    return decode_image(stored["bytes"], "an image")
