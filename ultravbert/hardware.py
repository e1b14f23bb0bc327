"""What a pass runs on, and what that computes quickly."""

import os
from functools import cache

import torch


@cache
def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulated, it is several times slower than float32."""
    features = torch.cpu.get_capabilities()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    allowed = limit in ("DEFAULT", "ALL") or any(level in limit for level in ("BF16", "FP16", "AMX", "AVX10"))
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and allowed and torch.backends.mkldnn.is_available()


@cache
def cpu_has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device.type == "cpu" and cpu_has_bfloat16()
    return torch.bfloat16 if fast else torch.float32


def is_being_traced() -> bool:
    """Whether a compiler or an exporter is recording the pass, which must then be plain and of fixed shapes."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
