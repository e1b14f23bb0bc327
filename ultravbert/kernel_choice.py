"""The one place that decides how a forward pass is computed."""

import torch

from .hardware import cpu_has_bfloat16
from .plain_kernels import Kernels, RecordingKernels


def choose_kernels(weight_dtype: torch.dtype, device: torch.device, *, record_attention: bool = False) -> Kernels:
    dtype = _compute_dtype(weight_dtype, device.type)
    if record_attention:
        return RecordingKernels(weight_dtype, dtype)
    return Kernels(weight_dtype, dtype)


@torch.compiler.assume_constant_result
def _compute_dtype(weight_dtype: torch.dtype, device_type: str) -> torch.dtype:
    """The weights' type, or float32 where the CPU would only emulate it. Never anything narrower."""
    emulated = weight_dtype == torch.float16 or (weight_dtype == torch.bfloat16 and not cpu_has_bfloat16())
    return torch.float32 if device_type == "cpu" and emulated else weight_dtype
