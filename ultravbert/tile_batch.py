"""Which tiles of a padded batch are real, and whether they match the text."""

import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class TileBatch:
    """The real tiles in ``pixel_values``, row by row.

    That is uint8 (batch, tiles, H, W, 3) with ``tile_counts``, or float (batch, tiles, 3, H, W) in which, when there
    are no counts, all-zero tiles are padding.
    """

    def __init__(self, pixel_values: Tensor, tile_counts: Tensor | None, side: int) -> None:
        is_float = pixel_values.is_floating_point()
        expected = (3, side, side) if is_float else (side, side, 3)
        if pixel_values.shape[2:] != expected or not (is_float or pixel_values.dtype == torch.uint8):
            raise ValueError(
                f"pixel_values must be uint8 (batch, tiles, {side}, {side}, 3) or float (batch, tiles, 3, {side}, "
                f"{side}); got {pixel_values.dtype} {tuple(pixel_values.shape)}."
            )
        if is_float and tile_counts is None:
            real = pixel_values.flatten(2).any(dim=2).cpu()
        else:
            real = _leading(pixel_values, tile_counts)
        self.counts: list[int] = real.sum(dim=1).tolist()
        self.tiles = [pixel_values[row, tile] for row, tile in real.nonzero().tolist()]

    def drop_repeats(self) -> Tensor | None:
        """Keep one of each set of identical tiles. Returns the index that restores them, if any were dropped."""
        if not self.tiles or not self.tiles[0].is_cpu or self.tiles[0].dtype != torch.uint8:
            return None
        digests = [hashlib.sha256(tile.contiguous().numpy().data).digest() for tile in self.tiles]
        distinct = dict(zip(digests, self.tiles, strict=True))
        if len(distinct) == len(digests):
            return None
        self.tiles = list(distinct.values())
        places = {digest: place for place, digest in enumerate(distinct)}
        return torch.tensor([places[digest] for digest in digests])

    def chunks(self, size: int, device: torch.device) -> Iterator[Tensor]:
        for start in range(0, len(self.tiles), size):
            # Stacked after the copy: views of a pinned batch travel asynchronously, a fresh host tensor would not.
            yield torch.stack([tile.to(device, non_blocking=True) for tile in self.tiles[start : start + size]])


def _leading(padded: Tensor, tile_counts: Tensor | None) -> Tensor:
    """(batch, tiles) on the host, true for each row's first ``tile_counts`` tiles."""
    batch, slots = padded.shape[:2]
    counts = torch.full((batch,), slots) if tile_counts is None else tile_counts.cpu()
    if counts.shape != (batch,) or counts.min() < 0 or counts.max() > slots:
        raise ValueError(f"tile_counts must hold {batch} counts from 0 to {slots}; got {counts.tolist()}.")
    return torch.arange(slots) < counts[:, None]


def flatten_features(
    features: Tensor | Sequence[Tensor], tile_counts: Tensor | None, batch: int
) -> tuple[Tensor, list[int] | None]:
    """Precomputed image tokens as (tokens, width), with the number in each row where the input tells it.

    They come as one tensor a row, as padded (batch, tiles, tokens, width), or as one tensor for the whole batch.
    """
    if not isinstance(features, Tensor):
        rows = [row.flatten(0, -2) for row in features]
        return torch.cat(rows), [len(row) for row in rows] if len(rows) == batch else None
    if features.ndim == 4:
        real = _leading(features, tile_counts)
        return features[real].flatten(0, 1), (real.sum(dim=1) * features.shape[2]).tolist()
    return features.flatten(0, -2), None


def check_image_tokens(is_image: Tensor, supplied: list[int] | int) -> None:
    """Refuse text whose ``<image>`` tokens differ in number from those ``supplied`` for each row, or in all."""
    wanted = is_image.sum(dim=1).tolist()
    if (sum(wanted) if isinstance(supplied, int) else wanted) != supplied:
        raise ValueError(
            f"The rows hold {wanted} <image> tokens, but their images give {supplied}. "
            "Pass the text and the images of each row through the processor together."
        )
