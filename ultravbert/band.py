"""Local attention without a ``tokens x tokens`` mask. Shapes are (tokens, heads, head_dim)."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Queries at a time. Each lot reads 2 * window keys more than that, so smaller ones waste less and multiply slower.
_BLOCK = 64
_SPAN = 256


class Span(NamedTuple):
    """Some queries, and the keys that they can reach."""

    rows: slice
    keys: slice
    masks: tuple[Tensor, Tensor] | None = None
    """1 where a query sees a key and otherwise 0, as (rows, keys) and as (keys, rows)."""


class Band:
    """Tokens attend to each other where their rising ``coordinates`` are at most ``window`` apart."""

    def __init__(self, coordinates: Tensor, window: int) -> None:
        self.coordinates, self.window = coordinates.int(), window
        self._spans: dict[torch.dtype, list[Span]] = {}

    def attend(self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
        """In one call of a batched and masked ``attention``."""
        blocks = F.pad(q, (0, 0, 0, 0, 0, -len(q) % _BLOCK)).unflatten(0, (-1, _BLOCK))
        mixed = attention(blocks, self._reach(k), self._reach(v), self._block_mask.to(q.device), dropout)
        return mixed.flatten(0, 1)[: len(q)]

    def _reach(self, stream: Tensor, fill: int = 0) -> Tensor:
        """(tokens, ...) to (blocks, keys, ...): overlapping views of what each block can reach."""
        padding = (0, 0) * (stream.ndim - 1) + (self.window, self.window + -len(stream) % _BLOCK)
        return F.pad(stream, padding, value=fill).unfold(0, _BLOCK + 2 * self.window, _BLOCK).movedim(-1, 1)

    @cached_property
    def _block_mask(self) -> Tensor:
        keys = self._reach(self.coordinates, fill=-self.window - 1)
        return self._are_near(keys[:, self.window : self.window + _BLOCK], keys)[:, None]

    def _are_near(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (queries[..., None] - keys[..., None, :]).abs() <= self.window

    def spans(self, dtype: torch.dtype) -> list[Span]:
        """For kernels that take a piece at a time, and so need no copies of the overlaps."""
        if dtype not in self._spans:
            self._spans[dtype] = [self._span(start, dtype) for start in range(0, len(self.coordinates), _SPAN)]
        return self._spans[dtype]

    def _span(self, start: int, dtype: torch.dtype) -> Span:
        rows, keys = slice(start, start + _SPAN), slice(max(0, start - self.window), start + _SPAN + self.window)
        mask = self._are_near(self.coordinates[rows], self.coordinates[keys]).to(dtype)
        return Span(rows, keys, (mask, mask.T.contiguous()))
