"""One lane of data: rows drawn from the sources so that text tokens follow the recipe's shares."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .readers import Position
from .recipe import Recipe
from .rows import Row, RowEncoder, TooLongError
from .sources import NoTextError, OpenSource, fingerprint

# What a row of the wrong shape raises on its way to tokens.
ROW_FAULTS = (OSError, ValueError, KeyError, TypeError, AttributeError)
_ROWS_BEFORE_JUDGING = 50
_MAX_SKIPPED_IN_A_ROW = 1000


@dataclass
class Tally:
    """How far a lane has read one source."""

    position: Position = field(default_factory=dict)
    rows: int = 0
    tokens: int = 0
    skipped: int = 0
    bad: int = 0
    """Those of the skipped rows that were broken, and not merely too long or empty."""
    last_reason: str = ""


@dataclass
class Data:
    """Everything that the lanes share."""

    recipe: Recipe
    sources: list[OpenSource]
    encoder: RowEncoder
    held_out: frozenset[str] = frozenset()

    @property
    def edge(self) -> int:
        return self.recipe.pages.edge or self.encoder.processor.image_processor.tiling().longest_edge

    def edge_at(self, step: int, rng: random.Random) -> int:
        if step < self.recipe.decay_start or self.recipe.pages.decay_edge is None:
            return self.edge
        # Pages are stretched to whole tiles, so edges in between would add nothing.
        side = self.encoder.processor.image_processor.tiling().tile_side
        return rng.choice([*range(self.edge, self.recipe.pages.decay_edge, side), self.recipe.pages.decay_edge])


class Mixer:
    """Always draws from the category furthest behind its share, so the mix is right to within a row at any time."""

    def __init__(self, data: Data, lane: int, lanes: int, tallies: list[Tally] | None = None) -> None:
        self.data, self.lane, self.shares = data, lane, data.recipe.shares
        self.tallies = tallies or [Tally() for _ in data.sources]
        self.streams: list[Iterator[tuple[Any, Position]]] = [
            source.reader.read(lane, lanes, data.recipe.seed, tally.position)
            for source, tally in zip(data.sources, self.tallies, strict=True)
        ]

    @property
    def tokens(self) -> int:
        return sum(tally.tokens for tally in self.tallies)

    def draw(self, step: int) -> Row:
        sources, tallies = self.data.sources, self.tallies
        tokens = tokens_by_category(sources, tallies)
        category = min(tokens, key=lambda name: tokens[name] / self.shares[name])
        members = [index for index, source in enumerate(sources) if source.category == category]
        return self._read(min(members, key=lambda index: tallies[index].rows / sources[index].weight), step)

    def _read(self, index: int, step: int) -> Row:
        data, source, tally = self.data, self.data.sources[index], self.tallies[index]
        for _ in range(_MAX_SKIPPED_IN_A_ROW):
            raw, tally.position = next(self.streams[index])
            if data.held_out and fingerprint(raw) in data.held_out:
                continue
            rng = random.Random(f"{data.recipe.seed}/{self.lane}/{index}/{tally.rows + tally.skipped}")
            edge = data.edge_at(step, rng)
            tiling = data.encoder.processor.image_processor.tiling(size=edge)
            try:
                row = data.encoder.encode(source.example(raw, tiling, rng), edge, data.recipe.masking, rng)
            except ROW_FAULTS as error:
                tally.skipped += 1
                tally.bad += not isinstance(error, TooLongError | NoTextError)
                tally.last_reason = f"no field {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
                if tally.rows + tally.skipped >= _ROWS_BEFORE_JUDGING and tally.bad > (tally.rows + tally.skipped) / 2:
                    break
            else:
                tally.rows += 1
                tally.tokens += row.text_tokens
                return row
        raise ValueError(
            f"{source.name}: {tally.skipped} of {tally.rows + tally.skipped} rows could not be used "
            f"(the last: {tally.last_reason})."
        )


def tokens_by_category(sources: list[OpenSource], tallies: list[Tally]) -> dict[str, int]:
    tokens = dict.fromkeys((source.category for source in sources), 0)
    for source, tally in zip(sources, tallies, strict=True):
        tokens[source.category] += tally.tokens
    return tokens
