"""The packs of each optimiser step, from the lanes that one process reads.

A lane counts steps itself, by its text tokens. So what a step holds, page sizes included, depends neither on how far
a worker has read ahead nor on how the lanes are shared among processes.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ultravbert.retrieval.processes import preload_for_workers

from .mixing import Data, Mixer, Tally
from .rows import Row, join_packs, pack

type LaneStates = dict[str, list[dict[str, Any]]]
"""Each lane's tallies, as JSON."""

_PACKS_AHEAD = 8


@dataclass
class _Delivery:
    tallies: list[Tally] | None = None
    """Sent with the last pack of a step."""
    # The loader would bury an exception's message in its traceback.
    error: Exception | None = None


class _Lane(IterableDataset[tuple[dict[str, Tensor], _Delivery]]):
    def __init__(self, data: Data, lane: int, lanes: int, step: int, tallies: list[Tally], pack_tokens: int) -> None:
        self.data, self.lane, self.lanes = data, lane, lanes
        self.step, self.tallies, self.pack_tokens = step, tallies, pack_tokens

    def __iter__(self) -> Iterator[tuple[dict[str, Tensor], _Delivery]]:
        recipe = self.data.recipe
        try:
            mixer = Mixer(self.data, self.lane, self.lanes, [replace(tally) for tally in self.tallies])
            for step in range(self.step, recipe.steps):
                rows: list[Row] = [mixer.draw(step)]
                while mixer.tokens * self.lanes < (step + 1) * recipe.tokens_per_step:
                    row = mixer.draw(step)
                    if sum(len(each.input_ids) for each in (*rows, row)) > self.pack_tokens:
                        yield pack(rows), _Delivery()
                        rows = []
                    rows.append(row)
                yield pack(rows), _Delivery([replace(tally) for tally in mixer.tallies])
        except (OSError, ValueError) as error:
            yield {}, _Delivery(error=ValueError(str(error)))


class Feed:
    def __init__(
        self,
        data: Data,
        own_lanes: range,
        lanes: int,
        *,
        step: int = 0,
        states: LaneStates | None = None,
        pack_tokens: int,
        workers: bool = False,
        pin_memory: bool = False,
    ) -> None:
        self.pack_tokens = pack_tokens
        self.tallies = {
            lane: [Tally(**tally) for tally in states[str(lane)]] if states else [Tally() for _ in data.sources]
            for lane in own_lanes
        }
        preload_for_workers(__name__)
        self._packs = {
            lane: iter(
                DataLoader(
                    _Lane(data, lane, lanes, step, tallies, pack_tokens),
                    batch_size=None,
                    num_workers=int(workers),
                    prefetch_factor=_PACKS_AHEAD if workers else None,
                    pin_memory=pin_memory,
                    generator=torch.Generator(),
                )
            )
            for lane, tallies in self.tallies.items()
        }

    def step(self) -> Iterator[tuple[dict[str, Tensor], bool]]:
        """The next step's packs, each with whether it is the last."""
        # Small packs are joined, as a GPU takes as long over one of them as over a full one.
        waiting: list[dict[str, Tensor]] = []
        for inputs in self._from_lanes():
            if waiting and sum(each["input_ids"].numel() for each in (*waiting, inputs)) > self.pack_tokens:
                yield join_packs(waiting), False
                waiting = []
            waiting.append(inputs)
        yield join_packs(waiting), True

    def _from_lanes(self) -> Iterator[dict[str, Tensor]]:
        """Lanes take turns, so all workers stay busy."""
        unfinished = list(self._packs)
        while unfinished:
            lane = unfinished.pop(0)
            inputs, delivery = next(self._packs[lane])
            if delivery.error is not None:
                raise delivery.error
            if delivery.tallies is None:
                unfinished.append(lane)
            else:
                self.tallies[lane] = delivery.tallies
            yield inputs

    def states(self) -> LaneStates:
        return {str(lane): list(map(asdict, tallies)) for lane, tallies in self.tallies.items()}
