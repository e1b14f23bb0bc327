import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import models
from ultravbert.checkpoints.convert import convert


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("head", models.HEADS)
def test_a_released_repo_moves_onto_our_code_unchanged(head, dtype, tmp_path):
    original = models.tiny_model(head).to(dtype)
    original.save_pretrained(tmp_path / "scratch")
    tensors = load_file(tmp_path / "scratch/model.safetensors")
    source = models.write_released_layout(tmp_path / "released", tensors, original.config)
    kept = {
        "README.md": "Their card.",
        "modules.json": "[]",
        "1_Dense/config.json": "{}",
        "1_Dense/model.safetensors": "",
    }
    (source / "1_Dense").mkdir()
    for name, text in kept.items():
        (source / name).write_text(text)

    out = tmp_path / "out"
    convert(source, out)
    torch.testing.assert_close(load_file(out / "model.safetensors"), tensors, rtol=0, atol=0)
    assert {name: (out / name).read_text() for name in kept} == kept
    assert not (out / "theirs.py").exists()
    inputs = transformers.AutoProcessor.from_pretrained(out, trust_remote_code=True)(models.page(), return_tensors="pt")
    assert inputs["tile_counts"].tolist() == [21]
    auto_class = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    assert torch.equal(auto_class.from_pretrained(out, trust_remote_code=True)(**inputs)[0], original(**inputs)[0])


def test_nothing_is_overwritten(checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    with pytest.raises(FileExistsError, match="new or empty"):
        convert(checkpoint, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
