"""Attention as oneDNN products, a head at a time. Shapes are (tokens, heads, head_dim).

A softmax between the products would cost a pass over the scores and, in bfloat16, round them first. oneDNN can fuse
a sigmoid into a product, though not an exponential. Far below zero they are the same function, so we take
``sigmoid(score - SHIFT)`` and normalise afterwards. Each row's sum shows whether that was exact to the type's
precision; a head where it was not is computed again by the caller's ``exact``.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .band import Span
from .onednn import linear

SHIFT = 60.0
# Below the lower bound, weights that matter underflow. Above the upper one the sigmoid departs from the exponential.
# A row's largest score can be from about -13 to 53 in bfloat16, and from -9 to 48 in float32.
_SUM_RANGE = {torch.bfloat16: (2.0**-106, 2.0**-10), torch.float32: (2.0**-100, 2.0**-17)}
# Queries at a time: their weights stay in cache, and memory stays linear in the length.
_ROWS = 1024


def _all_keys(tokens: int) -> list[Span]:
    size = -(-tokens // max(1, round(tokens / _ROWS)))
    return [Span(slice(start, start + size), slice(None)) for start in range(0, tokens, size)]


def _heads(q: Tensor, k: Tensor) -> Iterator[tuple[int, int]]:
    """Each head of queries, with its head of keys and values."""
    return ((head, head * k.shape[1] // q.shape[1]) for head in range(q.shape[1]))


def _weights(left: Tensor, right: Tensor, mask: Tensor | None) -> Tensor:
    weights = linear(left, right, left.new_full((len(right),), -SHIFT), "sigmoid")
    return weights if mask is None else weights.mul_(mask)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.contiguous().T)


def shifted_attention(
    q: Tensor, k: Tensor, v: Tensor, exact: Callable[[Tensor, Tensor, Tensor], Tensor], spans: Sequence[Span] = ()
) -> Tensor:
    """Without ``spans``, every query sees every key."""
    mixed, in_range = _ShiftedAttention.apply(q * q.shape[-1] ** -0.5, k, v, spans or _all_keys(len(q)))
    if in_range.all():
        return mixed
    heads = (~in_range).nonzero()[:, 0]
    shared = heads * k.shape[1] // q.shape[1]
    return mixed.index_copy(1, heads, exact(q[:, heads], k[:, shared], v[:, shared]))


class _ShiftedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        mixed, sums = torch.empty_like(q), q.new_empty(q.shape[1], len(q))
        for head, shared in _heads(q, k):
            keys, values = k[:, shared].contiguous(), v[:, shared].contiguous()
            for rows, reach, masks in spans:
                weights = _weights(q[rows, head], keys[reach], masks and masks[0])
                total = torch.sum(weights, dim=1, out=sums[head, rows])
                torch.div(_product(weights, values[reach]), total[:, None], out=mixed[rows, head])
        ctx.spans = spans
        in_range = (sums == sums.clamp(*_SUM_RANGE[q.dtype])).all(dim=1)
        ctx.save_for_backward(q, k, v, mixed, sums, in_range)
        return mixed, in_range

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, mixed, sums, in_range = ctx.saved_tensors
        # With the normalisation moved onto the gradient, the weights can stay as the sigmoid gives them.
        gradient = (gradient / sums.T[..., None]).to(q.dtype)
        baselines = -(gradient.float() * mixed).sum(dim=-1).T.contiguous()
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for head, shared in _heads(q, k):
            if not in_range[head]:
                continue
            keys, values = k[:, shared].contiguous(), v[:, shared].contiguous()
            for rows, reach, masks in ctx.spans:
                queries, incoming = q[rows, head].contiguous(), gradient[rows, head].contiguous()
                # Keys by queries, so that each query's baseline is a bias, subtracted before the product is rounded.
                weights = _weights(keys[reach], queries, masks and masks[1])
                d_scores = linear(values[reach], incoming, baselines[head, rows]).mul_(weights)
                dv[reach, shared].add_(_product(weights, incoming))
                dk[reach, shared].add_(_product(d_scores, queries))
                dq[rows, head] = _product(keys[reach].T, d_scores).T
        return dq, dk, dv, None
