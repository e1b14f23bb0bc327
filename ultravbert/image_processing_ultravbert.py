"""Pages to uint8 tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers.feature_extraction_utils import BatchFeature
from transformers.image_processing_utils import BaseImageProcessor
from transformers.processing_utils import ImagesKwargs

from .images import ImageLike, to_rgb
from .remote_code import BUILT_IN_PROCESSOR, PROCESSOR_AUTO_MAP, SavesRemoteCode
from .tiling import Grid, Plan, Size, Tiling

# The remote code also meets older versions.
_TORCH_WITH_LANCZOS = "2.12"
# What the tower and the tiling assume. Saved for the built-in port, which reads them; any other value is refused.
_FIXED: dict[str, Any] = {
    "resample": 1,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "do_convert_rgb": True,
    "do_pad": True,
}
_SETTINGS = ("size", "max_image_tiles", "max_image_size", "do_resize", "do_image_splitting")


class UltraVBertImagesKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    max_image_tiles: int
    max_image_size: dict[str, int]
    do_image_splitting: bool
    return_row_col_info: bool


class UltraVBertImageProcessor(SavesRemoteCode, BaseImageProcessor):
    """Cuts pages into tiles. Every setting is an attribute, and also an argument of a call.

    Args:
        size: The longest edge that a page is scaled to, as ``{"longest_edge": n}`` or ``n``.
        max_image_tiles: The edge is lowered until the page fits in this many tiles.
        max_image_size: The side of a tile, which must be the tower's.
        do_resize: If false, a page keeps its own size as long as that fits in ``max_image_tiles``.
        do_image_splitting: If false, a page is squeezed into one tile.
    """

    model_input_names = ["pixel_values", "tile_counts"]
    valid_kwargs = UltraVBertImagesKwargs

    def __init__(
        self,
        size: dict[str, int] | int = 3072,
        max_image_tiles: int = 27,
        max_image_size: dict[str, int] | int = 512,
        do_resize: bool = True,
        do_image_splitting: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{name: kwargs.get(name, value) for name, value in _FIXED.items()})
        self.size = {"longest_edge": _edge(size)}
        self.max_image_tiles = max_image_tiles
        self.max_image_size = {"longest_edge": _edge(max_image_size)}
        self.do_resize = do_resize
        self.do_image_splitting = do_image_splitting
        self.tiling()

    def tiling(self, **overrides: Any) -> Tiling:
        """The current settings, with those of one call on top."""
        if unknown := overrides.keys() - {*_SETTINGS, *_FIXED}:
            raise TypeError(f"Unknown processor argument: {', '.join(sorted(unknown))}.")
        settings = {name: getattr(self, name) for name in (*_SETTINGS, *_FIXED)}
        settings |= {name: value for name, value in overrides.items() if value is not None}
        for name, value in _FIXED.items():
            if settings[name] != value and not np.allclose(settings[name], value):
                raise ValueError(f"{name} must be {value}: tiles are uint8, and the model scales them itself.")
        return Tiling(
            longest_edge=_edge(settings["size"]),
            max_tiles=settings["max_image_tiles"],
            tile_side=_edge(settings["max_image_size"]),
            resize=settings["do_resize"],
            split=settings["do_image_splitting"],
        )

    def preprocess(
        self, images: Any, return_tensors: str | None = None, return_row_col_info: bool = False, **settings: Any
    ) -> BatchFeature:
        """Tile one image, a list of images (one a row), or a list of rows.

        Returns ``pixel_values``, uint8 (batch, tiles, H, W, 3), and ``tile_counts``. ``return_row_col_info`` adds each
        image's ``rows`` and ``cols``, which are 0 for an unsplit one.
        """
        rows = image_rows(images)
        if not any(rows):
            raise ValueError("There are no images to process.")
        tiles, grids = self.tile(rows, **settings)
        features = BatchFeature(tiles, tensor_type=return_tensors)
        if return_row_col_info:
            features["rows"] = [[grid.rows * grid.is_split for grid in row] for row in grids]
            features["cols"] = [[grid.columns * grid.is_split for grid in row] for row in grids]
        return features

    def tile(
        self, rows: Sequence[Sequence[ImageLike]], **settings: Any
    ) -> tuple[dict[str, np.ndarray], list[list[Grid]]]:
        """The model's image inputs, and the grid of each image."""
        tiling = self.tiling(**settings)
        pages = [[to_rgb(image) for image in row] for row in rows]
        plans = [[tiling.plan(page.size) for page in row] for row in pages]
        counts = [sum(plan.grid.views for plan in row) for row in plans]
        side = tiling.tile_side
        # NumPy's zeros are untouched pages, so padding tiles take neither time nor memory.
        pixels = np.zeros((len(rows), max(counts), side, side, 3), dtype=np.uint8)
        for free, row_pages, row_plans in zip(torch.from_numpy(pixels), pages, plans, strict=True):
            for page, plan in zip(row_pages, row_plans, strict=True):
                _cut(torch.from_numpy(np.array(page)), plan, out=free[: plan.grid.views])
                free = free[plan.grid.views :]
        grids = [[plan.grid for plan in row] for row in plans]
        return {"pixel_values": pixels, "tile_counts": np.array(counts, dtype=np.int64)}, grids

    def get_number_of_image_patches(
        self, height: int, width: int, images_kwargs: dict[str, Any] | None = None
    ) -> tuple[int, int, int]:
        """Views, rows and columns; all 0 for an unsplit image, as transformers has it."""
        grid = self.tiling(**(images_kwargs or {})).plan((width, height)).grid
        return (grid.views, *grid) if grid.is_split else (0, 0, 0)

    def to_dict(self) -> dict[str, Any]:
        tiling = self.tiling()
        return super().to_dict() | {
            "size": {"longest_edge": tiling.longest_edge},
            "max_image_size": {"longest_edge": tiling.tile_side},
            "auto_map": dict(PROCESSOR_AUTO_MAP),
            "processor_class": BUILT_IN_PROCESSOR,
        }


def _edge(size: Any) -> Any:
    if not hasattr(size, "get"):
        return size
    if size.get("longest_edge") is None:
        raise ValueError(f'A size is {{"longest_edge": n}} or n; got {size}.')
    return size["longest_edge"]


def is_image_list(images: Any) -> bool:
    return isinstance(images, (list, tuple)) or getattr(images, "ndim", 0) == 4


def image_rows(images: Any) -> list[list[ImageLike]]:
    """One list of images a row. ``None`` is a row without any."""
    rows = images if is_image_list(images) else [images]
    return [[] if row is None else list(row) if is_image_list(row) else [row] for row in rows]


def _cut(page: Tensor, plan: Plan, out: Tensor) -> None:
    """Write the views of an (H, W, 3) page to ``out``."""
    (rows, columns), side = plan.grid, out.shape[1]
    # Two steps, as in training. One would be sharper, and so give other pixels.
    stretched = _resize(_resize(page, plan.scaled), (columns * side, rows * side))
    tiles = stretched.reshape(rows, side, columns, side, 3).transpose(1, 2)
    out[: rows * columns].unflatten(0, (rows, columns)).copy_(tiles)
    if plan.grid.is_split:
        out[-1] = _resize(stretched, (side, side))


def _resize(page: Tensor, size: Size) -> Tensor:
    if page.shape[1::-1] == size:
        return page
    if torch.__version__ < _TORCH_WITH_LANCZOS:
        return torch.from_numpy(np.array(Image.fromarray(page.numpy()).resize(size, Image.Resampling.LANCZOS)))
    return F.interpolate(page[None].permute(0, 3, 1, 2), size[::-1], mode="lanczos", antialias=True)[0].permute(1, 2, 0)


__all__ = ["UltraVBertImageProcessor"]
