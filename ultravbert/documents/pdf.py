"""PDF pages, through PDFium."""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from ultravbert.tiling import Size

# PDFium must never run in two threads at once, not even on different files.
PDFIUM_LOCK = threading.RLock()
_FLAGS = pdfium_c.FPDF_ANNOT | pdfium_c.FPDF_REVERSE_BYTE_ORDER

type RenderSize = Callable[[Size], Size]
"""The pixels to render, given a page's proportions."""


class PdfDocument:
    def __init__(self, path: Path, password: str | None = None) -> None:
        self.path = path
        if _is_cut_short(path):
            raise ValueError(f"{path}: the PDF is truncated.")
        with self._reading():
            self._pdf = pdfium.PdfDocument(path, password=password)
            self._pdf.init_forms()
            self._count = len(self._pdf)

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        with PDFIUM_LOCK:
            self._pdf.close()

    def check(self, index: int) -> None:
        with self._reading():
            self._pdf.get_page_size(index)

    def render(self, index: int, size: RenderSize) -> Image.Image:
        """The page as a viewer shows it: rotated, cropped, with annotations and form values."""
        with self._reading(), closing(self._pdf[index]) as page:
            # In hundredths of a point, so that whole numbers keep the proportions.
            width, height = size((max(1, round(page.get_width() * 100)), max(1, round(page.get_height() * 100))))
            # page.render takes one scale and rounds up; a single pixel too many would cost a resampling.
            with closing(pdfium.PdfBitmap.new_native(width, height, pdfium_c.FPDFBitmap_BGR, True)) as bitmap:
                bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
                arguments = (bitmap, page, 0, 0, width, height, 0, _FLAGS)
                pdfium_c.FPDF_RenderPageBitmap(*arguments)
                if page.formenv:
                    pdfium_c.FPDF_FFLDraw(page.formenv, *arguments)
                return bitmap.to_pil()

    def text(self, index: int) -> str:
        """The page's text layer, which is empty for a scan."""
        with self._reading(), closing(self._pdf[index]) as page, closing(page.get_textpage()) as layer:
            return layer.get_text_bounded()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with PDFIUM_LOCK:
            try:
                yield
            except pdfium.PdfiumError as error:
                if error.err_code == pdfium_c.FPDF_ERR_PASSWORD:
                    raise ValueError(f"{self.path}: the PDF is locked; it needs the right password.") from error
                raise ValueError(f"{self.path}: the PDF is damaged ({str(error).rstrip('.')}).") from error


def _is_cut_short(path: Path) -> bool:
    """Whether objects follow the last end marker. PDFium would open such a file, and draw the lost pages blank."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = max(data.rfind(b"%%EOF"), data.rfind(b"startxref"))
        return end < 0 or data.find(b" 0 obj", end) >= 0
