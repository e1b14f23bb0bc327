"""The heavy operations of the model, in plain PyTorch. Faster versions subclass ``Kernels``."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2FN

from .band import Band

GELU = "gelu_pytorch_tanh"


class Kernels:
    """One forward pass's way of computing, in ``dtype``, with weights stored in ``weight_dtype``."""

    def __init__(self, weight_dtype: torch.dtype, dtype: torch.dtype) -> None:
        self.weight_dtype = weight_dtype
        self.dtype = dtype

    def call(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Run a module through its own ``forward``, with its hooks and adapters."""
        if self.dtype == self.weight_dtype:
            return layer(x)
        with _WidenOperands(self.dtype):
            return layer(x)

    def linear(self, layer: nn.Module, x: Tensor, activation: str | None = None) -> Tensor:
        y = self.call(layer, x)
        return y if activation is None else activate(y, activation)

    def linears(self, layers: tuple[nn.Module, ...], x: Tensor) -> tuple[Tensor, ...]:
        """Several projections of one input."""
        return tuple(self.linear(layer, x) for layer in layers)

    def feed_forward(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Run a norm and its MLP in the tower, the part of a layer with the widest activations."""
        return block(x)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        """(batch, tokens, heads, head_dim) in and out. ``k`` and ``v`` may have fewer heads and other lengths."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=k.shape[1] != q.shape[1])
        return mixed.transpose(1, 2)

    def band_attention(self, q: Tensor, k: Tensor, v: Tensor, band: Band, dropout: float = 0.0) -> Tensor:
        """(tokens, heads, head_dim) in and out."""
        return band.attend(self.attention, q, k, v, dropout)


class RecordingKernels(Kernels):
    """Computes attention in the open, and keeps each call's (batch, heads, queries, keys) weights."""

    def __init__(self, weight_dtype: torch.dtype, dtype: torch.dtype) -> None:
        super().__init__(weight_dtype, dtype)
        self.attentions: list[Tensor] = []

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        if mask is not None:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        weights = F.dropout(scores.softmax(dim=-1), dropout).to(v.dtype)
        self.attentions.append(weights.to(self.weight_dtype))
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == GELU:
        return F.gelu(x, approximate="tanh")
    return F.silu(x) if activation == "silu" else ACT2FN[activation](x)


class _WidenOperands(TorchFunctionMode):
    """Casts the operands of linear and convolution calls, wherever in a module or its adapters they are made."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.linear, F.conv2d):
            args = [self._widen(value) for value in args]
            kwargs = {name: self._widen(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def _widen(self, value: Any) -> Any:
        return value.to(self.dtype) if isinstance(value, Tensor) else value
