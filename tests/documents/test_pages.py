import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas

from tests.support import awkward, documents, models
from tests.support.processes import EXAMPLE
from ultravbert import load_pages
from ultravbert.documents import pages as pages_module
from ultravbert.documents.pages import list_pages, page_texts
from ultravbert.tiling import Tiling


def write_pdf(path, size=(200, 300), pages=1, extra=lambda canvas: None, **options):
    """Page n has a red square in its top left corner, n tenths of the width wide."""
    canvas = Canvas(str(path), size, **options)
    for number in range(1, pages + 1):
        canvas.setFillColorRGB(1, 0, 0)
        side = size[0] * number / 10
        canvas.rect(0, size[1] - side, side, side, stroke=0, fill=1)
        extra(canvas)
        canvas.showPage()
    canvas.save()
    return path


def number_of(image):
    return round(10 * (np.asarray(image)[2] == (255, 0, 0)).all(-1).mean())


@pytest.mark.parametrize("name", awkward.FILES)
def test_image_files(name, tmp_path):
    [image] = load_pages(awkward.write(name, tmp_path))
    awkward.assert_is_reference(image)


def test_a_tiff_has_pages_and_its_thumbnail_is_not_one(tmp_path):
    pages = [models.page(40 + 10 * seed, seed=seed) for seed in range(3)]
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tiff", new=True) as file:
        for image, kind in [(pages[0], 2), (models.page(9, 9), 1), (pages[1], 2), (pages[2], 2)]:
            image.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert [image.tobytes() for image in list(load_pages(tmp_path / "scan.tiff"))] == [p.tobytes() for p in pages]


@pytest.mark.parametrize(
    ("pages", "expected"),
    [(None, [1, 2, 3, 4, 5]), (2, [2]), ([3, 1], [3, 1]), ("1-2, 4-", [1, 2, 4, 5]), ("4-999999999999,4", [4, 5])],
)
def test_choosing_pages(pages, expected, tmp_path):
    path = write_pdf(tmp_path / "five.PDF", pages=5)
    assert list(map(number_of, load_pages(path, pages, longest_edge=300))) == expected


@pytest.mark.parametrize("pages", [0, 2, "0-1", "2-", "3-1", "one", "", "1;2"])
def test_impossible_pages_are_refused(pages):
    with pytest.raises(ValueError, match=r"no page|not a choice of pages"):
        load_pages(EXAMPLE, pages)


@pytest.mark.parametrize("size", [(612, 792), (595.3, 841.9), (11_016, 14_256), (720, 405), (3, 5000)])
def test_a_pdf_is_rendered_at_the_size_that_the_processor_wants(size, tmp_path):
    [image] = load_pages(write_pdf(tmp_path / "page.pdf", size))
    assert image.mode == "RGB" and image.getpixel((image.width - 1, image.height - 1)) == (255, 255, 255)
    assert Tiling().plan(image.size).scaled == image.size
    assert image.width == pytest.approx(image.height * size[0] / size[1], abs=3)


def test_rotation_and_cropping_are_applied(tmp_path):
    [turned] = load_pages(write_pdf(tmp_path / "a.pdf", (200, 200), extra=lambda c: c.setPageRotation(90)))
    assert turned.getpixel((turned.width - 5, 5)) == (255, 0, 0)
    [cropped] = load_pages(write_pdf(tmp_path / "b.pdf", cropBox=(0, 250, 100, 300)), longest_edge=400)
    assert (cropped.size, number_of(cropped)) == ((400, 200), 2)


@pytest.mark.parametrize(
    "extra",
    [
        lambda canvas: canvas.acroForm.textfield("Alice", x=50, y=50, fillColor=None, borderWidth=0),
        lambda canvas: canvas.highlightAnnotation("", (50, 50, 150, 70)),
    ],
)
def test_form_values_and_annotations_are_drawn(extra, tmp_path):
    [image] = load_pages(write_pdf(tmp_path / "form.pdf", extra=extra), longest_edge=300)
    assert np.asarray(image)[150:].min() < 230


def test_passwords(tmp_path):
    owner_only = write_pdf(tmp_path / "owner.pdf", encrypt=StandardEncryption("", "owner"))
    locked = write_pdf(tmp_path / "locked.pdf", encrypt="secret")
    assert [number_of(next(pages)) for pages in (load_pages(owner_only), load_pages(locked, password="secret"))] == [
        1,
        1,
    ]
    for password in (None, "wrong"):
        with pytest.raises(ValueError, match=r"locked\.pdf: .*password"):
            load_pages(locked, password=password)


@pytest.mark.parametrize("suffix", ["pdf", "png", "jpg", "tif", "webp"])
@pytest.mark.parametrize(("kept", "message"), [(0, "empty"), (0.01, "damaged|truncated"), (0.6, "damaged|truncated")])
def test_a_file_cut_short_is_named(suffix, kept, message, tmp_path):
    path = tmp_path / f"cut.{suffix}"
    models.noise(99, 99).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"cut\.{suffix}: .*({message})"):
        list_pages([path])


def test_pages_are_decoded_only_when_asked_for(tmp_path):
    path = tmp_path / "two.tif"
    Image.new("L", (9, 9)).save(path, save_all=True, append_images=[models.noise(99, 99)])
    path.write_bytes(path.read_bytes()[:-9000])
    pages = load_pages(path)
    assert next(pages).size == (9, 9)
    with pytest.raises(ValueError, match="truncated"):
        next(pages)


def test_a_long_file_is_not_opened_for_each_pages_text(tmp_path, monkeypatch):
    texts, opened, open_document = [f"page {number}" for number in range(300)], [], pages_module.open_document
    files = [documents.write_pdf(tmp_path / "long.pdf", texts), documents.write_pdf(tmp_path / "short.pdf", ["end"])]
    pages = list_pages(files)
    monkeypatch.setattr(pages_module, "open_document", lambda *given: opened.append(1) or open_document(*given))
    assert list(page_texts(pages)) == [*texts, "end"] and len(opened) == 4
