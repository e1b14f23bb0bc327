"""The private oneDNN operators of PyTorch that we use, and the checks that they exist."""

from functools import cache

import torch
from torch import Tensor

from .hardware import cpu_has_avx512
from .plain_kernels import GELU

_POST_OPERATIONS: dict[str | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    GELU: ("gelu", [], "tanh"),
    "sigmoid": ("sigmoid", [], ""),
}


def fuses(activation: str | None) -> bool:
    """Whether the activation is best left to the product. On AVX2, oneDNN's GELU takes three times PyTorch's time."""
    return activation in _POST_OPERATIONS and (activation != GELU or cpu_has_avx512())


@cache
def _exists(namespace: str, *names: str) -> bool:
    # Arm builds have these names too, on another backend, where we have never run them.
    is_x86 = torch.cpu.get_capabilities().get("architecture") == "x86_64"
    return is_x86 and all(hasattr(getattr(torch.ops, namespace), name) for name in names)


def has_linear() -> bool:
    return bool(torch.backends.mkldnn.enabled) and _exists("mkldnn", "_linear_pointwise", "_reorder_linear_weight")


def has_int8() -> bool:
    return has_linear() and _exists("onednn", "qlinear_pointwise", "qlinear_prepack")


def pack(weight: Tensor) -> Tensor:
    """An (outputs, inputs) weight in the order that the kernel reads it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 1024)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """``F.linear`` and an activation, rounded once. ``weight`` may be packed. There is no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_POST_OPERATIONS[activation])


def pack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, [1024, weight.shape[1]])


def linear_int8(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: str | None = None,
) -> Tensor:
    """The same for uint8 ``x`` and a packed int8 ``weight`` with one scale an output."""
    no_offsets = torch.zeros(1, dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise.default(
        x, x_scale, x_zero, weight, weight_scales, no_offsets, bias, 1.0, 0, dtype, *_POST_OPERATIONS[activation]
    )
