"""The processes and the precision of a run, and the arguments that both trainers share."""

from pathlib import Path
from typing import Any

import torch

from ultravbert.hardware import fastest_dtype
from ultravbert.retrieval.processes import processes


def training_dtype(precision: str) -> torch.dtype:
    return fastest_dtype(processes().device) if precision == "auto" else getattr(torch, precision)


def tokens_per_pass(device: torch.device) -> int:
    # More are no faster on a CPU.
    return 2048 if device.type == "cpu" else 16_384


def trainer_arguments(arguments_class: Any, folder: Path, dtype: torch.dtype, seed: int, **settings: Any) -> Any:
    arguments = arguments_class(
        output_dir=str(folder),
        use_cpu=processes().device.type == "cpu",
        bf16=dtype == torch.bfloat16,
        seed=seed,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        # A NaN must show in the log, and not be replaced by the average so far.
        logging_nan_inf_filter=False,
        **settings,
    )
    # Started without a launcher on several GPUs, Trainer would cut our batches up with DataParallel.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
