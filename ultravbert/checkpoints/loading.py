"""From a name on the command line to a model that is ready to run."""

import os
from pathlib import Path
from typing import Any

import torch

from ultravbert.hardware import fastest_dtype
from ultravbert.kernel_choice import check_int8
from ultravbert.modeling_ultravbert import UltraVBertPreTrainedModel
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .folders import UnreachableModelError, fetch, read_config, reading_weights, weight_files
from .starter import KINDS, STARTER, StarterKind, starter_checkpoint


def find_checkpoint(name: str | os.PathLike[str], wanted: StarterKind = "base") -> Path:
    """The local folder of a Hub name, a folder, ``starter``, or one kind of it such as ``starter-col``."""
    name = name if isinstance(name, str) else Path(name)
    starters = {STARTER: wanted} | {f"{STARTER}-{kind}": kind for kind in KINDS}
    try:
        folder = starter_checkpoint(starters[name]) if name in starters else fetch(name)
    except UnreachableModelError as error:
        others = "a checkpoint's folder, or another Hub name" + ("" if name in starters else f", or `{STARTER}`")
        raise UnreachableModelError(f"{error} Give {others}.") from error
    if (found := read_config(folder).get("model_type")) != "ultravbert":
        raise ValueError(f"{name} is not an UltraVBERT checkpoint: its model type is {found}.")
    weight_files(folder)
    return folder


def choose_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    kind, _, index = name.partition(":")
    usable = accelerator is not None and kind == accelerator.type and (not index or index.isdigit())
    if kind == "cpu":
        return torch.device("cpu")
    if not (usable and int(index or 0) < torch.accelerator.device_count()):
        raise ValueError(f"There is no device {name!r} here; use {f'{accelerator} or ' if accelerator else ''}cpu.")
    return torch.device(name)


def precision_options(device: torch.device, precision: str) -> dict[str, Any]:
    """The arguments of ``from_pretrained`` for a precision's name."""
    if precision not in ("auto", "int8", "float32", "bfloat16", "float16"):
        raise ValueError(f"precision is auto, float32, bfloat16, float16 or int8, not {precision!r}.")
    if precision == "int8":
        check_int8(device)
        return {"dtype": fastest_dtype(device), "precision": precision}
    return {"dtype": fastest_dtype(device) if precision == "auto" else getattr(torch, precision)}


def load_model[Model: UltraVBertPreTrainedModel](
    model_class: type[Model], folder: Path, device: str = "auto", precision: str = "auto"
) -> Model:
    """Load for inference, refusing a checkpoint without the class's head. ``auto`` is the fastest exact type."""
    target = choose_device(device)
    options = precision_options(target, precision)
    with reading_weights(folder):
        model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"{folder} has no head for this task: {min(report['missing_keys'])} is missing.")
    return model.to(target)


def load_processor(folder: Path, longest_edge: int | None = None) -> UltraVBertProcessor:
    return UltraVBertProcessor.from_pretrained(folder, **{} if longest_edge is None else {"size": longest_edge})
