"""Norms that follow their input's type, which may be wider than the weights' (see ``kernel_choice``)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .hardware import is_being_traced


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if x.is_cpu and x.requires_grad and not is_being_traced():
            return _CpuRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU, PyTorch composes this norm's gradient of many passes in float32. LayerNorm's takes one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        wide, width = weight.to(torch.promote_types(x.dtype, torch.float32)), len(weight)
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide.dtype) ** 2 / width + ctx.eps).rsqrt()
        dx, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, [width], torch.zeros_like(scale), scale, wide, None, [True, ctx.needs_input_grad[1], False]
        )
        # That took off what would flow through the mean.
        return dx.add_((scale * (gradient @ weight)[..., None] / width).to(dx.dtype)), d_weight, None
