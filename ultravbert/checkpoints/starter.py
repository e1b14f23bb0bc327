"""The starter: SmolVLM-256M with our adapters merged in. It downloads wherever SmolVLM does."""

import hashlib
import tempfile
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from safetensors.torch import load_file
from torch import Tensor

from ultravbert.remote_code import code_files

from .assemble import recast_smolvlm, save_checkpoint
from .folders import new_folder
lazy from .retrievers import open_pipeline, save_pipeline, set_prompts

type StarterKind = Literal["base", "col", "bi"]

STARTER = "starter"
KINDS: tuple[StarterKind, ...] = ("base", "col", "bi")
PARENT = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARENT_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
ADAPTERS = Path(__file__).with_name("starter_adapters")
LONGEST_EDGE = 1536
# The adapters that each retriever adds to the base, in the order in which they were trained.
_STAGES = {"col": ("lines", "col"), "bi": ("lines", "phrases", "bi")}


def starter_checkpoint(kind: StarterKind = "base") -> Path:
    """The folder of the masked-LM starter, or of its Col or Bi retriever. The first call downloads 0.5 GB."""
    if kind not in KINDS:
        raise ValueError(f"kind is one of {', '.join(KINDS)}, not {kind!r}.")
    # The folder carries the code, so new code needs a new folder.
    sources = [*code_files(), *sorted(Path(__file__).parent.glob("*.py")), *sorted(ADAPTERS.iterdir())]
    version = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    cache = cached_assets_path("ultravbert", STARTER, version[:12])
    folder = cache / f"ultravbert-starter-{kind}"
    with FileLock(cache / f"{kind}.lock"):
        if not folder.exists():
            _build(kind, folder)
    return folder


def _build(kind: StarterKind, folder: Path) -> None:
    about = (ADAPTERS / "card.md").read_text("utf-8").strip()
    config, tensors, tokenizer = recast_smolvlm(PARENT, PARENT_REVISION)
    merge_adapter(tensors, load_file(ADAPTERS / "base.safetensors"))
    if kind == "base":
        with new_folder(folder) as draft:
            save_checkpoint(config, tensors, tokenizer, draft, about, LONGEST_EDGE)
        return
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        save_checkpoint(config, tensors, tokenizer, Path(scratch), about, LONGEST_EDGE)
        pipeline = open_pipeline(Path(scratch), kind, {"dtype": torch.bfloat16})
        set_prompts(pipeline, query_padding=0)
        for stage in _STAGES[kind]:
            merge_adapter(pipeline.state_dict(), load_file(ADAPTERS / f"{stage}.safetensors"))
        save_pipeline(pipeline, folder, folder.name, about)


def merge_adapter(tensors: dict[str, Tensor], adapter: dict[str, Tensor]) -> None:
    """In place. An entry is ``NAME:up`` with ``NAME:scales`` and ``NAME:down`` to add their product,
    ``NAME:rows`` with ``NAME:ids`` to set some rows, or ``NAME:whole``.
    """
    for key, value in adapter.items():
        name, _, role = key.partition(":")
        target = tensors[name]
        if role == "up":
            # In float64, so that every machine rounds to the same weights and can read the others' indexes.
            scaled = value.double() * adapter[f"{name}:scales"].double()
            target.copy_(target.double() + scaled @ adapter[f"{name}:down"].double())
        elif role == "rows":
            target[adapter[f"{name}:ids"]] = value.to(target.dtype)
        elif role == "whole":
            target.copy_(value)
