"""Cut the starter's training pages into their tiles, each with queries from the words printed on it.

A tile is a tenth of a page to encode, and is already in the feature cache.
"""

import csv
import random
import re
from collections.abc import Iterator
from pathlib import Path

import pypdfium2 as pdfium
import typer
from PIL import Image

from ultravbert import UltraVBertImageProcessor
from ultravbert.checkpoints.starter import LONGEST_EDGE
from ultravbert.documents.pages import Page, list_pages
from ultravbert.documents.text_layer import clean_text

COL_QUERIES, BI_QUERIES = 2, 32
BI_TILE_STEP = 3
_LINE_WORDS = 6


def main(pages: Path, out: Path) -> None:
    """Write OUT/*.png, with OUT/col.csv and OUT/bi.csv."""
    out.mkdir(parents=True)
    kept = {}
    for page in list_pages(sorted(pages.glob("*.pdf"))):
        for number, (tile, text) in enumerate(_tiles(page)):
            if len(lines := _whole_lines(text)) >= COL_QUERIES:
                name = f"{page.path.stem}-{page.number}-{number}.png"
                tile.save(out / name, compress_level=1)
                kept[name] = lines
    col = {name: [" ".join(words[:_LINE_WORDS]) for words in lines] for name, lines in kept.items()}
    _write(out / "col.csv", col, COL_QUERIES)
    _write(out / "bi.csv", {name: _short_phrases(kept[name]) for name in list(kept)[::BI_TILE_STEP]}, BI_QUERIES)


def _write(path: Path, phrases: dict[str, list[str]], per_tile: int) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["query", "file"])
        for name, own in phrases.items():
            table.writerows([phrase, name] for phrase in random.Random(name).sample(own, min(per_tile, len(own))))


def _tiles(page: Page) -> Iterator[tuple[Image.Image, str]]:
    processor, sheet = UltraVBertImageProcessor(size=LONGEST_EDGE), pdfium.PdfDocument(page.path)[page.number - 1]
    if sheet.get_rotation():
        return
    tiles, [[grid]] = processor.tile([[page.render(processor.tiling())]])
    left, bottom, right, top = sheet.get_bbox()
    width, height, layer = (right - left) / grid.columns, (top - bottom) / grid.rows, sheet.get_textpage()
    for index in range(grid.rows * grid.columns):
        x, y = left + index % grid.columns * width, top - index // grid.columns * height
        yield Image.fromarray(tiles["pixel_values"][0, index]), layer.get_text_bounded(x, y - height, x + width, y)


def _whole_lines(text: str) -> list[list[str]]:
    # The tile's edges may cut through its outer lines and words.
    lines = (clean_text(line).split()[1:-1] for line in text.splitlines()[1:-1])
    return [words for words in lines if _has_content(words[:_LINE_WORDS], 2)]


def _has_content(words: list[str], count: int) -> bool:
    return sum(bool(re.search("[A-Za-z]{4}", word)) for word in words) >= count


def _short_phrases(lines: list[list[str]]) -> list[str]:
    """These are harder to place than a user's, and teach more for their cost."""
    spans = [
        words[start : start + length] for words in lines for length in (2, 3, 4) for start in range(len(words) - 1)
    ]
    return sorted({" ".join(span) for span in spans if _has_content(span, 1)})


if __name__ == "__main__":
    typer.run(main)
