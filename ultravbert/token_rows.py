"""Text to rows of token ids: literal text, the expansion of ``<image>``, truncation and padding."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .heads import IGNORED

# A Unicode noncharacter. The text on its two sides is tokenized separately, so a special token with one inside is
# read as plain text.
_BREAK = "\ufdd0"
NO_WORD = -1
_PADDING = {"attention_mask": 0, "labels": IGNORED, "word_ids": NO_WORD, "special_tokens_mask": 1}


def escape(text: str, special_tokens: Sequence[str]) -> str:
    """``text``, made to tokenize as ordinary text even where it spells a special token."""
    for token in special_tokens:
        if token in text:
            # The BPE splits between punctuation and letters anyway, so breaking there changes no other token.
            first_letter = re.search(r"(?<=.)[^\W_]", token)
            at = first_letter.start() if first_letter else 1
            text = text.replace(token, token[:at] + _BREAK + token[at:])
    return text


@dataclass
class TokenRow:
    ids: list[int] = field(default_factory=list)
    offsets: list[tuple[int, int]] = field(default_factory=list)
    """Each token's characters in the text. All the tokens of an image point at its ``<image>``."""
    images: list[range] = field(default_factory=list)
    prefix: int = 0
    """How many tokens the tokenizer put in front."""

    def expand_images(self, image_token_id: int, expansions: Iterator[list[int]]) -> None:
        tokens = zip(self.ids, self.offsets, strict=True)
        self.ids, self.offsets = [], []
        for token, offset in tokens:
            ids = [token]
            if token == image_token_id:
                ids = next(expansions)
                self.images.append(range(len(self.ids), len(self.ids) + len(ids)))
            self.ids += ids
            self.offsets += [offset] * len(ids)

    def truncate(self, max_length: int, side: str) -> None:
        excess = len(self.ids) - max_length
        if excess <= 0:
            return
        cut = range(max_length, len(self.ids)) if side == "right" else range(self.prefix, self.prefix + excess)
        if any(image.start < cut.stop and cut.start < image.stop for image in self.images):
            raise ValueError(
                f"Truncating {len(self.ids)} tokens to {max_length} would cut into an image. "
                "Raise max_length, or lower size or max_image_tiles."
            )
        del self.ids[cut.start : cut.stop], self.offsets[cut.start : cut.stop]
        if side != "right":
            self.images = [range(image.start - excess, image.stop - excess) for image in self.images]

    def image_mask(self) -> list[int]:
        mask = [0] * len(self.ids)
        for image in self.images:
            mask[image.start : image.stop] = [1] * len(image)
        return mask


def tokenize(tokenizer: Any, texts: Sequence[str], add_special_tokens: bool) -> list[TokenRow]:
    pieces = [text.split(_BREAK) for text in texts]
    flat = [piece for row in pieces for piece in row]
    encoded = tokenizer(flat, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    results = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    prefix = tokenizer("")["input_ids"] if add_special_tokens else []
    rows = []
    for row_pieces in pieces:
        row, start = TokenRow(list(prefix), [(0, 0)] * len(prefix), prefix=len(prefix)), 0
        for piece in row_pieces:
            ids, offsets = next(results)
            row.ids += ids
            row.offsets += [(start + left, start + right) for left, right in offsets] if start else offsets
            start += len(piece) + len(_BREAK)
        rows.append(row)
    return rows


def pad(
    columns: dict[str, list[list[Any]]],
    tokenizer: Any,
    length: int | None = None,
    multiple_of: int | None = None,
    side: str | None = None,
) -> dict[str, list[list[Any]]]:
    """Pad columns of one value a token to ``length``, or to the longest row."""
    side = side or tokenizer.padding_side
    if side not in ("left", "right"):
        raise ValueError(f"padding_side is 'left' or 'right', not {side!r}.")
    length = max(length or 0, *map(len, columns["input_ids"]))
    length += -length % (multiple_of or 1)
    fillers = _PADDING | {"input_ids": tokenizer.pad_token_id, "offset_mapping": (0, 0)}

    def padded(row: list[Any], filler: Any) -> list[Any]:
        padding = [filler] * (length - len(row))
        return padding + row if side == "left" else row + padding

    return {name: [padded(row, fillers.get(name, 0)) for row in rows] for name, rows in columns.items()}
