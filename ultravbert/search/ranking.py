"""Ranking pages by their vectors, by their text, or by both."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import torch

from .store import Store
lazy from .writing import codec_of

type Mode = Literal["hybrid", "visual", "text"]

# Pages that the engine proposes, to be scored in full: at least so many, and more as the collection grows.
_CANDIDATES = 512
_PAGES_AT_FEWEST_CANDIDATES = 2500
_TEXT_CANDIDATES = 32
_COLUMNS = ("id", "path", "page", "has_text")


class Hit(NamedTuple):
    file: Path
    page: int
    """From 1."""
    score: float


def by_text(store: Store, query: str, top: int) -> list[Hit]:
    rows = store.matching(query, top, _COLUMNS)
    return _best(rows, np.array([row["_score"] for row in rows]), top)


def by_vectors(
    store: Store, vectors: torch.Tensor, top: int, query: str | None = None, candidates: int | None = None
) -> list[Hit]:
    """With ``query``, the pages' text counts too."""
    settings = store.settings
    assert settings is not None
    columns, size = (*_COLUMNS, "vector" if settings.kind == "bi" else "codes"), len(store)
    count = max(candidates or round(_CANDIDATES * max(1, size / _PAGES_AT_FEWEST_CANDIDATES) ** 0.5), 2 * top)
    if size <= count:
        rows = store.first(count, columns)
    else:
        probe = (vectors[0] if settings.kind == "bi" else vectors[:, : settings.sketch_width]).float().numpy()
        rows = store.nearest(probe, count, columns)
    matches = [] if query is None else store.matching(query, max(_TEXT_CANDIDATES, top), columns)
    rows = list({row["id"]: row for row in (*rows, *matches)}.values())
    if not rows:
        return []
    if settings.kind == "bi":
        scores = np.array([row["vector"] for row in rows], np.float32) @ vectors[0].float().numpy()
    else:
        scores = codec_of(settings).score(vectors, [row["codes"] for row in rows]).numpy()
    if query is not None:
        bm25 = np.array([row.get("_score", 0.0) for row in rows])
        scores = fuse(scores, bm25, np.array([row["has_text"] for row in rows]))
    return _best(rows, scores, top)


def fuse(visual: np.ndarray, bm25: np.ndarray, has_text: np.ndarray) -> np.ndarray:
    """The mean of the two scores, each scaled so that its best page has 1.

    A scan has no text to match, which is no evidence against it: its visual score counts twice.
    """
    looks = 1 - (visual.max() - visual) / max(np.ptp(visual), 1e-9)
    return np.where(has_text, (looks + bm25 / bm25.max()) / 2, looks) if bm25.any() else looks


def _best(rows: list[dict[str, Any]], scores: np.ndarray, top: int) -> list[Hit]:
    hits = (
        Hit(Path(os.fsdecode(row["path"])), row["page"], float(score)) for row, score in zip(rows, scores, strict=True)
    )
    return sorted(hits, key=lambda hit: (-hit.score, hit.file, hit.page))[:top]
