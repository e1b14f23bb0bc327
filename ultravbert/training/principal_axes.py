"""Turning a projection so that its first dimensions carry the most. Scores at full width do not change.

A short training leaves a new projection far from Matryoshka order, on which narrow vectors and the index rely.
"""

import random
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .page_store import PageStore
from .pair_batches import Pair

_SAMPLED_PAGES = 128


def principal_axes(store: PageStore, pairs: Sequence[Pair]) -> Tensor:
    """(width, width), the strongest in the first row, of some training pages and their queries."""
    sample = random.Random(0).sample(pairs, min(_SAMPLED_PAGES, len(pairs)))
    store.retriever.pipeline.eval()
    pages = store.vectors(sorted({pair.page for pair in sample}))
    queries = store.retriever.vectors([pair.query for pair in sample], "query", width=store.retriever.width)
    return torch.linalg.eigh(_moments(pages) + _moments(queries)).eigenvectors.flip(1).T


def _moments(items: Iterable[Tensor]) -> Tensor:
    total = torch.as_tensor(sum(vectors.double().T @ vectors.double() for vectors in items))
    return total / total.trace()


@torch.no_grad()
def turn(projection: nn.Linear, axes: Tensor) -> None:
    for parameter in projection.parameters():
        parameter.copy_(axes @ parameter.cpu().double())
