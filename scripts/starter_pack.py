"""Put what a run trained into the package, as one of the starter's adapters."""

import json
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save
from torch import Tensor

from ultravbert.checkpoints.assemble import ADDED_TOKENS
from ultravbert.checkpoints.loading import load_processor
from ultravbert.checkpoints.starter import ADAPTERS, KINDS
from ultravbert.training.run_folder import TRAINED, checkpoints


def main(name: str, run: Path) -> None:
    """NAME is the stage. RUN is the folder that holds the run's checkpoints."""
    latest = checkpoints(run)[-1]
    settings, adapter = json.loads((latest / "run.json").read_bytes())["settings"], dict[str, Tensor]()
    # Retrievers are trained with alpha equal to the rank.
    scale = settings["adapters"]["alpha"] / settings["adapters"]["rank"] if "adapters" in settings else 1
    trained = load_file(latest / TRAINED)
    for key, tensor in trained.items():
        layer, _, role = key.removesuffix(".default.weight").rpartition(".")
        if role == "lora_A":
            down, down_steps = _in_int8(tensor)
            up, up_steps = _in_int8(trained[key.replace("lora_A", "lora_B")].T)
            factors = {"down": down, "up": up.T.contiguous(), "scales": scale * down_steps * up_steps}
            adapter |= {f"{layer}.weight:{part}": factor for part, factor in factors.items()}
        elif role == "rows":
            vocabulary = load_processor(Path(settings["model"])).tokenizer.get_vocab()
            ids = sorted({vocabulary[token] for token in (*ADDED_TOKENS, *settings["extra_tokens"])})
            adapter |= {f"{layer}.weight:rows": tensor.bfloat16(), f"{layer}.weight:ids": torch.tensor(ids)}
    # From the result, as a projection is turned after the last checkpoint. Only a kind's last stage needs one.
    for file in run.with_suffix("").glob("?_Dense/model.safetensors") if name in KINDS else ():
        place = file.parent.name[0]
        adapter |= {f"{place}.{key}:whole": tensor.bfloat16() for key, tensor in load_file(file).items()}
    (ADAPTERS / f"{name}.safetensors").write_bytes(save(adapter))


def _in_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    steps = rows.float().abs().amax(dim=1).clamp(min=1e-12) / 127
    return (rows / steps[:, None]).round().to(torch.int8), steps


if __name__ == "__main__":
    typer.run(main)
