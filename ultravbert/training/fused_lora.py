"""peft's LoRA layer, with fewer passes over its activations."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ultravbert import onednn
from ultravbert.cpu_kernels import CpuKernels
from ultravbert.hardware import cpu_has_avx512
from ultravbert.kernel_choice import choose_kernels
from ultravbert.weight_cache import derived


class FusedLora(lora.Linear):
    """For our trainers, which have one adapter and merge it only at the end."""

    def forward(self, x: Tensor) -> Tensor:
        [name] = self.active_adapters
        rows = x.flatten(0, -2)
        y = _frozen(self.base_layer, rows)
        down = self.lora_A[name](self.lora_dropout[name](rows))
        # peft writes out the update, its multiple and the sum, which takes half as long as the frozen product.
        y.addmm_(down, self.lora_B[name].weight.T.to(y.dtype), alpha=self.scaling[name])
        return y.unflatten(0, x.shape[:-1])


def _frozen(layer: nn.Linear, x: Tensor) -> Tensor:
    kernels = choose_kernels(layer.weight.dtype, x.device)
    if not isinstance(kernels, CpuKernels) or not cpu_has_avx512() or not len(x):
        return layer(x)
    dtype = kernels.product_dtype

    def pack() -> tuple[Tensor, Tensor]:
        weight = layer.weight.to(dtype)
        return onednn.pack(weight), onednn.pack(weight.T.contiguous())

    bias = None if layer.bias is None else layer.bias.to(dtype)
    return _PackedProduct.apply(x.to(dtype), *derived(layer, (FusedLora, dtype), [layer.weight], pack), bias)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.transposed = transposed
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return onednn.linear(gradient, ctx.transposed), None, None, None
