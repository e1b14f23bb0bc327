import copy

import peft
import pytest
import torch
from PIL import Image
from transformers import AutoModelForMaskedLM

import ultravbert
from tests.support import models
from tests.support.models import HEADS, assert_close, tiny_model


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("chunk", [1, 5, None])
@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_a_row_ignores_its_batch_its_padding_and_the_chunk_size(head, chunk, side, processor):
    model = tiny_model(head)
    texts = ["<image>Total", models.PROSE * 4, "<image> and <image>"]
    images = [[models.page()], [], [models.page(200, 40), models.page()]]
    alone = [
        model(**processor(text=t, images=i, return_tensors="pt"))[0][0] for t, i in zip(texts, images, strict=True)
    ]
    model.base_model.tile_chunk_size = chunk
    inputs = processor(text=texts, images=images, padding_side=side, return_tensors="pt")
    for output, mask, expected in zip(model(**inputs)[0], inputs["attention_mask"].bool(), alone, strict=True):
        assert_close(output[mask] if output.ndim == 2 else output, expected, 1e-5)


@pytest.mark.parametrize("grey", [0, 127, 128, 255])
def test_a_flat_tile_is_a_tile_like_any_other(grey, processor, checkpoint):
    inputs = processor(images=[Image.new("L", (85, 110), grey), models.page(200, 40)], return_tensors="pt")
    mask = inputs["attention_mask"].bool()
    expected = models.built_in(checkpoint)(**models.for_built_in(inputs))[0]
    assert_close(ultravbert.UltraVBertModel.from_pretrained(checkpoint)(**inputs)[0][mask], expected[mask])


@torch.no_grad()
def test_padding_and_repeated_tiles_are_never_computed(processor):
    model, seen = tiny_model(), []
    model.vision_model.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
    wide, square = models.noise(96, 32), models.noise(96, 96, seed=1)
    inputs = processor(images=[wide, square, wide], return_tensors="pt")
    states = model(**inputs)[0]
    assert inputs["tile_counts"].tolist() == [4, 10, 4]
    assert sum(seen) == 14
    assert_close(states[2], states[0], 1e-6)
    assert not states[inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head", HEADS)
def test_half_precision_is_finite_and_keeps_its_type(head, dtype, batch):
    model = tiny_model(head, classifier_pooling="mean")
    expected = model(**batch)[0]
    model.to(dtype)
    batch["attention_mask"][3] = 0
    for attentions in (False, True):
        output = model(**batch, output_attentions=attentions)[0]
        assert output.dtype == dtype and output.isfinite().all()
        assert_close(output[:3], expected[:3], 0.08)


def test_packed_rows_do_not_see_each_other(processor):
    model = tiny_model()
    rows = [processor(text=models.PROSE * count, return_tensors="pt")["input_ids"] for count in (2, 1, 1)]
    positions = torch.cat([torch.arange(row.shape[1]) for row in rows])[None]
    expected = torch.cat([model(row)[0] for row in rows], dim=1)
    for attentions in (False, True):
        packed = model(torch.cat(rows, dim=1), position_ids=positions, output_attentions=attentions)[0]
        assert_close(packed, expected, 1e-5)


@torch.no_grad()
def test_a_batch_too_large_for_one_group_of_tokens():
    model, lengths = tiny_model(), torch.tensor([900, 900, 3, 1700, 40, 40])
    ids = torch.randint(384, (6, 1700))
    states = model(ids, torch.arange(1700) < lengths[:, None])[0]
    for row, length in enumerate(lengths):
        assert_close(states[row, :length], model(ids[row : row + 1, :length], output_attentions=True)[0][0])


def test_image_features_can_be_reused(batch):
    model = tiny_model("ForMaskedLM")
    rows = model.get_image_features(batch["pixel_values"], tile_counts=batch["tile_counts"]).pooler_output
    padded = torch.nn.utils.rnn.pad_sequence([row.unflatten(0, (-1, 4)) for row in rows], batch_first=True)
    text = {name: batch[name] for name in ("input_ids", "attention_mask", "tile_counts")}
    for features in (rows, torch.cat(rows), padded):
        assert_close(model(**text, image_hidden_states=features).logits, model(**batch).logits, 1e-5)


def test_logits_can_be_limited_to_some_tokens(batch):
    model, chosen = tiny_model("ForMaskedLM"), batch["input_ids"] == 16
    assert_close(model(**batch, logits_mask=chosen).logits, model(**batch).logits[chosen], 1e-5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: {"pixel_values": None, "tile_counts": None}, "no images were passed"),
        (lambda b: {name: b[name][[2, 1, 0, 3]] for name in ("pixel_values", "tile_counts")}, "their images give"),
        (lambda b: {"pixel_values": models.for_built_in(b)["pixel_values"].flip(0), "tile_counts": None}, "give"),
        (lambda b: {"pixel_values": b["pixel_values"].permute(0, 1, 4, 2, 3)}, "must be uint8"),
        (lambda b: {"tile_counts": b["tile_counts"] + 50}, "tile_counts must"),
        (lambda b: {"attention_mask": b["attention_mask"][:, 1:]}, "attention_mask is"),
        (lambda b: {"images": [models.page()]}, "pass the images to the processor"),
    ],
)
def test_inputs_that_do_not_belong_together_are_refused(spoil, message, batch):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny_model("ForMaskedLM")(**{**batch, **spoil(batch)})


@pytest.mark.parametrize("head", HEADS[1:])
def test_no_labels_at_all_give_a_loss_of_zero(head, batch):
    model = tiny_model(head)
    labels = torch.full((4,) if head == "ForSequenceClassification" else batch["input_ids"].shape, -100)
    loss = model(**batch, labels=labels).loss
    loss.backward()
    assert loss == 0
    assert all(not p.grad.any() for p in model.parameters() if p.requires_grad)


def test_a_text_only_step_gives_the_tower_zero_gradients(processor):
    model = tiny_model("ForMaskedLM").train()
    inputs = processor(text=models.PROSE, return_tensors="pt")
    loss = model(**inputs, labels=inputs["input_ids"]).loss
    loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.any() == ("vision_model" not in name and "connector" not in name), name
    assert_close(loss, model.eval()(**inputs, labels=inputs["input_ids"]).loss, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_changes_nothing(reentrant, batch):
    plain = tiny_model("ForMaskedLM").train()
    checkpointed, calls = copy.deepcopy(plain), []
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    for layer in (checkpointed.model.text_model.layers[0], checkpointed.model.vision_model.encoder.layers[0]):
        layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (plain, checkpointed):
        model.model.tile_chunk_size = 64
        model(**batch, labels=batch["input_ids"]).loss.backward()
    assert len(calls) == 4
    for expected, actual in zip(plain.parameters(), checkpointed.parameters(), strict=True):
        if expected.requires_grad:
            torch.testing.assert_close(actual.grad, expected.grad)


def test_resizing_the_vocabulary(batch, tmp_path):
    model = tiny_model("ForMaskedLM")
    before = model(**batch).logits
    model.resize_token_embeddings(460)
    model.save_pretrained(tmp_path)
    after = ultravbert.UltraVBertForMaskedLM.from_pretrained(tmp_path)(**batch).logits
    assert after.shape[-1] == 460
    assert_close(after[..., :448], before, 1e-5)


@torch.no_grad()
def test_device_map_with_offloading(checkpoint, batch, tmp_path):
    placement = {"model.vision_model": "disk", "model.connector": "cpu", "model.text_model": "disk", "head": "cpu"}
    offloaded = AutoModelForMaskedLM.from_pretrained(
        checkpoint, trust_remote_code=True, device_map=placement, offload_folder=tmp_path
    )
    assert offloaded.model.text_model.norm.weight.is_meta
    assert_close(offloaded(**batch).logits, tiny_model("ForMaskedLM")(**batch).logits, 1e-5)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "out_proj", "fc1", "gate_proj"]])
def test_peft_adapts_the_encoders_and_never_the_pooling_head(targets, checkpoint, batch, tmp_path):
    config = peft.LoraConfig(target_modules=targets, use_dora=True, init_lora_weights=False)
    adapted = peft.get_peft_model(ultravbert.UltraVBertModel.from_pretrained(checkpoint), config)
    adapted(**batch)[0].sin().sum().backward()
    assert all(p.grad is not None for p in adapted.parameters() if p.requires_grad)
    assert not [name for name, p in adapted.named_parameters() if ".head." in name and p.requires_grad]

    adapted.save_pretrained(tmp_path)
    ported = peft.PeftModel.from_pretrained(
        models.built_in(checkpoint, vision_config={"vision_use_head": False}), tmp_path
    )
    mask = batch["attention_mask"].bool()
    with torch.no_grad():
        expected = adapted.eval()(**batch)[0]
        assert_close(ported(**models.for_built_in(batch))[0][mask], expected[mask])
        assert_close(adapted.merge_and_unload()(**batch)[0], expected)


@torch.no_grad()
def test_compiling_gives_the_same_states(batch, processor):
    model = tiny_model()
    assert_close(torch.compile(model, backend="aot_eager")(**batch)[0], model(**batch)[0], 1e-5)
    text = processor(text=[models.PROSE, "Total"], return_tensors="pt")
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(**text)[0], model(**text)[0], 1e-5)


def test_a_new_connector_is_ten_times_the_word_embeddings(batch):
    model = ultravbert.UltraVBertModel(models.tiny_config())
    tokens = torch.cat(model.get_image_features(batch["pixel_values"], tile_counts=batch["tile_counts"]).pooler_output)
    ratio = tokens.square().mean().sqrt() / model.get_input_embeddings().weight.square().mean().sqrt()
    assert ratio.item() == pytest.approx(10, rel=0.03)
