import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ultravbert
from tests.support import models
from ultravbert.tiling import Tiling


@pytest.fixture(scope="module")
def ours():
    return ultravbert.UltraVBertProcessor(ultravbert.UltraVBertImageProcessor(), models.tokenizer())


@pytest.fixture(scope="module")
def theirs():
    return transformers.Idefics3Processor(transformers.UltraVBertImageProcessor(), models.tokenizer(), image_seq_len=64)


@pytest.mark.parametrize(
    ("size", "grid", "tokens"),
    [
        ((1700, 2200), (5, 4), 1393),
        ((2000, 2000), (5, 5), 1723),
        ((4000, 1000), (2, 6), 862),
        ((300, 200), (4, 6), 1656),
        ((3000, 2400), (4, 5), 1392),
        ((1, 1), (5, 5), 1723),
        ((10, 20_000), (6, 1), 470),
        ((20_000, 1), (1, 6), 465),
    ],
)
def test_known_grids(size, grid, tokens, ours):
    image = models.noise(*size)
    inputs = ours(images=image, return_tensors="pt")
    assert inputs["input_ids"].shape == (1, tokens)
    assert inputs["pixel_values"].shape == (1, grid[0] * grid[1] + 1, 512, 512, 3)
    assert inputs["pixel_values"].dtype == torch.uint8
    info = ours.image_processor(image, return_row_col_info=True)
    assert (info["rows"], info["cols"]) == ([[grid[0]]], [[grid[1]]])


def test_200_page_shapes_give_the_ports_ids_and_pixels(ours, theirs):
    rng = np.random.default_rng(0)
    for index in range(200):
        width, height = np.exp(rng.uniform(np.log(40), np.log(2600), 2)).astype(int).tolist()
        image = (models.page if index % 2 else models.noise)(width, height, seed=index)
        options = {
            "size": {"longest_edge": int(rng.choice([300, 512, 1000, 1024, 1536, 2048, 3072]))},
            "max_image_tiles": int(rng.choice([1, 6, 27, 27])),
            "do_image_splitting": index % 10 > 0,
        }
        request = {"text": "Read\n<image>\nTotal <|mask|>", "images": [image], "return_tensors": "pt", **options}
        mine, expected = models.for_built_in(ours(**request)), theirs(**request)
        assert torch.equal(mine["input_ids"], expected["input_ids"]), (width, height, options)
        assert (mine["pixel_values"] - expected["pixel_values"]).abs().mean() * 127.5 < 0.01


@settings(max_examples=3000)
@given(st.integers(20, 9000), st.integers(20, 9000), st.integers(513, 3072), st.integers(1, 40))
def test_grids_match_the_ports(ours, theirs, width, height, edge, tiles):
    options = {"size": {"longest_edge": edge}, "max_image_tiles": tiles}
    expected = theirs.image_processor.get_number_of_image_patches(height, width, options)
    assert ours.image_processor.get_number_of_image_patches(height, width, options) == expected


@pytest.mark.parametrize("size", [1024, {"longest_edge": 1024}])
def test_settings_as_attributes_as_arguments_and_after_a_save(size, tmp_path):
    def views(processor, **arguments):
        return processor(images=models.page(), **arguments)["tile_counts"].tolist()

    processor = ultravbert.UltraVBertProcessor(ultravbert.UltraVBertImageProcessor(), models.tokenizer())
    assert views(processor, size=size) == views(processor, images_kwargs={"size": size}) == [5]
    assert views(processor, max_image_tiles=9) == [10]
    assert views(processor) == [21]
    processor.image_processor.size = size
    assert views(processor) == [5]
    processor.save_pretrained(tmp_path)
    assert views(ultravbert.UltraVBertProcessor.from_pretrained(tmp_path)) == [5]
    assert views(transformers.AutoProcessor.from_pretrained(tmp_path, trust_remote_code=True, size=1536)) == [10]
    assert transformers.AutoImageProcessor.from_pretrained(tmp_path).size["longest_edge"] == 1024
    processor.image_processor.max_image_tiles = 1
    processor.image_processor.save_pretrained(tmp_path)
    assert views(ultravbert.UltraVBertProcessor.from_pretrained(tmp_path)) == [1]


def test_without_resizing_the_cap_still_holds():
    assert Tiling(resize=False).plan((700, 1000)) == ((700, 1000), (2, 2))
    assert Tiling(resize=False).plan((5000, 5000)).grid == (5, 5)


def test_a_grid_beyond_the_tags_is_refused(ours):
    with pytest.raises(ValueError, match=r"2 rows and 8 columns.*6 x 6"):
        ours(images=models.noise(400, 100), size=4096)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "size must be a positive"),
        ({"size": {"height": 5, "width": 5}}, "longest_edge"),
        ({"max_image_tiles": 0}, "max_image_tiles must"),
        ({"image_mean": [0.4, 0.5, 0.6]}, "image_mean must"),
        ({"max_tiles": 3}, "Unknown processor argument: max_tiles"),
    ],
)
def test_bad_settings_are_refused(arguments, message, ours):
    with pytest.raises((ValueError, TypeError), match=message):
        ours(images=models.page(), **arguments)


def test_a_torch_without_lanczos_gives_the_same_tiles(ours, monkeypatch):
    page = models.page(700, 900)
    expected = ours(page, size=1024, return_tensors="pt").pixel_values
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    monkeypatch.delattr(torch.nn.functional, "interpolate")
    actual = ours(page, size=1024, return_tensors="pt").pixel_values
    assert (actual.int() - expected.int()).abs().max() <= 2
