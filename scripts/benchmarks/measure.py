"""Timing two ways of doing the same work, and measuring peak memory."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ultravbert import onednn

type Work = Callable[[], Any]


@dataclass
class Row:
    work: str
    peer: list[float]
    ours: list[float]
    unit: str = "s"
    note: str = ""

    HEADER = "| Work | Peer | Ours | Ratio (range) | Notes |\n| --- | --- | --- | --- | --- |"

    def __str__(self) -> str:
        ratios = [peer / ours for peer, ours in zip(self.peer, self.ours, strict=True)]
        spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
        peer, ours = (self._format(statistics.median(values)) for values in (self.peer, self.ours))
        return f"| {self.work} | {peer} | {ours} | **{statistics.median(ratios):.2f}x**{spread} | {self.note} |"

    def _format(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:,.0f} {self.unit}"
        return f"{value:.2f} s" if value >= 1 else f"{1000 * value:.3g} ms"


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def interleave(rounds: int, *works: Work) -> list[list[float]]:
    """Each work's times. They take turns, in alternating order, so that a drift in the machine's speed hits all."""
    times: list[list[float]] = [[] for _ in works]
    for turn in range(rounds):
        for index in range(len(works))[:: -1 if turn % 2 else 1]:
            times[index].append(seconds(works[index]))
    return times


def matmul_peak(dtype: torch.dtype, device: torch.device) -> float:
    """FLOP a second of the fastest product that we know how to ask for, at the shape of the tower's MLP."""
    x = torch.randn(1024 if device.type == "cpu" else 65_536, 768, dtype=dtype, device=device)
    weight = torch.randn(3072, 768, dtype=dtype, device=device)
    works = [lambda: F.linear(x, weight)]
    if device.type == "cpu" and onednn.has_linear():
        packed = onednn.pack(weight)
        works.append(lambda: onednn.linear(x, packed))
    return 2 * len(x) * weight.numel() / min(map(statistics.median, interleave(15, *works)))


def megabytes_beyond_setup(setup: Callable[..., Work], *arguments: Any) -> float:
    """How far resident memory rises during the work that ``setup`` returns, in a new process. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_rise, setup, *arguments).result()


def _rise(setup: Callable[..., Work], *arguments: Any) -> float:
    work = setup(*arguments)
    # This resets the high-water mark.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return (_status("VmHWM") - before) * 1024 / 1e6


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
