"""The index, on the starter's real vectors: indexing speed, size, and queries over large composed collections."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from ultravbert import Index

from .measure import Row, interleave
from .recipes import write_pages
from .subjects import Subjects

_PAGES = 2


def indexing(subjects: Subjects) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        pdf = write_pages(subjects, Path(scratch) / "pages.pdf", _PAGES)
        indexes = [Index(Path(scratch) / str(turn), "starter", device=str(subjects.device)) for turn in range(2)]
        retriever, _ = (index.load(create=True) for index in indexes)
        for index in indexes:
            index.retriever.encode_document(subjects.a4_pages(1)[0].resize((9, 900)))
        fresh = iter(indexes)
        bare, ours = interleave(
            2, lambda: retriever.encode_document(pdf, progress=False), lambda: next(fresh).update(pdf)
        )
    yield Row(f"{_PAGES} pages: the bare encoder (left) and indexing", bare, ours, note="both ours")
