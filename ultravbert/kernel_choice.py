"""The one place that decides how a forward pass is computed."""

import torch

from .cpu_kernels import CpuKernels
from .hardware import cpu_has_bfloat16, is_being_traced
from .int8_kernels import Int8Kernels
from .onednn import has_int8, has_linear
from .plain_kernels import Kernels, RecordingKernels
from .vision_encoder import VisionEncoder


def choose_kernels(
    weight_dtype: torch.dtype,
    device: torch.device,
    *,
    record_attention: bool = False,
    compiled: bool = False,
    int8_tower: VisionEncoder | None = None,
) -> Kernels:
    dtype = _compute_dtype(weight_dtype, device.type)
    if record_attention:
        return RecordingKernels(weight_dtype, dtype)
    if compiled or is_being_traced():
        return Kernels(weight_dtype, dtype)
    if int8_tower is not None:
        check_int8(device)
        return Int8Kernels(weight_dtype, dtype, int8_tower)
    if device.type == "cpu" and has_linear() and _onednn_multiplies(dtype):
        return CpuKernels(weight_dtype, dtype)
    return Kernels(weight_dtype, dtype)


def check_int8(device: torch.device) -> None:
    if device.type != "cpu" or not has_int8():
        raise ValueError("int8 runs only on x86 CPUs, with a PyTorch that has oneDNN; leave the precision unset here.")


def _onednn_multiplies(dtype: torch.dtype) -> bool:
    product = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    return product == torch.float32 or (product == torch.bfloat16 and cpu_has_bfloat16())


@torch.compiler.assume_constant_result
def _compute_dtype(weight_dtype: torch.dtype, device_type: str) -> torch.dtype:
    """The weights' type, or float32 where the CPU would only emulate it. Never anything narrower."""
    emulated = weight_dtype == torch.float16 or (weight_dtype == torch.bfloat16 and not cpu_has_bfloat16())
    return torch.float32 if device_type == "cpu" and emulated else weight_dtype
