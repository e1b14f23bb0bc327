"""An example as masked tokens, and rows packed into one input."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ultravbert.heads import IGNORED
from ultravbert.processing_ultravbert import UltraVBertProcessor
from ultravbert.tiling import END_OF_UTTERANCE, IMAGE

from .recipe import Masking, Recipe
from .sources import Example


class Row(NamedTuple):
    input_ids: Tensor
    labels: Tensor
    tiles: Tensor | None
    text_tokens: int


class TooLongError(ValueError):
    """A sound row that is beyond the recipe's limits."""


class RowEncoder:
    def __init__(self, processor: UltraVBertProcessor, recipe: Recipe) -> None:
        self.processor, self.recipe = processor, recipe
        tokenizer = processor.tokenizer
        if tokenizer.mask_token_id is None:
            raise ValueError("The model's tokenizer has no mask token.")
        self.ordinary = np.setdiff1d(np.arange(len(tokenizer)), list(tokenizer.get_added_vocab().values()))

    def encode(self, example: Example, edge: int, masking: Masking, rng: random.Random) -> Row:
        """Keep as many whole turns as fit, and mask their answers."""
        if len(example.images) > self.recipe.max_row_images:
            raise TooLongError(f"more than {self.recipe.max_row_images} images")
        text, answers, turn_ends = self._write(example)
        encoded = self.processor(
            text=text,
            images=[example.images],
            size=edge,
            return_offsets_mapping=True,
            return_mm_token_type_ids=True,
            return_tensors="np",
        )
        starts, ends = encoded["offset_mapping"][0].T
        lengths = np.searchsorted(ends, turn_ends, side="right").tolist()
        if not (turns := bisect_right(lengths, self.recipe.max_row_tokens)):
            raise TooLongError(f"more than {self.recipe.max_row_tokens} tokens")
        length = lengths[turns - 1]

        is_answer = np.zeros(length, bool)
        for answer in answers[:turns]:
            is_answer |= (starts[:length] < answer.stop) & (ends[:length] > answer.start)
        ids, labels = self._mask(encoded["input_ids"][0, :length], is_answer, masking, rng)
        tiles = torch.from_numpy(encoded["pixel_values"][0]) if example.images else None
        return Row(ids, labels, tiles, length - int(encoded["mm_token_type_ids"].sum()))

    def _write(self, example: Example) -> tuple[str, list[range], list[int]]:
        """The text, each answer's characters in it, and where each turn ends."""
        escape, images = self.processor.escape, IMAGE * len(example.images)
        pieces: list[str] = []
        for question, answer in example.turns:
            if answer.strip():
                lead, shown = ("\n", "") if pieces else ("", images)
                if question is None:
                    pieces += [lead + shown, escape(answer), ""]
                else:
                    opening = f"{lead}User:{shown}{escape(question)}{END_OF_UTTERANCE}\nAssistant: "
                    pieces += [opening, escape(answer), END_OF_UTTERANCE]
        if not pieces:
            raise ValueError("the row has no answer")
        ends = list(accumulate(map(len, pieces)))
        return "".join(pieces), list(map(range, ends[::3], ends[1::3], strict=True)), ends[2::3]

    def _mask(
        self, ids: np.ndarray, is_answer: np.ndarray, masking: Masking, rng: random.Random
    ) -> tuple[Tensor, Tensor]:
        # Drawn for answer tokens alone, so that another image leaves the masks where they were.
        generator = np.random.default_rng(rng.getrandbits(64))
        answer = np.flatnonzero(is_answer)
        chosen = answer[generator.random(len(answer)) < masking.rate]
        fate = generator.random(len(chosen))
        masked, labels = ids.copy(), np.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        masked[chosen[fate < masking.mask]] = self.processor.tokenizer.mask_token_id
        replaced = chosen[fate >= 1 - masking.random]
        masked[replaced] = generator.choice(self.ordinary, len(replaced))
        return torch.from_numpy(masked), torch.from_numpy(labels)


def pack(rows: Sequence[Row]) -> dict[str, Tensor]:
    """The rows end to end. Positions start again at each, which keeps them from attending to each other."""
    return join_packs(list(map(_as_pack, rows)))


def join_packs(packs: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    # A lone pack is not copied, and so stays in pinned memory.
    if len(packs) == 1:
        return packs[0]
    names = dict.fromkeys(name for each in packs for name in each)
    return {name: torch.cat([each[name] for each in packs if name in each], dim=1) for name in names}


def _as_pack(row: Row) -> dict[str, Tensor]:
    tensors = {"input_ids": row.input_ids, "position_ids": torch.arange(len(row.input_ids)), "labels": row.labels}
    if row.tiles is not None:
        tensors["pixel_values"] = row.tiles
    return {name: tensor[None] for name, tensor in tensors.items()}
