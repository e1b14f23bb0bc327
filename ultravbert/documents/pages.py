"""Opening a file, and choosing and loading its pages."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path

from PIL import Image

from ultravbert.tiling import Tiling

from .pdf import PdfDocument, RenderSize
from .raster import RasterDocument
from .text_layer import clean_text

type Document = PdfDocument | RasterDocument
"""Its methods count pages from 0. Everything that a user sees counts them from 1."""

_TEXTS_PER_OPENING = 128


def open_document(path: str | os.PathLike[str], password: str | None = None) -> Document:
    """Open a PDF or an image, going by its content and not its name."""
    path = Path(path)
    with path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise ValueError(f"{path}: the file is empty.")
    return PdfDocument(path, password) if b"%PDF-" in start else RasterDocument(path)


def fit_to(tiling: Tiling) -> RenderSize:
    """Render straight at the size that ``tiling`` would scale a page to."""
    scaling = Tiling(tiling.longest_edge, tiling.max_tiles, tiling.tile_side, split=tiling.split)
    return lambda size: scaling.plan(size).scaled


def load_pages(
    path: str | os.PathLike[str],
    pages: str | int | Iterable[int] | None = None,
    *,
    longest_edge: int | None = None,
    password: str | None = None,
) -> Iterator[Image.Image]:
    """Yield a file's pages, one at a time, as upright RGB images.

    Args:
        path: A PDF, PNG, JPEG, WebP or TIFF (also GIF, BMP, AVIF, JPEG 2000, PPM).
        pages: Numbers from 1, or a range such as ``"1-3,7,10-"``. All by default.
        longest_edge: The size to render PDF pages at, up to 4,096. By default, the size that the default processor
            would scale them to. Images always keep their own.
        password: For a locked PDF.
    """
    size = fit_to(Tiling() if longest_edge is None else Tiling(longest_edge, split=False))
    document = open_document(path, password)
    numbers = select_pages(document, pages)

    def rendered() -> Iterator[Image.Image]:
        with closing(document):
            for number in numbers:
                yield document.render(number - 1, size)

    return rendered()


@dataclass(frozen=True)
class Page:
    """A page of a file, not yet rendered."""

    path: Path
    number: int

    def render(self, tiling: Tiling, password: str | None = None) -> Image.Image:
        # Opened for each page: PDFium keeps every image and font that it has read until the file is closed.
        with closing(open_document(self.path, password)) as document:
            return document.render(self.number - 1, fit_to(tiling))

    def text(self, password: str | None = None) -> str:
        """The text layer on one line, which is empty for a scan."""
        [text] = page_texts([self], password)
        return text


def page_texts(pages: Iterable[Page], password: str | None = None) -> Iterator[str]:
    """Each page's ``text``. Neighbours share an opening of their file, which takes time in proportion to its length."""
    for path, run in groupby(pages, key=lambda page: page.path):
        for some in batched(run, _TEXTS_PER_OPENING, strict=False):
            with closing(open_document(path, password)) as document:
                yield from (clean_text(document.text(page.number - 1)) for page in some)


def list_pages(files: Iterable[Path], pages: str | int | None = None, password: str | None = None) -> list[Page]:
    """The chosen pages of each file, all checked now so that a bad one cannot end a long run."""
    listed = []
    for path in dict.fromkeys(files):
        with closing(open_document(path, password)) as document:
            for number in select_pages(document, pages):
                document.check(number - 1)
                listed.append(Page(path, number))
    return listed


def select_pages(document: Document, pages: str | int | Iterable[int] | None) -> list[int]:
    """The chosen page numbers, in the order given and each once. A range stops at the last page."""
    count = len(document)
    if pages is None:
        return list(range(1, count + 1))
    numbers = _parse_ranges(pages, count) if isinstance(pages, str) else [pages] if isinstance(pages, int) else pages
    chosen = list(dict.fromkeys(numbers))
    for number in chosen:
        if not 1 <= number <= count:
            raise ValueError(f"{document.path}: there is no page {number}; its pages run from 1 to {count}.")
    return chosen


def _parse_ranges(text: str, count: int) -> Iterator[int]:
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:([-\N{EN DASH}])\s*(\d*)\s*)?", part)
        if match is None or (match[3] and int(match[3]) < int(match[1])):
            raise ValueError(f"{text!r} is not a choice of pages; write it like 2, 1-3 or 1,4-6,9-.")
        first = int(match[1])
        yield first
        if match[2]:
            yield from range(first + 1, min(int(match[3] or count), count) + 1)
