"""Data sets that hold their page images: ViDoRe's BEIR layout, or rows of query and image."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq
from huggingface_hub.utils import validate_repo_id
from PIL import Image

from ultravbert.images import FORMATS, reading, to_rgb
from ultravbert.tiling import Tiling

from .collection import Collection

_BEIR = ("corpus", "queries", "qrels")
_TEXT_COLUMNS = ("text", "markdown")


def decode_image(content: bytes, name: str) -> Image.Image:
    """A data set's stored image. ``name`` is what an error calls it."""
    with reading(name):
        return to_rgb(Image.open(io.BytesIO(content), formats=FORMATS))


@dataclass(frozen=True)
class StoredPage:
    rows: Any
    """A memory-mapped data set, so that only the pages in use are in memory."""
    index: int

    def render(self, tiling: Tiling, password: str | None = None) -> Image.Image:
        stored = self.rows[self.index]["image"]
        if not stored["bytes"]:
            return to_rgb(stored["path"])
        return decode_image(stored["bytes"], f"row {self.index + 1}")

    def text(self, password: str | None = None) -> str:
        column = next((name for name in _TEXT_COLUMNS if name in self.rows.column_names), None)
        return "" if column is None else self.rows[column][self.index] or ""


def is_dataset(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".parquet" and "image" in pq.read_schema(path).names
    if path.is_dir():
        return all((path / part).is_dir() for part in _BEIR) or any(path.glob("data/*.parquet"))
    try:
        validate_repo_id(path.as_posix())
    except ValueError:
        return False
    return len(path.parts) == 2 and path.suffix.lower() not in (".csv", ".tsv", ".jsonl", ".parquet", ".pdf")


def read_dataset(name: str, split: str | None) -> Collection:
    path = Path(name)
    try:
        if path.is_file():
            return _pairs(datasets.Dataset.from_parquet(name), name)
        if (path / "qrels").is_dir():
            return _beir(*(_split(datasets.load_dataset(str(path / part)), split, name) for part in _BEIR))
        if set(_BEIR) <= set(datasets.get_dataset_config_names(name)):
            return _beir(*(_split(datasets.load_dataset(name, part), split, name) for part in _BEIR))
        return _pairs(_split(datasets.load_dataset(name), split, name), name)
    except KeyError as error:
        raise ValueError(f"{name} is not in the BEIR layout: {error} is missing.") from error
    except OSError as error:
        if path.exists():
            raise
        raise OSError(f"{name} is no file or folder here, and cannot be read from the Hub: {error}") from error


def _split(splits: Any, wanted: str | None, name: str) -> Any:
    if len(splits) == 1:
        return next(iter(splits.values()))
    if wanted not in splits:
        raise ValueError(f"{name} has the splits {', '.join(splits)}; choose one with --split.")
    return splits[wanted]


def _undecoded(rows: Any) -> Any:
    return rows.cast_column("image", datasets.Image(decode=False))


def _column(rows: Any, name: str) -> list[Any]:
    """ViDoRe spells its ids ``query-id`` in versions 1 and 2, and ``query_id`` in version 3."""
    for spelling in (name, name.replace("-", "_"), "id" if name.endswith("-id") else name):
        if spelling in rows.column_names:
            return list(rows[spelling])
    raise KeyError(name)


def _beir(corpus: Any, queries: Any, qrels: Any) -> Collection:
    places = {key: place for place, key in enumerate(_column(corpus, "corpus-id"))}
    texts = dict(zip(_column(queries, "query-id"), _column(queries, "query"), strict=True))
    corpus = _undecoded(corpus)
    collection = Collection([StoredPage(corpus, index) for index in range(len(corpus))])
    for query, page, grade in zip(*(_column(qrels, name) for name in ("query-id", "corpus-id", "score")), strict=True):
        if grade > 0:
            collection.add(texts[query], places[page], round(grade))
    return collection


def _pairs(rows: Any, name: str) -> Collection:
    """Rows that repeat an image share one page. A row with no query is a page that answers none."""
    if not {"query", "image"} <= set(rows.column_names):
        raise ValueError(f"{name} needs the columns query and image; it has {', '.join(rows.column_names)}.")
    rows, collection = _undecoded(rows), Collection()
    places: dict[bytes, int] = {}
    for index, row in enumerate(rows.select_columns(["query", "image"])):
        if row["image"] is None:
            raise ValueError(f"{name}: row {index + 1} has no image.")
        key = hashlib.sha256(row["image"]["bytes"] or row["image"]["path"].encode()).digest()
        if places.setdefault(key, len(places)) == len(collection.pages):
            collection.pages.append(StoredPage(rows, index))
        if row["query"] and row["query"].strip():
            collection.add(row["query"], places[key])
    return collection
