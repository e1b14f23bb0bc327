"""Any image, as people save them, to upright 8-bit RGB on white."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.request import urlopen

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 150_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}

ImageLike = Image.Image | np.ndarray | torch.Tensor | str | os.PathLike  # type: ignore[type-arg]


def to_rgb(source: ImageLike) -> Image.Image:
    """A clean copy of a PIL image, an array, a tensor, a file or a URL. A clean PIL image is returned as it is."""
    if isinstance(source, Image.Image):
        with reading(getattr(source, "filename", None) or "image"):
            return clean(source)
    if isinstance(source, (np.ndarray, torch.Tensor)):
        return to_rgb(_from_array(source))
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"An image is a PIL image, an array, a tensor or a path, not {type(source).__name__}.")
    name = os.fspath(source)
    if name.lower().endswith(".pdf"):
        raise ValueError(f"{name}: a PDF is not an image; read its pages with ultravbert.load_pages.")
    with _open(name) as file, reading(name):
        image = Image.open(file, formats=FORMATS)
        if (count := len(page_frames(image))) > 1:
            raise ValueError(f"it has {count} pages; read them with ultravbert.load_pages")
        return clean(image)


def _open(name: str) -> BinaryIO:
    return urlopen(name, timeout=30) if name.startswith(("http://", "https://")) else Path(name).open("rb")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn the many ways a decoder fails into one line that names the file."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name}: the image has more than the limit of {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{name}: the file is empty, damaged, or not in a supported format.") from error
    except (OSError, SyntaxError, EOFError, TypeError) as error:
        raise ValueError(f"{name}: the file is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"{name}: {error}.") from error


def page_frames(image: Image.Image) -> list[int]:
    """The frames that are pages. Only TIFF has several: other formats' frames are animation or previews."""
    if image.format != "TIFF":
        return [0]
    pages = []
    for frame in range(getattr(image, "n_frames", 1)):
        image.seek(frame)
        is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        if not is_thumbnail:
            pages.append(frame)
    pages = pages or [0]
    image.seek(pages[0])
    return pages


def clean(image: Image.Image) -> Image.Image:
    """Decode the current frame. Call it within ``reading``."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is outside the limit of 1 to {MAX_PIXELS:,} pixels")
    tiff = dict(getattr(image, "tag_v2", {}))
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in _DEEP_MODES:
        image = _deep_grey_to_8_bits(image, tiff)
    if image.has_transparency_data:
        image = image.convert(_STRAIGHT_ALPHA.get(image.mode, "RGBA")).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return _square_pixels(image, tiff)


def _deep_grey_to_8_bits(image: Image.Image, tiff: dict[int, Any]) -> Image.Image:
    values = np.asarray(image)
    bits = tiff.get(ExifTags.Base.BitsPerSample, (16,))[0]
    grey = _to_8_bits(values, white=2**bits - 1 if image.mode.startswith("I;16") else None)
    # Pillow applies "white is zero" only up to 8 bits.
    if tiff.get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _square_pixels(image: Image.Image, tiff: dict[int, Any]) -> Image.Image:
    """A standard fax has half as many lines to the inch as dots, and is shown stretched."""
    across, down = (float(tiff.get(tag, 0)) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
    if not (down > 0 and 1.5 < across / down < 4.5) or tiff.get(ExifTags.Base.Orientation, 1) > 4:
        return image
    return image.resize((image.width, round(image.height * across / down)), Image.Resampling.LANCZOS)


def _to_8_bits(values: np.ndarray, white: float | None = None) -> np.ndarray:
    """Scale to 0-255. Where the type does not say what white is, it is the least usual maximum that fits."""
    low, high = float(values.min()), float(values.max())
    if not -0.01 <= low <= high < np.inf:
        raise ValueError(f"pixel values run from {low:g} to {high:g}; pass them unnormalised, with 0 as black")
    if white is None:
        usual = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
        # The margin allows for the overshoot of resampling.
        white = next((level for level in usual if high <= level * 1.2), high)
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _from_array(array: np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    # Channels last wins where both fit, unless the first axis is the likelier count of channels.
    if array.ndim == 3 and array.shape[0] <= 4 and (array.shape[2] > 4 or (array.shape[0] == 3 != array.shape[2])):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not 0 < array.shape[0] * array.shape[1] <= MAX_PIXELS:
        raise ValueError(
            f"An image array is (H, W), (H, W, C) or (C, H, W), with up to 4 channels and 1 to {MAX_PIXELS:,} "
            f"pixels; got {array.shape}."
        )
    if array.dtype != np.uint8:
        with reading("image"):
            array = _to_8_bits(array, white={"bool": 1, "uint16": 65535}.get(array.dtype.name))
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
