"""The tower in OpenVINO and onnxruntime, each in a process of another Python that has them installed."""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ultravbert
from ultravbert.hardware import fastest_dtype
from ultravbert.plain_kernels import Kernels

from .measure import Row, interleave
from .subjects import Subjects


class _Tower(nn.Module):
    def __init__(self, model: ultravbert.UltraVBertModel) -> None:
        super().__init__()
        self.tower, self.connector = model.vision_model, model.connector

    def forward(self, tile: Tensor) -> Tensor:
        kernels = Kernels(torch.float32, torch.float32)
        return self.connector(self.tower(tile, kernels), kernels)


@torch.no_grad()
def runtimes(subjects: Subjects, python: Path) -> Iterator[Row]:
    folder = subjects.checkpoint.parent
    tiles = subjects.inputs(subjects.processor(True, 1024), subjects.a4_pages(1))["pixel_values"]
    floats = (tiles[0].permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
    exact = _Tower(subjects.model(True, dtype=torch.float32)).eval()
    torch.onnx.export(exact, (floats[:1],), folder / "tower.onnx", verbose=False)
    np.save(folder / "tiles.npy", floats.numpy())
    truth = exact(floats)
    ours = partial(subjects.model(True, dtype=fastest_dtype(subjects.device)).get_image_features, tiles)
    ours()

    for runtime in ("openvino", "onnxruntime"):
        command = [python, Path(__file__).with_name("runtime_worker.py"), runtime, folder, str(torch.get_num_threads())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as worker:
            version = _ask(worker)
            their_times, our_times = interleave(2 * subjects.rounds, partial(_ask, worker), ours)
        cosine = F.cosine_similarity(torch.from_numpy(np.load(folder / "tokens.npy")), truth, dim=-1).mean()
        yield Row(
            f"tower, {len(floats)} tiles, against {version}", their_times, our_times, note=f"its cosine {cosine:.5f}"
        )


def _ask(worker: subprocess.Popen[str]) -> str:
    assert worker.stdin and worker.stdout
    worker.stdin.write("\n")
    if not (answer := worker.stdout.readline().strip()):
        raise RuntimeError("The runtime's process ended; its error is above.")
    return answer
