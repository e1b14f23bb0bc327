"""The GPU path: its logic on the CPU everywhere, and the real thing where there is a GPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support.models import assert_close, tiny_model
from tests.support.processes import EXAMPLE
from ultravbert import cuda_attention, token_layout
from ultravbert.documents.pages import list_pages
from ultravbert.retrieval.page_stream import encode_pages


@pytest.fixture
def varlen_calls(monkeypatch):
    """Puts a dense rendering of ``varlen_attn``'s documented meaning in its place."""
    calls = []

    def varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
        assert cu_seq_q.dtype == torch.int32 and max_q == max_k == cu_seq_q.diff().max()
        calls.append(window_size)
        mixed = []
        for start, end in itertools.pairwise(cu_seq_q.tolist()):
            distance = torch.arange(end - start) - torch.arange(end - start)[:, None]
            mask = None if window_size == (-1, -1) else (-window_size[0] <= distance) & (distance <= window_size[1])
            heads = (x[start:end].transpose(0, 1) for x in (q, k, v))
            mixed.append(F.scaled_dot_product_attention(*heads, mask).transpose(0, 1))
        return torch.cat(mixed)

    monkeypatch.setattr(cuda_attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(token_layout, "supports_flash_attention", lambda device: True)
    return calls


@pytest.mark.parametrize(("holes", "windows"), [(False, [(8, 8), (8, 8), (-1, -1)]), (True, [(-1, -1)])])
def test_variable_length_attention_is_asked_the_right_question(holes, windows, batch, varlen_calls):
    model = tiny_model(text={"num_key_value_heads": 2})
    if holes:
        batch["attention_mask"][1, 5:30] = 0
    expected = model(**batch)[0]
    assert not varlen_calls
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(**batch)[0], expected, 0.05)
    assert varlen_calls == windows


@torch.no_grad()
def test_the_tower_compiles_whole_and_its_layers_share_the_work(batch):
    torch.compiler.reset()
    model, graphs = tiny_model(vision={"num_hidden_layers": 6}), []
    expected = model(**batch)[0]
    model.compile_tower(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_close(model(**batch)[0], expected, 1e-5)
    assert 1 <= len(graphs) <= 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-3), (torch.bfloat16, 0.08), (torch.float16, 0.02)])
def test_on_a_gpu(dtype, bound, batch, processor):
    host, device = (tiny_model(text={"num_key_value_heads": 2}) for _ in range(2))
    device.to("cuda", dtype)
    expected = host(**batch)[0]
    for inputs in (dict(batch), {name: tensor.cuda() for name, tensor in batch.items()}):
        assert_close(device(**inputs)[0].cpu(), expected, bound)
    pages = list_pages([EXAMPLE]) * 9
    streams = (encode_pages(model, processor, pages) for model in (device.compile_tower(), host))
    for actual, states in zip(*streams, strict=True):
        assert_close(actual, states, bound)
