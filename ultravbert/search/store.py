"""The LanceDB table behind an index: one row for each page. Files are written and removed whole, in one commit."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import lancedb
import numpy as np
import pyarrow as pa
from filelock import FileLock
from lancedb.index import FTS, IvfRq
from lancedb.query import MatchQuery

from .settings import Settings

_TABLE = "pages"
_SETTINGS_KEY = b"ultravbert"
# Below this the engine scans every sketch in a few milliseconds.
_PAGES_BEFORE_CLUSTERING = 1000
_PARTITION_TOKENS = 4096
# The engine's own 20 clusters for each query token are too few of a large collection's.
_FEWEST_PROBES, _CANDIDATES_A_PROBE = 20, 16
_FRAGMENT_PAGES = 2048
# On object storage nothing keeps other writers out, so the versions that they may be reading are kept for a while.
_REMOTE_GRACE = timedelta(hours=1)


class File(NamedTuple):
    path: Path
    size: int
    modified: int
    digest: str
    pages: int


def file_id(path: Path) -> str:
    """Stands for a path in filters and addresses, which therefore never hold a user's text."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def _is_one_of(column: str, ids: Iterable[str]) -> str:
    return f"{column} IN ({', '.join(f"'{each}'" for each in ids)})"


def _schema(settings: Settings) -> pa.Schema:
    columns = {"id": pa.string(), "file_id": pa.string(), "path": pa.binary(), "page": pa.int32()}
    columns |= {"size": pa.int64(), "modified": pa.int64(), "digest": pa.string(), "pages": pa.int32()}
    columns |= {"text": pa.string(), "has_text": pa.bool_()}
    if settings.kind == "bi":
        columns["vector"] = pa.list_(pa.float16(), settings.width)
    else:
        columns |= {"codes": pa.large_binary(), "sketch": pa.list_(pa.list_(pa.float16(), settings.sketch_width))}
    # With a declared key, two writers that add the same page conflict and retry, where they would both succeed.
    key = pa.field("id", columns.pop("id"), False, {"lance-schema:unenforced-primary-key": "true"})
    return pa.schema([key, *columns.items()], {_SETTINGS_KEY: settings.to_json()})


def identity_columns(file: File, page: int) -> dict[str, Any]:
    name = file_id(file.path)
    return file._asdict() | {"id": f"{name}-{page}", "file_id": name, "path": os.fsencode(file.path), "page": page}


class Store:
    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = None if "://" in location else Path(location).absolute()
        self.table: Any = None
        self.settings: Settings | None = None

    @contextmanager
    def _engine(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:
            raise OSError(f"{self.location}: {str(error).partition(', /')[0].partition(', location:')[0]}") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with nullcontext() if self.folder is None else FileLock(self.folder / "write.lock"), self._engine():
            if self.table is not None:
                self.table.checkout_latest()
            yield

    def _connect(self) -> Any:
        return lancedb.connect(self.folder or self.location, read_consistency_interval=timedelta(0))

    def open(self) -> Settings | None:
        """The index's settings, or ``None`` if there is no index yet."""
        if self.table is None and (self.folder is None or (self.folder / f"{_TABLE}.lance").is_dir()):
            with self._engine():
                try:
                    table = self._connect().open_table(_TABLE)
                except ValueError as error:
                    if "not found" in str(error):
                        return None
                    raise
            self._adopt(table)
        return self.settings

    def _adopt(self, table: Any) -> None:
        if _SETTINGS_KEY not in (table.schema.metadata or {}):
            raise ValueError(f"{self.location} holds a LanceDB table that is not an UltraVBERT index.")
        self.settings = Settings.from_json(table.schema.metadata[_SETTINGS_KEY], self.location)
        self.table, self.schema = table, table.schema

    def create(self, settings: Settings) -> None:
        """If another writer has just made the index, that one's settings stand."""
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with self._writing():
                table = self._connect().create_table(_TABLE, schema=_schema(settings))
        except OSError:
            if self.open() is None:
                raise
        else:
            self._adopt(table)

    def _read[Result](self, read: Callable[[], Result]) -> Result:
        """A writer may remove the version that a read began on. The next try has the new one."""
        for _ in range(3):
            try:
                return read()
            except RuntimeError, OSError, ValueError:
                continue
        with self._engine():
            return read()

    def __len__(self) -> int:
        return 0 if self.open() is None else self._read(self.table.count_rows)

    def _rows(self, where: str, columns: Sequence[str]) -> list[dict[str, Any]]:
        return self._read(lambda: self.table.search().where(where).select(list(columns)).limit(None).to_list())

    def files(self, only: str | None = None) -> dict[Path, File]:
        """Every file, or the one with this id."""
        if self.open() is None:
            return {}
        rows = self._rows("page = 1" if only is None else _is_one_of("id", [f"{only}-1"]), File._fields)
        files = (File(**row)._replace(path=Path(os.fsdecode(row["path"]))) for row in rows)
        return {file.path: file for file in files}

    def contents(self, file: File) -> pa.Table:
        """A stored file's rows, or none if it no longer has this content."""
        where = f"{_is_one_of('file_id', [file_id(file.path)])} AND {_is_one_of('digest', [file.digest])}"
        return self._read(self.table.search().where(where).limit(None).to_arrow)

    def replace(self, paths: Sequence[Path], rows: pa.Table) -> None:
        with self._writing():
            merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
            merge.when_not_matched_by_source_delete(_is_one_of("file_id", map(file_id, paths))).execute(rows)

    def remove(self, paths: Sequence[Path]) -> None:
        with self._writing():
            self.table.delete(_is_one_of("file_id", map(file_id, paths)))

    def maintain(self) -> None:
        """Bring the engine's indexes up to date, merge small files, and free what old versions held."""
        try:
            # The engine warns that readers of the removed versions will fail; ours try again.
            with self._writing(), warnings.catch_warnings(action="ignore", category=UserWarning):
                self._drop_outgrown_clusters()
                self.table.optimize(
                    cleanup_older_than=_REMOTE_GRACE if self.folder is None else timedelta(0),
                    # Under the lock, whatever belongs to no version is left over from a writer that was killed.
                    delete_unverified=self.folder is not None,
                    compaction_options={"target_rows_per_fragment": _FRAGMENT_PAGES},
                )
                # Afterwards, or merging files would write a new index a second time.
                self._build_indexes()
        except OSError as error:
            # Another writer was at the same job, and has done it.
            if "conflict" not in str(error).lower():
                raise

    def _index_names(self) -> dict[str, str]:
        return {index.columns[0]: index.name for index in self.table.list_indices()}

    def _drop_outgrown_clusters(self) -> None:
        """The engine would split them at great cost, only for them to be replaced."""
        # The name holds how many pages the clusters were learnt from.
        name = self._index_names().get("sketch")
        if name and self.table.count_rows() >= 3 * int(name.rpartition("_")[2]):
            self.table.drop_index(name)

    def _build_indexes(self) -> None:
        names, pages = self._index_names(), self.table.count_rows()
        if "text" not in names:
            self.table.create_index("text", config=FTS())
        if "sketch" in self.schema.names and "sketch" not in names and pages >= _PAGES_BEFORE_CLUSTERING:
            sample = self.table.search().select(["sketch"]).limit(256).to_arrow()["sketch"].combine_chunks()
            tokens = pages * len(sample.flatten()) // len(sample)
            partitions = max(1, min(tokens // _PARTITION_TOKENS, int(tokens**0.5)))
            config = IvfRq("cosine", partitions, num_bits=3, max_iterations=10, sample_rate=64)
            self.table.create_index("sketch", config=config, name=f"sketch_{pages}")

    def nearest(self, query: np.ndarray, count: int, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Pages by their sketches, or for a Bi model by their vectors."""
        column = "vector" if "vector" in self.schema.names else "sketch"
        search = self.table.search(query, vector_column_name=column).distance_type("cosine")
        search = search.nprobes(max(_FEWEST_PROBES, count // _CANDIDATES_A_PROBE))
        return self._read(search.select([*columns, "_distance"]).limit(count).to_list)

    def first(self, count: int, columns: Sequence[str]) -> list[dict[str, Any]]:
        return self._read(self.table.search().select(list(columns)).limit(count).to_list)

    def matching(self, text: str, count: int, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Pages by BM25, which is in ``_score``. The text is only words: it has no operators."""
        search = self.table.search(MatchQuery(text, "text"), query_type="fts")
        return self._read(search.select([*columns, "_score"]).limit(count).to_list)
