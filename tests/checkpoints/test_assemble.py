import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ultravbert
from tests.support import models
from tests.support.models import assert_close
from ultravbert.checkpoints.assemble import assemble_from_encoders

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """An UltraBERT in its released layout and a whole SigLIP, with the models that they hold."""
    folder = tmp_path_factory.mktemp("parents")
    fields = SIZES | {"vocab_size": 384, "attention_windows": [8, 8, 0], "rope_theta": [1e3, 1e3, 1e5]}
    text = transformers.UltrabertForMaskedLM(transformers.UltrabertConfig(**fields, prediction_head_size=24))
    text.load_state_dict({name: t.bfloat16() for name, t in models.randomize(text).state_dict().items()})
    models.word_tokenizer().save_pretrained(folder / "text")
    (folder / "text/config.json").write_text(json.dumps(fields | {"model_type": "ultrabert"}))
    names = {name: name.replace("model.", "ultrabert.").replace("head.decoder", "cls") for name in text.state_dict()}
    save_file({names[name]: t for name, t in text.state_dict().items()}, folder / "text/model.safetensors")

    config = transformers.SiglipConfig(text_config=SIZES, vision_config=SIZES | {"image_size": 32, "patch_size": 4})
    siglip = models.randomize(transformers.SiglipModel(config).requires_grad_(False)).bfloat16().float()
    siglip.save_pretrained(folder / "vision")
    return folder, text, siglip.vision_model


def test_the_child_computes_what_its_parents_do(parents, tmp_path):
    folder, text, tower = parents
    assemble_from_encoders(folder / "text", folder / "vision", tmp_path / "child", tile_side=32)
    model = ultravbert.UltraVBertForMaskedLM.from_pretrained(tmp_path / "child", dtype=torch.float32)
    processor = ultravbert.UltraVBertProcessor.from_pretrained(tmp_path / "child")

    words = processor(text=models.PROSE, return_tensors="pt")
    logits = model(**words).logits
    assert logits.shape[-1] == 512
    assert_close(logits[..., :384], text(**words).logits)
    assert logits.argmax(-1).max() < 384
    assert processor.tokenizer.convert_tokens_to_ids(models.ADDED) == list(range(384, 424))
    assert model.config.image_token_id == 423

    pixels = models.for_built_in(processor(images=models.page(), return_tensors="pt"))["pixel_values"]
    features = model.get_image_features(pixels)
    assert_close(features.last_hidden_state, tower(pixels[0]).last_hidden_state)
    embeddings = model.get_input_embeddings().weight
    gain = features.pooler_output[0].square().mean().sqrt() / embeddings[:384].square().mean().sqrt()
    assert gain.item() == pytest.approx(10, rel=0.01)
    assert len(embeddings[384:424].unique(dim=0)) == 40
    saved = load_file(tmp_path / "child/model.safetensors")
    assert torch.equal(saved["model.vision_model.head.mlp.fc1.weight"].float(), tower.head.mlp.fc1.weight)
    models.built_in(tmp_path / "child", "ForMaskedLM")


def test_a_tower_of_another_resolution_is_resampled(parents, tmp_path):
    folder, _, tower = parents
    assemble_from_encoders(folder / "text", folder / "vision", tmp_path, tile_side=64)
    model = ultravbert.UltraVBertModel.from_pretrained(tmp_path, dtype=torch.float32)
    pixels = torch.rand(1, 1, 3, 64, 64)
    expected = tower(pixels[0], interpolate_pos_encoding=True).last_hidden_state
    assert_close(model.get_image_features(pixels).last_hidden_state, expected, 0.01)


def test_the_wrong_parent_leaves_nothing_behind(parents, tmp_path):
    with pytest.raises(ValueError, match="siglip, where ultrabert is needed"):
        assemble_from_encoders(parents[0] / "vision", parents[0] / "text", tmp_path / "child")
    assert not list(tmp_path.iterdir())
