"""Loading every layout, and saving without loss."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ultravbert
from tests.support import models
from tests.support.models import assert_close, built_in, for_built_in, tiny_model


@pytest.fixture
def tensors(checkpoint):
    return load_file(checkpoint / "model.safetensors")


def released(folder, tensors):
    return models.write_released_layout(folder / "released", tensors, models.tiny_config())


def test_we_save_the_released_names(tensors):
    assert {"head.linear1.weight", "head.decoder.weight", "model.connector.norm.weight"} <= tensors.keys()
    pooling = [name for name in tensors if name.startswith("model.vision_model.head.")]
    assert len(pooling) == 11 and "model.vision_model.head.attention.out_proj.weight" in pooling


@pytest.mark.parametrize("doubled", [False, True])
def test_the_released_layout_survives_a_load_and_a_save(doubled, tensors, batch, tmp_path):
    stored = {name.replace("vision_model.", "vision_model." * (1 + doubled)): t for name, t in tensors.items()}
    model = ultravbert.UltraVBertForMaskedLM.from_pretrained(released(tmp_path, stored))
    assert_close(model(**batch).logits, tiny_model("ForMaskedLM")(**batch).logits, 1e-6)
    assert not any(p.requires_grad for p in model.model.vision_model.head.parameters())
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), tensors, rtol=0, atol=0)


def test_a_retriever_has_no_prefix_and_no_head(tensors, batch, tmp_path):
    encoder = {name.removeprefix("model."): t for name, t in tensors.items() if name.startswith("model.")}
    folder = released(tmp_path, encoder)
    expected = tiny_model("ForMaskedLM").model(**batch)[0]
    assert_close(ultravbert.UltraVBertModel.from_pretrained(folder)(**batch)[0], expected, 1e-6)
    tagger = ultravbert.UltraVBertForTokenClassification.from_pretrained(folder)
    assert_close(tagger.model(**batch)[0], expected, 1e-6)
    assert tagger.classifier.weight.std().item() == pytest.approx(0.02, rel=0.3)


@pytest.mark.parametrize("original_format", [False, True])
def test_what_the_built_in_port_saves(original_format, checkpoint, tensors, tmp_path):
    built_in(checkpoint, "ForMaskedLM").save_pretrained(tmp_path / "port", save_original_format=original_format)
    ultravbert.UltraVBertForMaskedLM.from_pretrained(tmp_path / "port").save_pretrained(tmp_path / "ours")
    torch.testing.assert_close(load_file(tmp_path / "ours/model.safetensors"), tensors, rtol=0, atol=0)


def test_a_tower_without_its_pooling_head_stays_without(tensors, tmp_path):
    headless = {name: tensor for name, tensor in tensors.items() if "vision_model.head" not in name}
    ultravbert.UltraVBertForMaskedLM.from_pretrained(released(tmp_path, headless)).save_pretrained(tmp_path / "again")
    assert load_file(tmp_path / "again/model.safetensors").keys() == headless.keys()
    assert not built_in(tmp_path / "again").config.vision_config.vision_use_head


def test_an_unneeded_head_is_dropped_quietly(checkpoint):
    for model_class in (ultravbert.UltraVBertModel, ultravbert.UltraVBertForSequenceClassification):
        _, report = model_class.from_pretrained(checkpoint, output_loading_info=True)
        assert not report["unexpected_keys"]


@pytest.mark.parametrize("head", models.HEADS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.connector.norm.weight": None}, r"1 encoder weights are missing \(.*connector.norm.weight"),
        ({"model.vision_model.head.probe": None}, "missing"),
        ({"model.text_model.layers.3.mlp.up_proj.weight": torch.ones(2)}, "unused"),
        ({"model.text_model.norm.weight": torch.ones(2)}, "wrong shape"),
    ],
)
def test_a_faulty_encoder_is_an_error(head, change, message, tensors, tmp_path):
    folder = released(tmp_path, {name: t for name, t in (tensors | change).items() if t is not None})
    with pytest.raises(ValueError, match=message):
        getattr(ultravbert, f"UltraVBert{head}").from_pretrained(folder, ignore_mismatched_sizes=True)


def test_a_faulty_encoder_under_an_adapter_is_an_error(tensors, batch, tmp_path):
    base = released(tmp_path, tensors)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(ultravbert.UltraVBertForMaskedLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = ultravbert.UltraVBertForMaskedLM.from_pretrained(tmp_path / "adapter", config=base)
    assert_close(loaded(**batch).logits, adapted(**batch).logits, 1e-5)
    del tensors["model.text_model.norm.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, base / "model.safetensors")
    with pytest.raises(ValueError, match="missing"):
        ultravbert.UltraVBertForMaskedLM.from_pretrained(tmp_path / "adapter", config=base)


def test_the_built_in_classes_run_our_repo_with_equal_outputs(checkpoint):
    request = {"text": ["<image>Total <|mask|>", "a<image>"], "images": [models.page(), models.page(300, 70)]}
    request |= {"padding": True, "return_tensors": "pt"}
    their_processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    assert type(their_processor) is transformers.Idefics3Processor
    theirs, ours = their_processor(**request), ultravbert.UltraVBertProcessor.from_pretrained(checkpoint)(**request)
    assert torch.equal(theirs["input_ids"], ours["input_ids"])
    assert_close(for_built_in(ours)["pixel_values"], theirs["pixel_values"], 1e-6)
    port = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint)
    mask = ours["attention_mask"].bool()
    assert_close(tiny_model("ForMaskedLM")(**ours).logits[mask], port(**theirs).logits[mask])


def test_saving_keeps_the_owners_card_and_licence(tmp_path):
    for name in ("README.md", "LICENSE"):
        (tmp_path / name).write_text("Mine.")
    tiny_model().save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == (tmp_path / "LICENSE").read_text() == "Mine."
