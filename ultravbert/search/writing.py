"""Encoding files, and committing them to an index a few whole files at a time."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import batched, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import Tensor

from ultravbert.documents.pages import Page, page_texts
from ultravbert.retrieval.retriever import Retriever

from .changes import reason
from .codes import Codec
from .settings import Settings
from .store import File, Store, identity_columns

# At most this much work is lost to a crash, beyond the file in hand.
_COMMIT_SECONDS = 20
_COMMIT_PAGES = 1024
_COMMITS_BETWEEN_UPKEEP = 100
# The stream renders ahead of what it has given back, by no more than this.
_PAGES_AHEAD = 16


@cache
def codec_of(settings: Settings) -> Codec:
    return Codec(settings.width, settings.bits, settings.sketch_width, settings.sketch_tokens)


def vector_columns(vectors: Tensor, settings: Settings) -> dict[str, Any]:
    if settings.kind == "bi":
        return {"vector": vectors[0].half().numpy()}
    codec = codec_of(settings)
    return {"codes": codec.encode(vectors), "sketch": list(codec.sketch(vectors))}


class Writer:
    """Rows wait in temporary files, so that memory does not grow with the length of a document."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.waiting: dict[Path, pa.Table] = {}
        self.since, self.commits = time.monotonic(), 0

    def add(self, file: File, pages: Iterable[dict[str, Any]]) -> None:
        """Stage a file. If ``pages`` raises, none of it is staged."""
        rows = (content | identity_columns(file, content["page"]) for content in pages)
        tables = (pa.Table.from_pylist(list(chunk), self.store.schema) for chunk in batched(rows, 64, strict=False))
        self.waiting[file.path] = next(tables) if file.pages <= 64 else self._spooled(tables)
        is_large = sum(map(len, self.waiting.values())) >= _COMMIT_PAGES
        if is_large or time.monotonic() - self.since >= _COMMIT_SECONDS:
            self.commit()

    def copy(self, copies: Iterable[tuple[File, File]]) -> list[File]:
        """Commit files under new names or times. Returns those whose source has been replaced in the meantime."""
        lost = []
        for source, copy in copies:
            if len(rows := self.store.contents(source)) == copy.pages:
                self.add(copy, (row for batch in rows.to_batches(64) for row in batch.to_pylist()))
            else:
                lost.append(copy)
        self.commit()
        return lost

    def _spooled(self, tables: Iterable[pa.Table]) -> pa.Table:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            with pa.ipc.new_file(f"{scratch}/rows", self.store.schema) as spool:
                for table in tables:
                    spool.write_table(table)
            return pa.ipc.open_file(pa.memory_map(f"{scratch}/rows")).read_all()

    def commit(self) -> None:
        waiting, self.waiting = self.waiting, {}
        if waiting:
            self.store.replace(list(waiting), pa.concat_tables(waiting.values()))
            self.commits += 1
            if self.commits % _COMMITS_BETWEEN_UPKEEP == 0:
                self.store.maintain()
        self.since = time.monotonic()


class _UnreadablePageError(Exception):
    pass


def encode_files(
    files: Sequence[File],
    retriever: Retriever,
    writer: Writer,
    password: str | None,
    on_progress: Callable[[int, int], None],
) -> dict[Path, str]:
    """Write ``files``, as one stream of pages so that a GPU never waits. Returns those that could not be read."""
    settings, failures, remaining = writer.store.settings, dict[Path, str](), deque(files)
    assert settings is not None
    tiling = retriever.processor.image_processor.tiling()
    total = sum(file.pages for file in files)
    on_progress(0, total)

    def contents(file: File, vectors: Iterator[Tensor], ahead: deque[Page]) -> Iterator[dict[str, Any]]:
        texts = page_texts(list(islice(ahead, file.pages)), password)
        for _ in range(file.pages):
            try:
                found, text = next(vectors), next(texts)
            except (OSError, ValueError) as error:
                raise _UnreadablePageError from error
            number = ahead.popleft().number
            on_progress(total - len(ahead), total)
            yield {"page": number, "text": text, "has_text": bool(text)} | vector_columns(found, settings)

    while remaining:
        ahead = deque(Page(file.path, index + 1) for file in remaining for index in range(file.pages))
        limit = settings.max_tokens if settings.kind == "col" else None
        vectors = retriever.vectors(list(ahead), width=settings.width, max_tokens=limit, password=password)
        try:
            while remaining:
                writer.add(remaining[0], contents(remaining[0], vectors, ahead))
                remaining.popleft()
        except _UnreadablePageError as stop:
            for page in islice(ahead, _PAGES_AHEAD):
                try:
                    page.render(tiling, password), page.text(password)
                except (OSError, ValueError) as error:
                    failures[page.path] = reason(page.path, error)
            if not any(file.path in failures for file in remaining):
                raise stop.__cause__ or stop from None
            remaining = deque(file for file in remaining if file.path not in failures)
    return failures
