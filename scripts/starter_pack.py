"""Put what a run trained into the package, as one of the starter's adapters."""

import json
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

from ultravbert.checkpoints.assemble import ADDED_TOKENS
from ultravbert.checkpoints.loading import load_processor
from ultravbert.checkpoints.starter import ADAPTERS
from ultravbert.training.run_folder import TRAINED, checkpoints


def main(kind: str, run: Path) -> None:
    """KIND is base, col or bi. RUN is the folder that holds the run's checkpoints."""
    latest = checkpoints(run)[-1]
    settings, adapter = json.loads((latest / "run.json").read_bytes())["settings"], {}
    # Retrievers are trained with alpha equal to the rank.
    scale = settings["adapters"]["alpha"] / settings["adapters"]["rank"] if kind == "base" else 1
    for name, tensor in load_file(latest / TRAINED).items():
        layer, _, role = name.removesuffix(".default.weight").rpartition(".")
        if role == "lora_A":
            adapter[f"{layer}.weight:down"] = tensor.half()
        elif role == "lora_B":
            adapter[f"{layer}.weight:up"] = (scale * tensor).half()
        elif role == "rows":
            vocabulary = load_processor(Path(settings["model"])).tokenizer.get_vocab()
            ids = sorted({vocabulary[token] for token in (*ADDED_TOKENS, *settings["extra_tokens"])})
            adapter |= {f"{layer}.weight:rows": tensor.bfloat16(), f"{layer}.weight:ids": torch.tensor(ids)}
        else:
            adapter[f"{name}:whole"] = tensor.bfloat16()
    save_file(adapter, ADAPTERS / f"{kind}.safetensors")


if __name__ == "__main__":
    typer.run(main)
