"""The library's cached contrastive losses, for batches in which several queries share a page.

Each page of a batch is encoded once, however many queries it answers, and is never a negative of any of them.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from sentence_transformers.multi_vector_encoder.losses import (
    CachedMultiVectorMultipleNegativesRankingLoss,
    MultiVectorMatryoshkaLoss,
)
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss, MatryoshkaLoss
from torch import Tensor, nn

from ultravbert.checkpoints.retrievers import Pipeline, kind_of

NEGATIVE, TARGET, ALSO_RELEVANT = 0, 1, 2


def contrastive(scores: Tensor, roles: Tensor, temperature: float) -> Tensor:
    """The mean cross-entropy of (queries, pages) scores. ``roles`` gives each query one ``TARGET``."""
    logits = (scores / temperature).masked_fill(roles == ALSO_RELEVANT, -torch.inf)
    return nn.functional.cross_entropy(logits, (roles == TARGET).int().argmax(dim=1))


def mean_maxsim(queries: Tensor, query_mask: Tensor, pages: Tensor, page_mask: Tensor) -> Tensor:
    """Padded (queries, tokens, width) and (pages, tokens, width) to (queries, pages), with a gradient.

    The mean over a query's tokens keeps the temperature's meaning whatever the query's length.
    """
    tokens, owners = queries[query_mask].float(), query_mask.nonzero()[:, 0]
    columns = []
    for page in (page[mask].float() for page, mask in zip(pages, page_mask, strict=True)):
        # Only the winners are in the graph, so neither pass keeps or revisits all the products.
        winners = (tokens.detach() @ page.detach().T).argmax(dim=1)
        columns.append(_Winners.apply(tokens, page, winners))
    sums = tokens.new_zeros(len(queries), len(pages)).index_add(0, owners, torch.stack(columns, dim=1))
    return sums / query_mask.sum(dim=1, keepdim=True)


class _Winners(torch.autograd.Function):
    """Each token's product with its winner, without saving a gathered copy for every page of the batch."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, page: Tensor, winners: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, page, winners)
        return torch.linalg.vecdot(tokens, page[winners])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        tokens, page, winners = ctx.saved_tensors
        weights = gradient[:, None]
        return weights * page[winners], torch.zeros_like(page).index_add_(0, winners, weights * tokens), None


def _finish(loss: Tensor, with_backward: bool) -> Tensor:
    if with_backward:
        loss.backward()
    return loss.detach() if with_backward else loss


class _KeepsLonePass:
    """Where the queries, or the pages, fit in one mini-batch, its graph is kept and not computed a second time."""

    @cached_property
    def _kept(self) -> dict[Tensor, Any]:
        return {}

    def embed_minibatch(
        self, sentence_feature: dict[str, Tensor], begin: int, end: int, with_grad: bool, **random_state: Any
    ) -> Any:
        ids = sentence_feature["input_ids"]
        if with_grad and ids in self._kept:
            return self._kept.pop(ids)
        # Several processes decide in the second pass when gradients are exchanged.
        keep = random_state["copy_random_state"] and end - begin == len(ids) and not torch.distributed.is_initialized()
        result = super().embed_minibatch(sentence_feature, begin, end, with_grad or keep, **random_state)  # type: ignore[misc]
        if keep:
            self._kept[ids] = result
        return result


class _ColLoss(_KeepsLonePass, CachedMultiVectorMultipleNegativesRankingLoss):
    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor | None = None) -> Tensor:
        self.roles = labels
        return super().forward(sentence_features, labels)

    def calculate_loss(
        self, reps: list[list[Tensor]], masks_chunks: list[list[Tensor]], *, with_backward: bool = False
    ) -> Tensor:
        assert self.roles is not None
        queries, pages = (list(zip(*side, strict=True)) for side in zip(reps, masks_chunks, strict=True))
        scores = torch.cat([torch.cat([mean_maxsim(*query, *page) for page in pages], dim=1) for query in queries])
        return _finish(contrastive(scores, self.roles, 1 / self.scale), with_backward)


class _BiLoss(_KeepsLonePass, CachedMultipleNegativesRankingLoss):
    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        assert labels is not None
        queries, pages = (nn.functional.normalize(torch.cat(side).float(), dim=1) for side in reps)
        return _finish(contrastive(queries @ pages.T, labels, 1 / self.scale), with_backward)


def retrieval_loss(pipeline: Pipeline, temperature: float, widths: Sequence[int], mini_batch_tokens: int) -> nn.Module:
    """Takes the features of the queries and of the pages, and their (queries, pages) roles as the labels."""
    is_col = kind_of(pipeline) == "col"
    loss = (_ColLoss if is_col else _BiLoss)(pipeline, scale=1 / temperature, mini_batch_num_tokens=mini_batch_tokens)
    matryoshka = MultiVectorMatryoshkaLoss if is_col else MatryoshkaLoss
    return matryoshka(pipeline, loss, widths, [1 / len(widths)] * len(widths))
