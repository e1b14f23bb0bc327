"""Image files as documents: one page, or one for each page of a TIFF."""

from pathlib import Path

from PIL import Image

from ultravbert.images import FORMATS, clean, page_frames, reading

from .pdf import RenderSize


class RasterDocument:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._image = Image.open(path, formats=FORMATS)
            self._frames = page_frames(self._image)

    def __len__(self) -> int:
        return len(self._frames)

    def close(self) -> None:
        self._image.close()

    def check(self, index: int) -> None:
        self.render(index)

    def render(self, index: int, size: RenderSize | None = None) -> Image.Image:
        """The page at its own size: scaling pixels is the processor's job."""
        with reading(self.path):
            self._image.seek(self._frames[index])
            page = clean(self._image)
        return page.copy() if page is self._image else page

    def text(self, index: int) -> str:
        return ""
