import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from tests.support import awkward, models
from ultravbert.images import to_rgb


@pytest.mark.parametrize("name", awkward.FILES)
def test_files_as_people_save_them(name, processor, tmp_path):
    path = awkward.write(name, tmp_path)
    expected = processor(images=awkward.REFERENCE)["pixel_values"].astype(int)
    for source in (path, str(path), Image.open(path)):
        awkward.assert_is_reference(to_rgb(source))
        awkward.assert_is_reference(to_rgb(to_rgb(source)))
        assert np.abs(processor(images=[source])["pixel_values"] - expected).mean() < 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a,
        lambda a: a[..., 0],
        lambda a: a[..., :1],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.uint16) * 257,
        lambda a: a / 255,
        lambda a: a.astype(np.float32),
        lambda a: np.dstack([0 * a, 255 - a[..., 0]]),
        lambda a: torch.tensor(a).permute(2, 0, 1),
        lambda a: (torch.tensor(a).permute(2, 0, 1) / 255).bfloat16().requires_grad_(),
    ],
)
def test_arrays_and_tensors(convert):
    awkward.assert_is_reference(to_rgb(convert(np.array(awkward.REFERENCE.convert("RGB")))))


def test_a_fax_is_given_square_pixels(tmp_path):
    Image.new("1", (1728, 1078)).save(tmp_path / "fax.tif", compression="group4", dpi=(204, 98))
    assert to_rgb(tmp_path / "fax.tif").size == (1728, 2244)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side, tmp_path, monkeypatch):
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    data = bytearray((tmp_path / "huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(ValueError, match=r"huge.png.*150,000,000 pixels"):
        to_rgb(tmp_path / "huge.png")


def test_what_is_not_one_image_is_refused(tmp_path):
    models.page().save(tmp_path / "two.tif", save_all=True, append_images=[models.page()])
    for source, message in [
        (tmp_path / "two.tif", "2 pages.*load_pages"),
        ("report.PDF", "load_pages"),
        (np.full((8, 8, 3), -1.0), "unnormalised"),
        (np.full((8, 8, 3), np.nan), "unnormalised"),
        (np.zeros((8, 8, 8)), "up to 4 channels"),
        (Image.new("RGB", (0, 5)), "0 x 5"),
        (3, "not int"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            to_rgb(source)
