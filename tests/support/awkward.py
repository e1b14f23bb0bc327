"""One page, saved in the ways that image code gets wrong."""

import numpy as np
from PIL import Image

from tests.support import models

REFERENCE = models.page(340, 440).convert("L")
_GREY = np.asarray(REFERENCE)
_INK = Image.fromarray(255 - _GREY)
_BLACK = Image.new("L", REFERENCE.size)
_DEEP = _GREY.astype(np.uint16) * 257
# What undoes each EXIF orientation's correction.
_STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}


def _oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return REFERENCE.transpose(Image.Transpose[_STORED[orientation]]), {"exif": exif}


def _palette():
    image = Image.frombytes("P", REFERENCE.size, _INK.tobytes())
    image.putpalette([0] * 768)
    return image, {"transparency": bytes(range(256))}


FILES = {
    **{f"exif-{orientation}.jpg": _oriented(orientation) for orientation in _STORED},
    "exif-6.tif": _oriented(6),
    "exif-8.png": _oriented(8),
    "UPPER.JPG": (REFERENCE, {"progressive": True}),
    "cmyk.jpg": (Image.merge("CMYK", [_BLACK, _BLACK, _BLACK, _INK]), {}),
    "rgba.png": (Image.merge("RGBA", [_BLACK, _BLACK, _BLACK, _INK]), {}),
    "rgba.webp": (Image.merge("RGBA", [_BLACK, _BLACK, _BLACK, _INK]), {"lossless": True}),
    "grey-alpha.png": (Image.merge("LA", [_BLACK, _INK]), {}),
    "palette.png": _palette(),
    "16-bit.png": (Image.fromarray(_DEEP), {}),
    "16-bit-keyed.png": (Image.fromarray(np.where(_GREY == 255, 7, _DEEP).astype(np.uint16)), {"transparency": 7}),
    "16-bit.tif": (Image.fromarray(_DEEP), {}),
    "16-bit-big-endian.tif": (Image.fromarray(_DEEP.astype(">u2")), {}),
    "16-bit-white-is-zero.tif": (Image.fromarray(65535 - _DEEP), {"tiffinfo": {262: 0}}),
    "32-bit.tif": (Image.fromarray(_DEEP.astype(np.int32)), {}),
    "float.tif": (Image.fromarray(_GREY / np.float32(255)), {}),
    "with-preview.jpg": (REFERENCE, {"format": "MPO", "save_all": True, "append_images": [_BLACK]}),
    "page.gif": (REFERENCE, {}),
    "really-a-png.jpg": (REFERENCE, {"format": "PNG"}),
}


def write(name, folder):
    image, options = FILES[name]
    image.copy().save(folder / name, quality=95, **options)
    return folder / name


def assert_is_reference(image):
    assert (image.mode, image.size) == ("RGB", REFERENCE.size)
    assert np.abs(np.asarray(image).astype(int) - _GREY[..., None]).mean() < 1
