"""Passages typeset as varied pages."""

import io
import random
from functools import cache
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
from PIL import Image, ImageFilter
from reportlab.lib.pagesizes import A4, A5, LETTER, landscape
from reportlab.lib.utils import simpleSplit
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFError, TTFont
from reportlab.pdfgen.canvas import Canvas

from ultravbert.documents.folders import find_documents
from ultravbert.documents.pdf import PDFIUM_LOCK

# PDFium carries these, and reportlab the Vera family, so that no machine needs fonts installed.
_STANDARD_FONTS = ("Times-Roman", "Times-Bold", "Times-Italic", "Helvetica", "Helvetica-Bold", "Courier")
_VERA = ("Vera.ttf", "VeraBd.ttf", "VeraIt.ttf")
_SHEETS = (A4, LETTER, A5, landscape(A4))
_SCANNED_SHARE = 0.3


@cache
def font_names(folder: Path | None) -> tuple[str, ...]:
    files = [*_VERA, *map(str, [] if folder is None else find_documents(folder, {".ttf"}))]
    for file in files:
        try:
            pdfmetrics.registerFont(TTFont(file, file))
        except TTFError as error:
            raise OSError(f"{file} is not a usable TrueType font ({error}).") from error
    return (*_STANDARD_FONTS, *files)


def render_passages(
    passages: list[str], longest_edge: int, rng: random.Random, fonts: Path | None = None
) -> tuple[Image.Image, str]:
    """A page, and exactly the text on it: the passages as far as they fit, less any word that the font cannot show."""
    font, size = rng.choice(font_names(fonts)), rng.uniform(9, 18)
    (width, height), margin = rng.choice(_SHEETS), rng.uniform(24, 80)
    leading, gutter = size * rng.uniform(1.1, 1.7), rng.uniform(14, 30)
    columns = rng.choice([count for count in (1, 1, 2, 3) if count == 1 or width / count > 20 * size])
    column_width = (width - 2 * margin - (columns - 1) * gutter) / columns
    lines_per_column = int((height - 2 * margin) / leading)

    lines = []
    for passage in passages:
        words = [word for word in passage.split() if _fits(word, font, size, column_width)]
        lines += [*simpleSplit(" ".join(words), font, size, column_width), ""]
    lines = lines[: columns * lines_per_column]

    file = io.BytesIO()
    canvas = Canvas(file, (width, height), pageCompression=0)
    canvas.setFillColorRGB(*(rng.uniform(0.92, 1) for _ in range(3)) if rng.random() < 0.3 else (1, 1, 1))
    canvas.rect(-1, -1, width + 2, height + 2, stroke=0, fill=1)
    canvas.setFillColorRGB(*(rng.uniform(0, 0.25) for _ in range(3)))
    canvas.setFont(font, size)
    for number, line in enumerate(lines):
        column, row = divmod(number, lines_per_column)
        canvas.drawString(margin + column * (column_width + gutter), height - margin - size - row * leading, line)
    canvas.save()
    with PDFIUM_LOCK, pdfium.PdfDocument(file.getvalue()) as pdf:
        page = pdf[0].render(longest_edge / max(width, height)).to_pil()
    return as_scan(page, rng) if rng.random() < _SCANNED_SHARE else page, " ".join(filter(None, lines))


def _fits(word: str, font: str, size: float, width: float) -> bool:
    face = pdfmetrics.getFont(font)
    if isinstance(face, TTFont):
        has_glyphs = all(ord(letter) in face.face.charToGlyph for letter in word)
    else:
        has_glyphs = len(word.encode("cp1252", "ignore")) == len(word)
    return has_glyphs and word.isprintable() and face.stringWidth(word, size) <= width


def as_scan(page: Image.Image, rng: random.Random) -> Image.Image:
    """The page as an office scanner gives it: grey, skewed by 0.3 to 1.5 degrees, soft, noisy, and a JPEG."""
    angle = rng.choice((-1, 1)) * rng.uniform(0.3, 1.5)
    grey = page.convert("L").rotate(angle, Image.Resampling.BILINEAR, fillcolor=255)
    soft = np.asarray(grey.filter(ImageFilter.GaussianBlur(max(page.size) / 4000)), np.float32)
    noise = np.random.default_rng(rng.getrandbits(64)).standard_normal(soft.shape, np.float32)
    noisy = soft * rng.uniform(0.88, 0.97) + noise * rng.uniform(3, 9)
    file = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=rng.randint(40, 75))
    return Image.open(file).convert("RGB")
