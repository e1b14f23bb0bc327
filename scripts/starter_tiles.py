"""Cut the starter's training pages into their tiles, each with queries from the words printed on it.

A tile is a tenth of a page to encode, and at the starter's own size is already in the feature cache.
"""

import csv
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pypdfium2 as pdfium
import typer
from PIL import Image

from ultravbert import UltraVBertImageProcessor
from ultravbert.checkpoints.starter import LONGEST_EDGE
from ultravbert.documents.pages import Page, list_pages
from ultravbert.documents.text_layer import clean_text

type Lines = list[list[str]]

LINE_QUERIES, SHORT_QUERIES = 2, 32
PHRASE_TILE_STEP = 3
# The manuals are set in large type. At this size their tiles are as dense as a report's in columns.
SMALL_PRINT_EDGE, SMALL_PRINT_TILES = 1024, 420
_LINE_WORDS = 6


def main(pages: Path, out: Path) -> None:
    """Write OUT/*.png, with OUT/lines.csv, OUT/phrases.csv and OUT/small.csv."""
    out.mkdir(parents=True)
    listed = list_pages(sorted(pages.glob("*.pdf")))
    tiles = _save_tiles(listed, LONGEST_EDGE, out)
    starts = {name: [" ".join(words[:_LINE_WORDS]) for words in lines] for name, lines in tiles.items()}
    _write(out / "lines.csv", starts, LINE_QUERIES)
    phrases = {name: _short_phrases(tiles[name]) for name in list(tiles)[::PHRASE_TILE_STEP]}
    _write(out / "phrases.csv", phrases, SHORT_QUERIES)
    small = {name: _short_phrases(lines) for name, lines in _save_tiles(listed, SMALL_PRINT_EDGE, out).items()}
    fullest = sorted(small, key=lambda name: -len(small[name]))[:SMALL_PRINT_TILES]
    found = Counter(phrase.lower() for phrases in small.values() for phrase in phrases)
    unique = {name: [phrase for phrase in small[name] if found[phrase.lower()] == 1] for name in fullest}
    _write(out / "small.csv", unique, SHORT_QUERIES)


def _save_tiles(pages: list[Page], edge: int, out: Path) -> dict[str, Lines]:
    kept = {}
    for page in pages:
        for number, (tile, text) in enumerate(_tiles(page, edge)):
            if len(lines := _whole_lines(text)) >= LINE_QUERIES:
                name = f"{page.path.stem}-{page.number}-{number}{'' if edge == LONGEST_EDGE else '-small'}.png"
                tile.save(out / name, compress_level=1)
                kept[name] = lines
    return kept


def _write(path: Path, phrases: dict[str, list[str]], per_tile: int) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["query", "file"])
        for name, own in phrases.items():
            table.writerows([phrase, name] for phrase in random.Random(name).sample(own, min(per_tile, len(own))))


def _tiles(page: Page, edge: int) -> Iterator[tuple[Image.Image, str]]:
    processor, sheet = UltraVBertImageProcessor(size=edge), pdfium.PdfDocument(page.path)[page.number - 1]
    if sheet.get_rotation():
        return
    tiles, [[grid]] = processor.tile([[page.render(processor.tiling())]])
    left, bottom, right, top = sheet.get_bbox()
    width, height, layer = (right - left) / grid.columns, (top - bottom) / grid.rows, sheet.get_textpage()
    for index in range(grid.rows * grid.columns):
        x, y = left + index % grid.columns * width, top - index // grid.columns * height
        yield Image.fromarray(tiles["pixel_values"][0, index]), layer.get_text_bounded(x, y - height, x + width, y)


def _whole_lines(text: str) -> Lines:
    # The tile's edges may cut through its outer lines and words.
    lines = (clean_text(line).split()[1:-1] for line in text.splitlines()[1:-1])
    return [words for words in lines if _has_content(words[:_LINE_WORDS], 2)]


def _has_content(words: list[str], count: int) -> bool:
    return sum(bool(re.search("[A-Za-z]{4}", word)) for word in words) >= count


def _short_phrases(lines: Lines) -> list[str]:
    """These are harder to place than a user's, and teach more for their cost."""
    spans = [
        words[start : start + length] for words in lines for length in (2, 3, 4) for start in range(len(words) - 1)
    ]
    return sorted({" ".join(span) for span in spans if _has_content(span, 1)})


if __name__ == "__main__":
    typer.run(main)
