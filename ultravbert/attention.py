"""Attention over a stream of tokens without a ``tokens x tokens`` mask. Shapes are (tokens, heads, head_dim)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from .plain_kernels import Kernels

# Queries per block. Each block reads BLOCK + 2 * window keys, so smaller blocks waste less and multiply slower.
BLOCK = 64


def _key_spans(stream: Tensor, window: int, fill: int = 0) -> Tensor:
    """(tokens, ...) to (blocks, BLOCK + 2 * window, ...): overlapping views of what each block can reach."""
    padding = (0, 0) * (stream.ndim - 1) + (window, window + -len(stream) % BLOCK)
    return F.pad(stream, padding, value=fill).unfold(0, BLOCK + 2 * window, BLOCK).movedim(-1, 1)


def band_mask(coordinates: Tensor, window: int) -> Tensor:
    """(blocks, 1, BLOCK, keys), true where two tokens' coordinates are at most ``window`` apart."""
    keys = _key_spans(coordinates.int(), window, fill=-window - 1)
    queries = keys[:, window : window + BLOCK]
    return (queries[:, None, :, None] - keys[:, None, None, :]).abs() <= window


def band_attention(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, window: int, dropout: float
) -> Tensor:
    blocks = F.pad(q, (0, 0, 0, 0, 0, -len(q) % BLOCK)).unflatten(0, (-1, BLOCK))
    mixed = kernels.attention(blocks, _key_spans(k, window), _key_spans(v, window), mask, dropout)
    return mixed.flatten(0, 1)[: len(q)]


def supports_flash_attention(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def flash_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None) -> Tensor:
    """One CUDA call for all sequences. ``bounds`` holds their int32 starts, and the end of the last."""
    reach = (-1, -1) if window is None else (window, window)
    if (repeats := q.shape[1] // k.shape[1]) > 1:
        # The remote code also meets versions of torch whose ``varlen_attn`` has no ``enable_gqa``.
        k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
    mixed = varlen_attn(q.to(v.dtype), k.to(v.dtype), v, bounds, bounds, longest, longest, window_size=reach)
    assert isinstance(mixed, Tensor)
    return mixed
