"""Attention over a stream of sequences on a GPU. Shapes are (tokens, heads, head_dim)."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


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
