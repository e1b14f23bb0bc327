"""Our model against the port in transformers, on the same weights."""

import tempfile

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoModel, AutoModelForMaskedLM, AutoProcessor

import ultravbert
from tests.support import models
from tests.support.models import HEADS, assert_close, built_in, for_built_in, tiny_model
from ultravbert.hardware import cpu_has_bfloat16

_THEIR_NAMES = {"head.decoder.": "lm_head.", "head.": "projection_head."}


def labels_for(head, inputs, problem="single"):
    rows = len(inputs["input_ids"])
    if head == "ForSequenceClassification":
        targets = {"single": torch.arange(rows) % 3, "multi": torch.rand(rows, 3).round(), "one": torch.randn(rows)}
        return {"labels": targets[problem]}
    counted = inputs["attention_mask"].bool() & (torch.rand(inputs["input_ids"].shape) < 0.3)
    return {} if head == "Model" else {"labels": torch.randint(3, counted.shape).where(counted, -100)}


def main_output(outputs, inputs):
    output = outputs.get("logits", outputs.get("last_hidden_state"))
    return output[inputs["attention_mask"].bool()] if output.ndim == 3 else output


def backward(model, inputs):
    outputs = model(**inputs)
    output = main_output(outputs, inputs)
    loss = outputs.get("loss", output.float().sin().mean())
    loss.backward()
    gradients = {}
    for name, parameter in model.named_parameters():
        for ours, theirs in _THEIR_NAMES.items():
            name = ours + name.removeprefix(theirs) if name.startswith(theirs) else name
        if parameter.grad is not None:
            gradients[name] = parameter.grad
    return output.detach(), loss.detach(), gradients


def assert_agree(ours, theirs, inputs):
    output, loss, gradients = backward(ours, inputs)
    their_output, their_loss, their_gradients = backward(theirs, for_built_in(inputs))
    assert_close(output, their_output)
    assert_close(loss, their_loss)
    assert gradients.keys() == their_gradients.keys()
    # A softmax ignores the keys' bias, so that gradient is only rounding noise.
    for name in (name for name in gradients if not name.endswith("k_proj.bias")):
        assert_close(gradients[name], their_gradients[name])
    with torch.no_grad():
        assert_close(main_output(ours(**inputs), inputs), their_output)


@pytest.mark.parametrize(
    ("head", "problem", "config"),
    [
        *((head, "single", {}) for head in HEADS),
        ("ForSequenceClassification", "multi", {"classifier_pooling": "mean"}),
        ("ForSequenceClassification", "one", {"num_labels": 1}),
    ],
)
def test_outputs_losses_and_gradients(head, problem, config, batch, tmp_path):
    ours = tiny_model(head, **config)
    ours.save_pretrained(tmp_path)
    assert_agree(ours, built_in(tmp_path, head), {**batch, **labels_for(head, batch, problem)})


@settings(max_examples=12)
@given(
    head=st.sampled_from(HEADS),
    heads=st.sampled_from([(1, 1), (4, 2), (4, 1), (2, 2)]),
    head_dim=st.sampled_from([4, 8, 24]),
    window=st.sampled_from([1, 5, 63, 64, 70, 500]),
    kinds=st.lists(st.sampled_from(["sliding_attention", "full_attention"]), min_size=1, max_size=4),
    lengths=st.lists(st.integers(2, 200), min_size=1, max_size=4),
    biases=st.booleans(),
    holes=st.booleans(),
)
def test_random_configs(head, heads, head_dim, window, kinds, lengths, biases, holes):
    text = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": head_dim}
    text |= {"sliding_window": window, "layer_types": kinds, "num_hidden_layers": len(kinds)}
    ours = tiny_model(head, text=text | {"attention_bias": biases, "mlp_bias": biases})
    attended = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    if holes:
        attended[:, 2:] &= torch.rand(attended[:, 2:].shape) < 0.7
    inputs = {"input_ids": torch.randint(384, attended.shape), "attention_mask": attended.long()}
    inputs |= labels_for(head, inputs)
    if head in ("ForMaskedLM", "ForTokenClassification"):
        inputs["labels"][0, 0] = 1
    with tempfile.TemporaryDirectory() as folder:
        ours.save_pretrained(folder)
        assert_agree(ours, built_in(folder, head), inputs)


def test_hidden_states_and_attentions(checkpoint, batch):
    asked = {"output_hidden_states": True, "output_attentions": True}
    model = ultravbert.UltraVBertModel.from_pretrained(checkpoint)
    ours = model(**batch, **asked)
    theirs = built_in(checkpoint, attn_implementation="eager")(**for_built_in(batch), **asked)
    attended = batch["attention_mask"].bool()
    assert (len(ours.hidden_states), len(ours.attentions)) == (4, 3)
    for states in (ours.hidden_states, model(**batch, output_hidden_states=True).hidden_states):
        for mine, expected in zip(states, theirs.hidden_states, strict=True):
            assert_close(mine[attended], expected[attended])
    for mine, expected in zip(ours.attentions, theirs.attentions, strict=True):
        assert_close(mine.transpose(1, 2)[attended], expected.transpose(1, 2)[attended])


def test_every_input_of_the_built_in_port(checkpoint, batch):
    ours, theirs = ultravbert.UltraVBertModel.from_pretrained(checkpoint), built_in(checkpoint)
    floats = for_built_in(batch)
    ids, mask, pixels = floats["input_ids"], floats["attention_mask"], floats["pixel_values"]
    asked = {"output_hidden_states": True}
    features, their_features = ours.get_image_features(pixels, **asked), theirs.get_image_features(pixels, **asked)
    assert_close(features.last_hidden_state, their_features.last_hidden_state)
    assert_close(torch.stack(features.hidden_states), torch.stack(their_features.hidden_states))
    assert [row.shape for row in features.pooler_output[::2]] == [
        row.shape for row in their_features.pooler_output[::2]
    ]
    square = (mask[:, None, None, :] & mask.new_ones(mask.shape[1], mask.shape[1]).tril()).bool()

    for inputs in [
        floats | {"pixel_attention_mask": torch.ones_like(pixels[:, :, 0])},
        floats | {"position_ids": 3 * torch.arange(ids.shape[1])[None]},
        floats | {"attention_mask": square},
        {"input_ids": ids, "pixel_values": pixels},
        {"inputs_embeds": ours.get_input_embeddings()(ids), "attention_mask": mask, "pixel_values": pixels},
        {"input_ids": ids, "attention_mask": mask, "image_hidden_states": features.pooler_output},
    ]:
        assert_close(ours(**inputs)[0][mask.bool()], theirs(**inputs)[0][mask.bool()])


def test_uint8_tiles_make_the_built_in_port_raise(checkpoint, batch):
    with pytest.raises((ValueError, RuntimeError)):
        built_in(checkpoint)(**batch)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """Every head on one encoder of the card's size, in bfloat16 and in the released layout."""
    with torch.device("meta"):
        model = ultravbert.UltraVBertForMaskedLM(ultravbert.UltraVBertConfig(num_labels=3))
    model = models.randomize(model.to_empty(device="cpu")).bfloat16()
    folder = tmp_path_factory.mktemp("full-size")
    model.save_pretrained(folder)
    ultravbert.UltraVBertProcessor(ultravbert.UltraVBertImageProcessor(), models.tokenizer(49_152)).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def full_size_batch(full_size):
    processor = ultravbert.UltraVBertProcessor.from_pretrained(full_size, size=512)
    texts = ["<image>" + models.PROSE * 12, "Total <|mask|>"]
    inputs = processor(text=texts, images=[models.page(850, 1100)], return_tensors="pt")
    assert inputs["input_ids"].shape[1] > 3 * 128
    return inputs


@pytest.mark.parametrize("head", HEADS)
def test_full_size_in_float32(head, full_size, full_size_batch):
    ours, theirs = (
        getattr(library, f"UltraVBert{head}").from_pretrained(full_size, dtype=torch.float32)
        for library in (ultravbert, transformers)
    )
    if hasattr(ours, "classifier"):
        theirs.classifier.load_state_dict(ours.classifier.state_dict())
    assert_agree(ours, theirs, {**full_size_batch, **labels_for(head, full_size_batch)})


def test_full_size_in_bfloat16_is_as_near_float32_as_the_port_is(full_size, full_size_batch):
    inputs = {**full_size_batch, **labels_for("ForMaskedLM", full_size_batch)}

    def results(model, inputs):
        with torch.no_grad():
            found = [main_output(model(**inputs), inputs)]
        # Where bfloat16 is emulated, the port's backward pass takes over five minutes.
        if cpu_has_bfloat16():
            output, _, gradients = backward(model, inputs)
            found.append(output)
            for part in ("vision", "text"):
                found.append(torch.cat([each.flatten() for name, each in sorted(gradients.items()) if part in name]))
        return found

    exact = results(built_in(full_size, "ForMaskedLM", dtype=torch.float32), for_built_in(inputs))
    theirs = results(built_in(full_size, "ForMaskedLM", dtype=torch.bfloat16), for_built_in(inputs))
    ours = results(ultravbert.UltraVBertForMaskedLM.from_pretrained(full_size), inputs)
    for mine, other, truth in zip(ours, theirs, exact, strict=True):
        assert mine.dtype == torch.bfloat16
        assert (mine - truth).norm() <= 1.1 * (other - truth).norm()


def test_the_snippets_on_the_card(full_size, tmp_path):

    models.page(4000, 500).save(tmp_path / "page.png")
    page = Image.open(tmp_path / "page.png")
    options = {"trust_remote_code": True, "dtype": torch.bfloat16, "device_map": "auto"}
    processor = AutoProcessor.from_pretrained(full_size, trust_remote_code=True)
    model = AutoModelForMaskedLM.from_pretrained(full_size, **options)
    assert type(model).__module__.startswith("transformers_modules")
    assert model.num_parameters() == 293_115_648
    inputs = processor(text="<image>The table reports revenue in <|mask|>.", images=[page], return_tensors="pt")
    inputs = inputs.to(model.device)
    with torch.no_grad():
        logits = model(**inputs).logits
    masked_logits = logits[inputs.input_ids == processor.tokenizer.mask_token_id]
    assert masked_logits.shape == (1, 49_280)
    assert len(processor.tokenizer.batch_decode(masked_logits.argmax(dim=-1)[:, None])) == 1

    encoder = AutoModel.from_pretrained(full_size, **options)
    inputs = processor(text="<image>", images=[page], return_tensors="pt").to(encoder.device)
    with torch.no_grad():
        states = encoder(**inputs).last_hidden_state
    assert (states.shape, states.dtype) == ((1, 66 * 6 + 1 + 68, 768), torch.bfloat16)
    assert states.isfinite().all()
