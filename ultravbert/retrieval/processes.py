"""The processes that share a job."""

import multiprocessing

import torch
from accelerate import PartialState


def processes() -> PartialState:
    """Joins the others, if ``torchrun`` or ``accelerate launch`` started any."""
    return PartialState(cpu=not torch.accelerator.is_available())


def preload_for_workers(*modules: str) -> None:
    """Import these once, where each loader worker in turn would otherwise spend seconds on it."""
    multiprocessing.set_forkserver_preload(["__main__", *modules])
