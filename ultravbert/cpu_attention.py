"""Unmasked attention as oneDNN products, a head at a time. Shapes are (tokens, heads, head_dim).

A softmax between the products would cost a pass over the scores and, in bfloat16, round them first. oneDNN can fuse
a sigmoid into a product, though not an exponential. Far below zero they are the same function, so we take
``sigmoid(score - SHIFT)`` and normalise afterwards. Each row's sum shows whether that was exact to the type's
precision; a head where it was not is computed again by the caller's ``exact``.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .onednn import linear

SHIFT = 60.0
# Below the lower bound, weights that matter underflow. Above the upper one the sigmoid departs from the exponential.
# A row's largest score can be from about -13 to 53 in bfloat16, and from -9 to 48 in float32.
_SUM_RANGE = {torch.bfloat16: (2.0**-106, 2.0**-10), torch.float32: (2.0**-100, 2.0**-17)}
# Queries at a time: their weights stay in cache, and memory stays linear in the length.
_ROWS = 1024


def _blocks(q: Tensor, k: Tensor) -> Iterator[tuple[slice, int, int]]:
    """Rows of queries, their head, and its head of keys and values."""
    tokens, heads = q.shape[:2]
    size = -(-tokens // max(1, round(tokens / _ROWS)))
    for head in range(heads):
        for start in range(0, tokens, size):
            yield slice(start, start + size), head, head * k.shape[1] // heads


def _product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.contiguous().T)


def shifted_attention(q: Tensor, k: Tensor, v: Tensor, exact: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    mixed, in_range = _ShiftedAttention.apply(q * q.shape[-1] ** -0.5, k, v)
    if in_range.all():
        return mixed
    heads = (~in_range).nonzero()[:, 0]
    shared = heads * k.shape[1] // q.shape[1]
    return mixed.index_copy(1, heads, exact(q[:, heads], k[:, shared], v[:, shared]))


class _ShiftedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        shift = q.new_full((len(k),), -SHIFT)
        mixed, sums = torch.empty_like(q), q.new_empty(q.shape[1], len(q))
        for rows, head, shared in _blocks(q, k):
            weights = linear(q[rows, head], k[:, shared].contiguous(), shift, "sigmoid")
            total = torch.sum(weights, dim=1, out=sums[head, rows])
            torch.div(_product(weights, v[:, shared]), total[:, None], out=mixed[rows, head])
        in_range = (sums == sums.clamp(*_SUM_RANGE[q.dtype])).all(dim=1)
        ctx.save_for_backward(q, k, v, mixed, sums, in_range)
        return mixed, in_range

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, mixed, sums, in_range = ctx.saved_tensors
        # With the normalisation moved onto the gradient, the weights can stay as the sigmoid gives them.
        gradient = (gradient / sums.T[..., None]).to(q.dtype)
        baselines = -(gradient.float() * mixed).sum(dim=-1).T.contiguous()
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows, head, shared in _blocks(q, k):
            if not in_range[head]:
                continue
            queries, keys, incoming = q[rows, head].contiguous(), k[:, shared], gradient[rows, head].contiguous()
            # Keys by queries, so that each query's baseline is a bias, subtracted before the product is rounded.
            weights = linear(keys, queries, q.new_full((len(queries),), -SHIFT), "sigmoid")
            d_scores = linear(v[:, shared], incoming, baselines[head, rows]).mul_(weights)
            dv[:, shared] += _product(weights, incoming)
            dk[:, shared] += _product(d_scores, queries)
            dq[rows, head] = _product(keys.T, d_scores).T
        return dq, dk, dv
