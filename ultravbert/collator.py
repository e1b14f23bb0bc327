"""Batches of processed rows, for ``Trainer`` and ``DataLoader``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .token_rows import pad

_PER_TOKEN = ("input_ids", "attention_mask", "word_ids", "special_tokens_mask", "mm_token_type_ids", "logits_mask")
# Padded along their first axis, which counts tiles; the number is their rank in one row.
_PER_TILE = {"pixel_values": 4, "image_hidden_states": 3}


class UltraVBertCollator:
    """Pads rows with any number of tokens and tiles into one batch.

    A row is the processor's output for one example, with or without its batch axis, as lists, arrays or tensors.
    It may hold ``labels`` (or ``label``): one a token, one class, or a vector of targets.
    """

    def __init__(self, processor: Any, pad_to_multiple_of: int | None = None) -> None:
        self.tokenizer = processor.tokenizer
        self.pad_to_multiple_of = pad_to_multiple_of

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        columns = {
            name: [_one_row(row[name], rank=1).tolist() for row in rows] for name in _PER_TOKEN if name in rows[0]
        }
        columns.setdefault("attention_mask", [[1] * len(ids) for ids in columns["input_ids"]])
        batch = {}

        if name := next((name for name in ("labels", "label") if name in rows[0]), None):
            labels = [np.asarray(row[name]).reshape(-1) for row in rows]
            lengths = [len(ids) for ids in columns["input_ids"]]
            if labels[0].dtype.kind == "i" and [len(row) for row in labels] == lengths and max(lengths) > 1:
                columns["labels"] = [row.tolist() for row in labels]
            elif len({len(row) for row in labels}) > 1:
                raise ValueError("labels differ in length but are not one a token; align them with word_labels.")
            else:
                stacked = torch.from_numpy(np.stack(labels)).squeeze(1)
                batch["labels"] = stacked.float() if stacked.is_floating_point() else stacked.long()

        padded = pad(columns, self.tokenizer, multiple_of=self.pad_to_multiple_of)
        batch |= {name: torch.tensor(values) for name, values in padded.items()}
        for name, rank in _PER_TILE.items():
            if any(row.get(name) is not None for row in rows):
                batch[name], batch["tile_counts"] = _pad_tiles([_real_tiles(row, name, rank) for row in rows])
        return batch


def _one_row(values: Any, rank: int) -> Tensor:
    tensor = torch.as_tensor(values)
    if tensor.ndim <= rank:
        return tensor
    if len(tensor) != 1:
        raise ValueError(f"The collator takes one example a row, but a row holds {len(tensor)}.")
    return tensor[0]


def _real_tiles(row: Mapping[str, Any], name: str, rank: int) -> Tensor:
    if row.get(name) is None:
        return torch.empty(0)
    tiles = _one_row(row[name], rank)
    if row.get("tile_counts") is not None:
        tiles = tiles[: int(_one_row(row["tile_counts"], rank=0))]
    # A data set hands uint8 back as int64.
    return tiles if tiles.is_floating_point() else tiles.to(torch.uint8)


def _pad_tiles(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    longest = max(rows, key=len)
    padded = longest.new_zeros(len(rows), *longest.shape)
    for slot, tiles in zip(padded, rows, strict=True):
        if len(tiles):
            slot[: len(tiles)] = tiles
    return padded, torch.tensor([len(tiles) for tiles in rows])
