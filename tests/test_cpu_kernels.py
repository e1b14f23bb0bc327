"""The fast CPU path: exact, never stale, and out of the way when it must be."""

import copy
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import ultravbert
from tests.support.models import assert_close, tiny_model
from tests.support.processes import ROOT, run
from ultravbert import cpu_kernels, kernel_choice, onednn, weight_cache
from ultravbert.band import Band
from ultravbert.cpu_attention import shifted_attention
from ultravbert.hardware import cpu_has_bfloat16
from ultravbert.int8_kernels import Int8Linear
from ultravbert.norms import RMSNorm

needs_onednn = pytest.mark.skipif(not onednn.has_int8(), reason="the fast path is for x86 CPUs")
FAST_TYPES = [torch.float32, torch.bfloat16] if cpu_has_bfloat16() else [torch.float32]


def plain(model, batch):
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        return model(**batch)[0]


def fast(model, batch):
    with torch.inference_mode():
        return model(**batch)[0]


def sdpa(q, k, v, mask=None):
    heads = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1)


@needs_onednn
@pytest.mark.parametrize("dtype", FAST_TYPES)
@pytest.mark.parametrize("tokens", [400, 1601])
@pytest.mark.parametrize(("offset", "redone"), [(0, []), (30, []), (70, [1]), (200, [1]), (-40, [1]), (-200, [1])])
def test_shifted_attention_and_its_gradient_at_any_size_of_score(dtype, tokens, offset, redone):
    q, k, v = torch.randn(tokens, 4, 16), torch.randn(tokens, 2, 16), torch.randn(tokens, 2, 16)
    # Moves every score of head 1 by the offset, which a softmax ignores.
    k[..., 0], q[..., 0], q[:, 1, 0] = 4, 0, offset
    gradient, calls = torch.randn(q.shape), []

    def results(attention, dtype_used):
        inputs = [x.to(dtype).to(dtype_used).requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
        mixed = attention(*inputs)
        # The first channel of the keys' gradient is rounding noise times the offset.
        return [x[..., 1:] for x in (mixed, *torch.autograd.grad(mixed, inputs, gradient.to(dtype_used)))]

    ours = results(lambda *x: shifted_attention(*x, lambda *y: calls.append(y[0].shape[1]) or sdpa(*y)), dtype)
    assert calls == redone
    for actual, expected in zip(ours, results(sdpa, torch.float64), strict=True):
        assert_close(actual, expected, 1e-4 if dtype == torch.float32 else 0.03)


@needs_onednn
@pytest.mark.parametrize("dtype", FAST_TYPES)
@pytest.mark.parametrize(("window", "offset"), [(8, 0), (128, 0), (300, 0), (128, 200)])
def test_banded_attention_and_its_gradient_across_sequences_and_holes(dtype, window, offset, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "cpu_has_avx512", lambda: True)
    coordinates = torch.cat([torch.arange(250), torch.arange(255, 600), torch.arange(2000, 2174)])
    q, k, v = (torch.randn(len(coordinates), heads, 16).to(dtype) for heads in (4, 2, 2))
    k[..., 0], q[..., 0], q[:, 1, 0] = 4, 0, offset
    inputs, gradient = [x.requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    ours = cpu_kernels.CpuKernels(dtype, dtype).band_attention(*inputs, Band(coordinates, window))
    dense = sdpa(*(x.double() for x in inputs), (coordinates[:, None] - coordinates).abs() <= window).to(dtype)
    found, wanted = ([mixed, *torch.autograd.grad(mixed, inputs, gradient)] for mixed in (ours, dense))
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual[..., 1:], expected[..., 1:], 1e-4 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_gradient_of_the_norm(dtype, bound):
    norm, x = RMSNorm(48, 0.1).to(dtype), (2 + torch.randn(3, 7, 48)).to(dtype).requires_grad_()
    torch.nn.init.normal_(norm.weight, 1)
    gradient, inputs = 1 + torch.randn_like(x), [x, norm.weight]
    exact = F.rms_norm(x.double(), [48], norm.weight.double(), 0.1).to(dtype)
    for actual, expected in zip(*(torch.autograd.grad(y, inputs, gradient) for y in (norm(x), exact)), strict=True):
        assert_close(actual, expected, bound)


@needs_onednn
@pytest.mark.parametrize("avx512", [False, True])
def test_the_routes_of_both_kinds_of_cpu_are_exact(avx512, batch, monkeypatch):
    calls, model = [], tiny_model()
    for module in (cpu_kernels, onednn):
        monkeypatch.setattr(module, "cpu_has_avx512", lambda: avx512)
    monkeypatch.setattr(cpu_kernels, "_MIN_KEYS", 1)
    monkeypatch.setattr(cpu_kernels, "_MAX_AVX2_ROWS", 32)
    monkeypatch.setattr(cpu_kernels, "shifted_attention", lambda *x: calls.append(1) or shifted_attention(*x))
    assert_close(fast(model, batch), plain(model, batch))
    assert bool(calls) == avx512


def merge_an_adapter(model):
    config = peft.LoraConfig(target_modules=["k_proj", "fc2"], init_lora_weights=False)
    peft.get_peft_model(model, config).merge_and_unload()


def take_a_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def replace_a_layer(model):
    model.vision_model.encoder.layers[0].self_attn.v_proj = torch.nn.Linear(32, 32)


CHANGES = [
    merge_an_adapter,
    take_a_step,
    replace_a_layer,
    lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    lambda model: model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True),
    lambda model: model.to(torch.float16).to(torch.float32),
    lambda model: model.vision_model.encoder.layers[1].mlp.fc1.weight.data[17].add_(1),
    lambda model: model.vision_model.encoder.layers[1].mlp.fc1.bias.data[17].add_(5),
    lambda model: model.text_model.layers[1].mlp.up_proj.weight.detach()[17, 3].add_(5),
]


@needs_onednn
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("change", CHANGES)
def test_packed_copies_never_go_stale(change, precision, batch):
    model = tiny_model()
    model.precision = precision
    before = fast(model, batch)
    change(model)
    after = fast(model, batch)
    assert not torch.equal(after, before)
    assert torch.equal(after, fast(copy.deepcopy(model), batch))


@needs_onednn
def test_weights_are_packed_once_and_freed_with_the_model(batch, monkeypatch):
    packed = []
    monkeypatch.setattr(cpu_kernels, "pack", lambda weight: packed.append(1) or onednn.pack(weight))
    model = tiny_model()
    assert_close(fast(model, batch), plain(model, batch), 1e-5)
    with torch.no_grad():
        model(**batch)
    assert len(packed) == 4 * (2 + 3) + 1
    model.to("meta")
    assert not any(module in weight_cache._ENTRIES for module in model.modules())


@pytest.mark.parametrize("precision", [None, pytest.param("int8", marks=needs_onednn)])
def test_hooks_fire_and_training_is_exact(precision, batch):
    model, reference = tiny_model(), tiny_model()
    model.precision = precision
    fast(model, batch)
    assert_close(model(**batch)[0], plain(reference, batch), 1e-5)
    for subject in (model, reference):
        layers = subject.vision_model.encoder.layers
        for layer in (layers[0].self_attn.v_proj, layers[1].mlp.fc1, subject.text_model.layers[0].mlp.up_proj):
            layer.register_forward_hook(lambda _, inputs, output: -output)
    assert_close(fast(model, batch), plain(reference, batch), 1e-5 if precision is None else 0.1)


def test_without_the_private_operators(checkpoint, batch, monkeypatch):
    model = ultravbert.UltraVBertModel.from_pretrained(checkpoint)
    expected = fast(model, batch)
    assert not onednn._exists("mkldnn", "_no_such_operator")
    monkeypatch.setattr(onednn, "_exists", lambda *names: False)
    monkeypatch.setattr(cpu_kernels, "linear", lambda *arguments: pytest.fail("called oneDNN"))
    assert_close(fast(model, batch), expected, 1e-5)
    with pytest.raises(ValueError, match="int8 runs only on x86"):
        ultravbert.UltraVBertModel.from_pretrained(checkpoint, precision="int8")


def test_where_bfloat16_is_slow_the_compute_is_float32(batch, monkeypatch):
    monkeypatch.setattr(kernel_choice, "cpu_has_bfloat16", lambda: False)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model().bfloat16(), config)
    exact = plain(copy.deepcopy(model).float(), batch)
    for states in (fast(model, batch), model(**batch)[0]):
        assert states.dtype == torch.bfloat16
        assert_close(states, exact, 2**-8)


@needs_onednn
def test_int8_is_near_ignores_the_batch_and_is_never_saved(checkpoint, batch, tmp_path):
    model = ultravbert.UltraVBertForMaskedLM.from_pretrained(checkpoint, precision="int8")
    logits, exact = fast(model, batch), plain(tiny_model("ForMaskedLM"), batch)
    assert 1e-4 < (logits - exact).norm() / exact.norm() < 0.03
    model.model.tile_chunk_size = 7
    assert_close(fast(model, {name: rows[2:] for name, rows in batch.items()}), logits[2:], 1e-3)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (tmp_path, checkpoint)))
    assert "int8" not in (tmp_path / "config.json").read_text()


@needs_onednn
def test_int8_products_do_not_saturate():
    layer = torch.nn.Linear(64, 64).requires_grad_(False)
    layer.weight.fill_(1)
    x = torch.tensor([1.0, -1.0]).repeat(16)[None, :, None].expand(1, 32, 64)
    assert_close(Int8Linear((layer,), x)(x, None), layer(x), 0.02)


@needs_onednn
def test_on_a_cpu_with_only_avx2():
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    tests = [__file__, "tests/test_modeling.py", "-k", "(int8 or half_precision or shifted) and not stale"]
    assert (
        "passed"
        in run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, cwd=ROOT, **limits).stdout
    )
