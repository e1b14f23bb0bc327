"""How a padded batch becomes one stream of tokens, and which of them attend to each other."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch import Tensor

from .band import Band
from .cuda_attention import flash_attention, supports_flash_attention
from .plain_kernels import Kernels

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention over the stream: q, k and v of (tokens, heads, head_dim) in, q's shape out."""


class TokenGroup(Protocol):
    """Whole sequences, next to each other in the stream, that pass through the layers together."""

    positions: Tensor
    """(tokens,) for RoPE."""

    def attention(self, kernels: Kernels, window: int | None, dropout: float) -> Attend:
        """The attention of layers that see ``window`` tokens each way, or their whole sequence."""


class TokenLayout(Protocol):
    def pack(self, padded: Tensor) -> Tensor:
        """(batch, length, width) to (tokens, width)."""

    def unpack(self, stream: Tensor) -> Tensor:
        """(tokens, width) to (batch, length, width), with zeros at padding."""

    def groups(self, max_tokens: int | None) -> Sequence[TokenGroup]:
        """The stream in order, cut between sequences into groups of about ``max_tokens`` at most."""


def _sequence_starts(attention_mask: Tensor | None, position_ids: Tensor | None, shape: tuple[int, int]) -> Tensor:
    """(batch, length), true where a packed row begins a new sequence.

    As elsewhere in transformers, a row is packed when it has no mask and its positions return to 0.
    """
    if attention_mask is not None or position_ids is None:
        return torch.zeros(shape, dtype=torch.bool)
    return position_ids.expand(shape) == 0


class PackedLayout:
    """Drops the padding. Planned on the host: inputs given there cost the device no synchronisation."""

    def __init__(
        self, shape: tuple[int, int], attention_mask: Tensor | None, position_ids: Tensor | None, device: torch.device
    ) -> None:
        self.shape = batch, length = shape
        self.device = device
        attended = torch.ones(shape, dtype=torch.bool) if attention_mask is None else attention_mask.cpu().bool()
        rows, columns = attended.nonzero(as_tuple=True)
        self.kept = None if len(rows) == batch * length else (rows * length + columns).to(device, non_blocking=True)

        starts = _sequence_starts(attention_mask, position_ids, shape).cpu()[rows, columns]
        starts |= rows.diff(prepend=torch.tensor([-1])) != 0
        sequences = starts.cumsum(0) - 1
        self.lengths: list[int] = sequences.bincount().tolist()
        # Counted from each sequence's first token, so the side of the padding makes no difference at all.
        self.offsets = columns - columns[starts][sequences]
        self.positions = self.offsets if position_ids is None else position_ids.cpu().expand(shape)[rows, columns]

    def pack(self, padded: Tensor) -> Tensor:
        stream = padded.flatten(0, 1)
        return stream if self.kept is None else stream.index_select(0, self.kept)

    def unpack(self, stream: Tensor) -> Tensor:
        if self.kept is not None:
            padded = stream.new_zeros(self.shape[0] * self.shape[1], stream.shape[1])
            stream = padded.index_copy_(0, self.kept.to(stream.device), stream)
        return stream.unflatten(0, self.shape)

    def groups(self, max_tokens: int | None) -> Sequence[TokenGroup]:
        if not self.lengths:
            raise ValueError("attention_mask hides every token.")
        lengths: list[list[int]] = []
        sizes: list[int] = []
        for length in self.lengths:
            if not sizes or (max_tokens is not None and sizes[-1] + length > max_tokens):
                lengths.append([])
                sizes.append(0)
            lengths[-1].append(length)
            sizes[-1] += length
        parts = zip(lengths, self.offsets.split(sizes), self.positions.split(sizes), strict=True)
        return [_Sequences(*part, self.device) for part in parts]


class _Sequences:
    def __init__(self, lengths: list[int], offsets: Tensor, positions: Tensor, device: torch.device) -> None:
        self.lengths, self.offsets, self.device = lengths, offsets, device
        self.positions = self._to_device(positions)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def attention(self, kernels: Kernels, window: int | None, dropout: float) -> Attend:
        if window is not None and int(self.offsets.max()) <= window:
            window = None
        portable = self._whole(kernels, dropout) if window is None else self._banded(kernels, window, dropout)
        # A mask with holes puts neighbours in the stream further apart than the flash kernel's window assumes.
        has_holes = bool((self.offsets.diff() > 1).any())
        if dropout or (window is not None and has_holes) or not supports_flash_attention(self.device):
            return portable
        bounds = self._to_device(torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32))
        longest = max(self.lengths)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Under autocast the type is known only now.
            if v.dtype in (torch.float16, torch.bfloat16) and v.shape[-1] % 8 == 0:
                return flash_attention(q, k, v, bounds.to(v.device), longest, window)
            return portable(q, k, v)

        return attend

    def _whole(self, kernels: Kernels, dropout: float) -> Attend:
        # Neighbours of equal length share a call.
        runs = [(len(list(run)), length) for length, run in groupby(self.lengths)]
        sizes = [count * length for count, length in runs]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            pieces = [
                kernels.attention(qs.unflatten(0, run), ks.unflatten(0, run), vs.unflatten(0, run), None, dropout)
                for run, qs, ks, vs in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            ]
            return pieces[0].flatten(0, 1) if len(pieces) == 1 else torch.cat([x.flatten(0, 1) for x in pieces])

        return attend

    def _banded(self, kernels: Kernels, window: int, dropout: float) -> Attend:
        # Sequences are laid further apart than the window, so distance alone keeps them separate.
        gaps = (self.offsets == 0).cumsum(0) * (int(self.offsets.max()) + window + 1)
        band = Band(self._to_device(self.offsets + gaps), window)
        return lambda q, k, v: kernels.band_attention(q, k, v, band, dropout)


class DenseLayout:
    """Keeps the padding and masks it: fixed shapes for compilers, and whole matrices for ``output_attentions``."""

    def __init__(
        self, shape: tuple[int, int], attention_mask: Tensor | None, position_ids: Tensor | None, device: torch.device
    ) -> None:
        self.shape = shape
        self.columns = torch.arange(shape[1], device=device)
        self.positions = (self.columns if position_ids is None else position_ids.to(device)).expand(shape).flatten()
        self.attended = self.custom_mask = self.visible = None
        if attention_mask is None:
            if position_ids is not None:
                sequences = _sequence_starts(None, position_ids, shape).to(device).cumsum(1)
                self.visible = sequences[:, None, :, None] == sequences[:, None, None, :]
        elif attention_mask.ndim == 4:
            self.custom_mask = attention_mask.to(device)
        else:
            self.attended = attention_mask.to(device).bool()
            # Padding sees itself, so that no softmax is over nothing.
            self.visible = self.attended[:, None, None, :] | (
                (self.columns[:, None] == self.columns) & ~self.attended[:, None, :, None]
            )

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def unpack(self, stream: Tensor) -> Tensor:
        padded = stream.unflatten(0, self.shape)
        return padded if self.attended is None else padded.where(self.attended[..., None].to(padded.device), 0)

    def groups(self, max_tokens: int | None) -> Sequence[TokenGroup]:
        return [self]

    def attention(self, kernels: Kernels, window: int | None, dropout: float) -> Attend:
        mask = self.visible
        if self.custom_mask is not None:
            mask = self.custom_mask.to(kernels.dtype) if self.custom_mask.is_floating_point() else self.custom_mask
        elif window is not None:
            near = (self.columns[:, None] - self.columns).abs() <= window
            mask = near if mask is None else mask & near

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.unflatten(0, self.shape) for x in (q, k, v))
            return kernels.attention(q, k, v, None if mask is None else mask.to(q.device), dropout).flatten(0, 1)

        return attend
