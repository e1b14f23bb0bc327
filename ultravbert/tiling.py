"""The geometry of a page: its scale, its grid of tiles, and the text that stands for it. Sizes are (width, height)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

IMAGE = "<image>"
AROUND_IMAGE = "<fake_token_around_image>"
GLOBAL_VIEW = "<global-img>"
END_OF_UTTERANCE = "<end_of_utterance>"
MAX_GRID_SIDE = 6
MAX_EDGE = 4096

Size = tuple[int, int]


def tile_tag(row: int, column: int) -> str:
    """The token that opens a tile; both count from 0."""
    return f"<row_{row + 1}_col_{column + 1}>"


TILE_TAGS = [tile_tag(row, column) for row in range(MAX_GRID_SIDE) for column in range(MAX_GRID_SIDE)]


class Grid(NamedTuple):
    rows: int
    columns: int

    @property
    def is_split(self) -> bool:
        return self.rows * self.columns > 1

    @property
    def views(self) -> int:
        """The tiles, and after those of a split page a view of the whole."""
        return self.rows * self.columns + self.is_split

    def prompt(self, tokens_per_tile: int) -> str:
        """What ``<image>`` expands to."""
        tile = IMAGE * tokens_per_tile
        whole = AROUND_IMAGE + GLOBAL_VIEW + tile + AROUND_IMAGE
        if not self.is_split:
            return whole
        lines = (
            "".join(AROUND_IMAGE + tile_tag(row, column) + tile for column in range(self.columns))
            for row in range(self.rows)
        )
        return "\n".join([*lines, "", whole])


class Plan(NamedTuple):
    scaled: Size
    """The page's size, in its own proportions, before it is stretched to whole tiles."""
    grid: Grid


@dataclass(frozen=True)
class Tiling:
    longest_edge: int = 3072
    max_tiles: int = 27
    tile_side: int = 512
    resize: bool = True
    split: bool = True

    def __post_init__(self) -> None:
        for name, value in [
            ("size", self.longest_edge),
            ("max_image_tiles", self.max_tiles),
            ("max_image_size", self.tile_side),
        ]:
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive whole number; got {value!r}.")

    def plan(self, size: Size) -> Plan:
        edge = self.longest_edge if self.resize else max(size)
        scaled = _scale(size, edge) if self.resize else size
        if not self.split:
            return Plan(scaled, Grid(1, 1))
        while (grid := self._grid(scaled)).rows * grid.columns > self.max_tiles:
            edge -= self.tile_side
            scaled = _scale(size, edge)
        if max(grid) > MAX_GRID_SIDE:
            raise ValueError(
                f"A {size[0]} x {size[1]} image would take {grid.rows} rows and {grid.columns} columns of tiles, but "
                f"the model has tags for {MAX_GRID_SIDE} x {MAX_GRID_SIDE}: resize it to a longest edge of at most "
                f"{MAX_GRID_SIDE * self.tile_side}."
            )
        return Plan(scaled, grid)

    def _grid(self, size: Size) -> Grid:
        along = math.ceil(max(size) / self.tile_side)
        width, height = _fit(size, along * self.tile_side)
        return Grid(max(1, math.ceil(height / self.tile_side)), max(1, math.ceil(width / self.tile_side)))


def _fit(size: Size, edge: int) -> Size:
    """``size`` with its long side at ``edge`` and its short side truncated.

    It goes through the floating-point aspect ratio on purpose: exact arithmetic gives some pages another grid than
    the model was trained with.
    """
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if aspect >= 1 else (int(edge * aspect), edge)


def _scale(size: Size, edge: int) -> Size:
    width, height = _fit(size, edge)
    scaled = (width, max(1, height + height % 2)) if size[0] >= size[1] else (max(1, width + width % 2), height)
    if max(scaled) <= MAX_EDGE:
        return scaled
    width, height = _fit(scaled, MAX_EDGE)
    return max(1, width), max(1, height)
