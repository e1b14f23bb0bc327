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

QUERIES_PER_TILE = 2


def main(pages: Path, out: Path) -> None:
    """Write OUT/*.png and OUT/queries.csv."""
    out.mkdir(parents=True)
    with (out / "queries.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["query", "file"])
        for page in list_pages(sorted(pages.glob("*.pdf"))):
            for number, (tile, text) in enumerate(_tiles(page)):
                if len(phrases := _phrases(text)) >= QUERIES_PER_TILE:
                    name = f"{page.path.stem}-{page.number}-{number}.png"
                    tile.save(out / name, compress_level=1)
                    table.writerows([phrase, name] for phrase in random.Random(name).sample(phrases, QUERIES_PER_TILE))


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


def _phrases(text: str) -> list[str]:
    # The tile's edges may cut through its outer lines and words.
    lines = (clean_text(line).split()[1:-1][:6] for line in text.splitlines()[1:-1])
    return [" ".join(words) for words in lines if sum(bool(re.search("[A-Za-z]{4}", word)) for word in words) >= 2]


if __name__ == "__main__":
    typer.run(main)
