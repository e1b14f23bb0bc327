"""A retriever's quality on a collection, beside BM25 on the text layer."""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import bm25s
import numpy as np
import torch
from torch import Tensor

from .collection import Collection
from .metrics import ranking_metrics
from .progress import progress_bar
from .retriever import Retriever
from .scoring import maxsim

_PAGES_AT_A_TIME = 32


def score_stream(queries: Sequence[Tensor], pages: Iterable[Tensor], device: torch.device) -> Tensor:
    """(queries, pages). Pages are scored as they come and then dropped, so they need not fit in memory."""
    queries = [query.to(device) for query in queries]
    return torch.cat([maxsim(queries, chunk).cpu() for chunk in batched(pages, _PAGES_AT_A_TIME, strict=False)], dim=1)


def bm25_scores(queries: Sequence[str], texts: Sequence[str]) -> Tensor | None:
    """(queries, pages), ``-inf`` where no word matches. ``None`` if no page has any text."""
    options: dict[str, Any] = {"stopwords": "en", "return_ids": False, "show_progress": False}
    corpus = bm25s.tokenize(list(texts), **options)
    if not any(corpus):
        return None
    index = bm25s.BM25()
    index.index(corpus, show_progress=False)
    rows = [
        index.get_scores_from_ids(index.get_tokens_ids(words)) for words in bm25s.tokenize(list(queries), **options)
    ]
    scores = torch.from_numpy(np.stack(rows))
    return scores.where(scores > 0, -torch.inf)


def evaluate(
    retriever: Retriever, collection: Collection, *, width: int | None = None, pool_factor: float = 1
) -> dict[str, dict[str, float]]:
    """The metrics of ``"model"``, and of ``"bm25"`` if any page has text."""
    texts, answers = list(collection.answers), list(collection.answers.values())
    queries = list(retriever.vectors(texts, "query", width=width))
    pages = retriever.vectors(collection.pages, width=width, pool_factor=pool_factor)
    with progress_bar() as bar:
        tracked = bar.track(pages, len(collection.pages), description="Pages")
        results = {"model": ranking_metrics(score_stream(queries, tracked, retriever.pipeline.device), answers)}
    if (lexical := bm25_scores(texts, [page.text() for page in collection.pages])) is not None:
        results["bm25"] = ranking_metrics(lexical, answers)
    return results
