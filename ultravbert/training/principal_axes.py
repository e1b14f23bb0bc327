"""Turning a projection so that its first dimensions carry the most, and evening out how much they carry.

A short training leaves a new projection far from Matryoshka order, on which narrow vectors and the index rely. It also
leaves a few directions so strong that they drown the others in a page's mean.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ultravbert.checkpoints.retrievers import Pipeline, projection_of

from .page_store import PageStore
from .pair_batches import Pair

_SAMPLED_PAGES, _SAMPLED_QUERIES = 128, 1024
# Full whitening, 0.5, makes the noise of the weakest directions as loud as the words, and scores below none.
_WHITENING_POWER = 0.3
_WEAKEST_STRENGTH = 0.01


@torch.no_grad()
def turn_projection(store: PageStore, pairs: Sequence[Pair], whiten: bool = False) -> None:
    """Onto the principal axes of some training pages and queries. Only ``whiten`` changes scores at full width."""
    retriever, sample = store.retriever, random.Random(0).sample(pairs, min(_SAMPLED_QUERIES, len(pairs)))
    pipeline = retriever.pipeline.eval()
    pages = store.vectors(sorted({pair.page for pair in sample[:_SAMPLED_PAGES]}))
    queries = retriever.vectors([pair.query for pair in sample], "query")
    strengths, axes = torch.linalg.eigh(_token_moments(pipeline, pages) + _token_moments(pipeline, queries))
    if whiten:
        axes = axes * (strengths / strengths.mean() + _WEAKEST_STRENGTH) ** -_WHITENING_POWER
    for parameter in projection_of(pipeline).parameters():
        parameter.copy_(axes.flip(1).T @ parameter.cpu().double())


def _token_moments(pipeline: Pipeline, encoding: Iterator[Tensor]) -> Tensor:
    """Of the projected tokens that ``encoding`` computes. Bi's pooled vectors would be too few to span the width."""
    projection = projection_of(pipeline)
    total = torch.zeros(projection.out_features, projection.out_features, dtype=torch.float64)

    def add(module: nn.Module, inputs: Any, outputs: dict[str, Tensor]) -> None:
        states = outputs["token_embeddings"][outputs["attention_mask"].bool()]
        tokens = nn.functional.normalize(projection(states)).cpu().double()
        total.addmm_(tokens.T, tokens)

    with pipeline[0].register_forward_hook(add):
        deque(encoding, maxlen=0)
    return total / total.trace()
