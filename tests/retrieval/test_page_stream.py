import pytest
import torch
from safetensors import safe_open

from tests.support import models
from ultravbert.documents.pages import Page, list_pages
from ultravbert.retrieval.page_stream import encode_pages
from ultravbert.retrieval.tensor_file import write_tensors


@pytest.fixture
def scan(tmp_path):
    images = [models.page(30 + 25 * seed, seed=seed) for seed in range(7)]
    images[0].save(tmp_path / "scan.tif", save_all=True, append_images=images[1:])
    return list_pages([tmp_path / "scan.tif"]), images


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_pages_come_back_in_order_however_the_work_is_shared(batch_size, workers, scan, processor):
    model = models.tiny_model()
    encoded = encode_pages(model, processor, scan[0], batch_size=batch_size, workers=workers)
    for states, image in zip(encoded, scan[1], strict=True):
        models.assert_close(states, model(**processor(image, return_tensors="pt"))[0][0], 1e-5)


def test_only_a_batch_ahead_is_ever_rendered(scan, processor, monkeypatch):
    rendered, render = [], Page.render
    monkeypatch.setattr(Page, "render", lambda page, *args: rendered.append(page) or render(page, *args))
    for done, _ in enumerate(encode_pages(models.tiny_model(), processor, scan[0]), start=1):
        assert len(rendered) == min(done + 1, 7)


def test_the_streamed_file_is_a_safetensors_file(tmp_path):
    tensors = {'a "b"\\ü/頁:1': torch.randn(3, 5).T, "plain:2": torch.randn(1393, 768).bfloat16()}
    write_tensors(tmp_path / "out.safetensors", list(tensors), tensors.values(), {"model": "é"})
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"model": "é"}
        assert all(torch.equal(file.get_tensor(name), tensor.float()) for name, tensor in tensors.items())


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "out.safetensors").write_text("old")
    with pytest.raises(ValueError, match="shorter"):
        write_tensors(tmp_path / "out.safetensors", ["a", "b"], [torch.ones(2)], {})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
