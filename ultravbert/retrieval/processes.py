"""The processes that share a job."""

import torch
from accelerate import PartialState


def processes() -> PartialState:
    """Joins the others, if ``torchrun`` or ``accelerate launch`` started any."""
    return PartialState(cpu=not torch.accelerator.is_available())
