"""An index of pages that follows files on disk, and answers queries."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

lazy from ultravbert.checkpoints.loading import find_checkpoint
lazy from ultravbert.documents.pages import Page
lazy from ultravbert.retrieval.retriever import Retriever
lazy from ultravbert.retrieval.similarity_maps import SimilarityMaps

from .ranking import Hit, Mode, by_text, by_vectors
from .settings import Settings, fingerprint
from .store import File, Store, file_id
lazy from .changes import describe, find_changes, reason
lazy from .writing import Writer, encode_files

DEFAULT_MODEL = "athrael-soju/ColUltraVBERT"
MAX_QUERY_LETTERS = 2000
MAX_TOP = 1000
MAX_CANDIDATES = 20_000

type PathLike = str | os.PathLike[str]


@dataclass
class Report:
    """What an update did, in files."""

    encoded: int = 0
    reused: int = 0
    """Moved, copied or touched: their vectors were already there."""
    unchanged: int = 0
    removed: int = 0
    out_of_reach: list[Path] = field(default_factory=list)
    """Kept, since their whole folder is missing or empty."""
    failures: dict[Path, str] = field(default_factory=dict)


class Index:
    """``location`` is a folder or an address such as ``s3://bucket/name``. The first ``update`` creates the index.

    ``model`` and ``longest_edge`` default to those that the index records, and must agree with them.
    """

    def __init__(
        self,
        location: PathLike,
        model: PathLike | None = None,
        *,
        longest_edge: int | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.store = Store(os.fspath(location))
        self._model, self._longest_edge, self._device, self._precision = model, longest_edge, device, precision
        self._retriever: Retriever | None = None
        self._loading = threading.Lock()

    def __len__(self) -> int:
        """The number of pages."""
        return len(self.store)

    @property
    def settings(self) -> Settings:
        if (settings := self.store.open()) is None:
            raise FileNotFoundError(f"There is no index at {self.store.location}; make one with `ultravbert index`.")
        return settings

    def files(self) -> list[File]:
        return sorted(self.store.files().values())

    @property
    def retriever(self) -> Retriever:
        """The index's model, loaded on first use."""
        return self.load(create=False)

    def load(self, create: bool = False) -> Retriever:
        """Load the model and check it against the index, which ``create`` makes if there is none."""
        with self._loading:
            if self._retriever is None:
                recorded = self.store.open() if create else self.settings
                name = self._model or (DEFAULT_MODEL if recorded is None else recorded.model)
                folder = find_checkpoint(name, "col")
                edge = self._longest_edge or (None if recorded is None else recorded.longest_edge)
                retriever = Retriever.from_pretrained(
                    folder, device=self._device, precision=self._precision, longest_edge=edge
                )
                tiling = retriever.processor.image_processor.tiling()
                tiling.plan((1000, 10))
                known_as = str(folder.resolve()) if folder == Path(name) else str(name)
                own = Settings.new(known_as, fingerprint(folder), retriever.kind, tiling.longest_edge, retriever.width)
                if recorded is None:
                    self.store.create(own)
                self._check(own)
                self._retriever = retriever
            return self._retriever

    def _check(self, own: Settings) -> None:
        recorded, advice = self.settings, "or index into a new place."
        if (own.fingerprint, own.kind) != (recorded.fingerprint, recorded.kind):
            raise ValueError(
                f"{self.store.location} holds the vectors of another model: {recorded.model}, as it was then. "
                f"Give those weights as the model, {advice}"
            )
        if own.longest_edge != recorded.longest_edge:
            raise ValueError(
                f"{self.store.location} holds pages at {recorded.longest_edge} px. Keep that size, {advice}"
            )

    def update(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        prune: bool = False,
        password: str | None = None,
        worker: tuple[int, int] = (0, 1),
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Report:
        """Make the index agree with these files and folders. Whatever it holds from elsewhere stays.

        Args:
            prune: Also remove files whose whole folder is missing or empty.
            worker: This process's number, from 0, and how many share the work. They need no contact with each other.
            on_progress: Called with the pages encoded so far, and the pages to encode.
        """
        roots = [Path(path).resolve() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        changes, report = find_changes(roots, self.store.files()), Report()
        number, workers = worker
        if number == 0:
            report = Report(0, len(changes.copies), changes.unchanged, failures=changes.failures)
        files = []
        for path in changes.new:
            try:
                if int(file_id(path), 16) % workers == number:
                    files.append(describe(path, password))
            except (OSError, ValueError) as error:
                report.failures[path] = reason(path, error)
        if files or (self.store.open() is not None and (self._model or self._longest_edge)):
            self.load(create=True)
        if self.store.open() is None:
            return report

        writer = Writer(self.store)
        try:
            if number == 0:
                files += writer.copy(changes.copies)
                self._remove(changes.deleted + changes.out_of_reach * prune, report)
                report.out_of_reach = [] if prune else changes.out_of_reach
            if files:
                failures = encode_files(files, self.retriever, writer, password, on_progress)
                report.encoded, report.failures = len(files) - len(failures), report.failures | failures
        finally:
            # Also on Ctrl-C: what is staged is whole files.
            writer.commit()
        self.store.maintain()
        return report

    def _remove(self, paths: list[Path], report: Report) -> None:
        if paths:
            self.store.remove(paths)
        report.removed = len(paths)
        # A missing file or folder is no failure if it was named in order to remove it.
        for place in {place for path in paths for place in (path, *path.parents)}:
            report.failures.pop(place, None)

    def search(self, query: str, top: int = 10, mode: Mode = "hybrid", candidates: int | None = None) -> list[Hit]:
        """The best pages, best first. The query is plain text, with no operators.

        ``candidates`` is how many pages are scored in full. More miss less, and take longer.
        """
        if not query.strip():
            raise ValueError("The query is empty.")
        if len(query) > MAX_QUERY_LETTERS:
            raise ValueError(f"A query can have {MAX_QUERY_LETTERS:,} letters; this one has {len(query):,}.")
        if mode not in ("hybrid", "visual", "text") or not 1 <= top <= MAX_TOP:
            raise ValueError(f"mode is hybrid, visual or text, and top is from 1 to {MAX_TOP:,}.")
        if candidates is not None and not 1 <= candidates <= MAX_CANDIDATES:
            raise ValueError(f"candidates is from 1 to {MAX_CANDIDATES:,}.")
        width = self.settings.width
        if not len(self):
            raise ValueError(f"The index at {self.store.location} is empty; add files with `ultravbert index`.")
        if mode == "text":
            return by_text(self.store, query, top)
        [vectors] = self.retriever.vectors([query], "query", width=width)
        return by_vectors(self.store, vectors, top, query if mode == "hybrid" else None, candidates)

    def page(self, file: PathLike, number: int) -> Page:
        """An indexed page, provided that its file is still what was indexed."""
        return self.page_by_id(file_id(Path(file).absolute()), number)

    def page_by_id(self, identifier: str, number: int) -> Page:
        file = next(iter(self.store.files(identifier).values()), None) if identifier.isalnum() else None
        if file is None or not 1 <= number <= file.pages:
            raise FileNotFoundError("That page is not in the index.")
        status = file.path.stat()
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
            raise FileNotFoundError(f"{file.path} has changed since it was indexed; run `ultravbert index` again.")
        return Page(file.path, number)

    def similarity_maps(self, query: str, hit: Hit, password: str | None = None) -> SimilarityMaps:
        """Where the query matches. The page is encoded again, as its stored vectors have no places."""
        return self.retriever.similarity_maps(query, self.page(hit.file, hit.page), password=password)
