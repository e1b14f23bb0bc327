"""The exact fast path on x86 CPUs: packed and fused oneDNN products, and attention made of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils.checkpoint import checkpoint

from .band import Band
from .cpu_attention import shifted_attention
from .hardware import cpu_has_avx512
from .onednn import fuses, linear, pack
from .plain_kernels import Kernels, activate
from .weight_cache import derived

# With fewer keys than this, calling oneDNN head by head costs more than it saves.
_MIN_KEYS = 384
# On AVX2, PyTorch's own product overtakes oneDNN's packed one at about this many rows.
_MAX_AVX2_ROWS = 384


class _Packed(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    widths: list[int]


def parameters_if_plain(layers: tuple[nn.Module, ...]) -> list[Tensor] | None:
    """The layers' tensors, provided that calling the layers would do nothing but ``F.linear`` on those."""
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return None
    tensors: list[Tensor] = []
    for layer in layers:
        # Adapters and quantisers change the class; accelerate replaces forward.
        if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return None
        tensors += [tensor for tensor in layer._parameters.values() if tensor is not None]
    return tensors if all(type(t) is nn.Parameter and t.is_cpu and t.is_contiguous() for t in tensors) else None


def fuse(layers: tuple[nn.Module, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor | None, list[int]]:
    """The weight, the bias and the output widths of several linear layers as one."""
    weights, biases = ([getattr(layer, name) for layer in layers] for name in ("weight", "bias"))
    bias = None if biases[0] is None else torch.cat(biases).to(dtype)
    return torch.cat(weights).to(dtype), bias, [len(weight) for weight in weights]


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def stack(rows: list[Tensor]) -> Tensor:
    """``torch.stack``, without the copy where there is only one row."""
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


class CpuKernels(Kernels):
    """Any product that is being trained, hooked or adapted takes the plain route."""

    def __init__(self, weight_dtype: torch.dtype, dtype: torch.dtype) -> None:
        super().__init__(weight_dtype, dtype)
        self.product_dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
        self._packed: dict[nn.Module, _Packed] = {}

    def linear(self, layer: nn.Module, x: Tensor, activation: str | None = None) -> Tensor:
        if activation is not None and not fuses(activation):
            return activate(self.linear(layer, x), activation)
        products = self._products((layer,), x, activation)
        return super().linear(layer, x, activation) if products is None else products[0]

    def linears(self, layers: tuple[nn.Module, ...], x: Tensor) -> tuple[Tensor, ...]:
        return self._products(layers, x, None) or tuple(self.call(layer, x) for layer in layers)

    def _products(self, layers: tuple[nn.Module, ...], x: Tensor, activation: str | None) -> tuple[Tensor, ...] | None:
        tensors = parameters_if_plain(layers)
        if tensors is None or needs_gradient(x, *tensors) or not x.numel():
            return None
        if x.numel() > _MAX_AVX2_ROWS * x.shape[-1] and not cpu_has_avx512():
            return None
        # Checked for staleness once a pass, however many chunks there are.
        if (packed := self._packed.get(layers[0])) is None:
            packed = self._packed[layers[0]] = derived(
                layers[0], self.product_dtype, tensors, lambda: self._pack(layers)
            )
        y = linear(x.to(self.product_dtype), packed.weight, packed.bias, activation)
        return (y,) if len(layers) == 1 else y.split_with_sizes(packed.widths, dim=-1)

    def _pack(self, layers: tuple[nn.Module, ...]) -> _Packed:
        weight, bias, widths = fuse(layers, self.product_dtype)
        return _Packed(pack(weight), bias, widths)

    def feed_forward(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        # These are over half of a layer's saved activations, and computing them again is a tenth of its work.
        return checkpoint(block, x, use_reentrant=False) if needs_gradient(x) else block(x)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        if mask is not None or dropout or not self._shifts(q, k, v):
            return super().attention(q, k, v, mask, dropout)
        return stack([shifted_attention(*row, self._exact) for row in zip(q, k, v, strict=True)])

    def band_attention(self, q: Tensor, k: Tensor, v: Tensor, band: Band, dropout: float = 0.0) -> Tensor:
        if dropout or not self._shifts(q, k, v):
            return super().band_attention(q, k, v, band, dropout)
        return shifted_attention(q, k, v, partial(band.attend, super().attention), band.spans(q.dtype))

    def _shifts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        # On AVX2, PyTorch's own attention is the faster.
        return k.shape[-3] >= _MIN_KEYS and cpu_has_avx512() and q.dtype == k.dtype == v.dtype == self.product_dtype

    def _exact(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attention(q[None], k[None], v[None])[0]
