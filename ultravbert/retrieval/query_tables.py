"""Tables of query, file and page: CSV as spreadsheets save it, JSONL and Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from charset_normalizer import from_bytes

from ultravbert.documents.pages import Page, open_document

from .collection import Collection

type Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each row, after its place as an error would name it."""

_COLUMNS = {"query": "query", "question": "query", "file": "file", "filename": "file", "path": "file", "page": "page"}
_FAULTS_SHOWN = 5


def read_table(path: Path) -> Collection:
    """Files are found from the table's folder. All their pages join the collection, named by a row or not."""
    readers = {".jsonl": _json_rows, ".ndjson": _json_rows, ".parquet": _parquet_rows}
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path}: save the sheet as CSV.")
    collection, faults = Collection(), []
    places: dict[Path, range] = {}
    for where, row in readers.get(path.suffix.lower(), _csv_rows)(path):
        cells = {_column(name): "" if cell is None else str(cell).strip() for name, cell in row.items()}
        query, name, number = (cells.get(column, "") for column in ("query", "file", "page"))
        if not any((query, name, number)):
            continue
        try:
            if not query or not name:
                raise ValueError(f"it has no {'file' if query else 'query'}")
            file = (path.parent / Path(name.replace("\\", "/")).expanduser()).resolve()
            if file not in places:
                with closing(open_document(file)) as document:
                    places[file] = range(len(collection.pages), len(collection.pages) + len(document))
                    collection.pages += [Page(file, index + 1) for index in range(len(document))]
            collection.add(query, places[file][_page_index(number, name, len(places[file]))])
        except OSError as error:
            faults.append(f"{where}: {name}: {error.strerror}")
        except ValueError as error:
            faults.append(f"{where}: {str(error).rstrip('.')}")
    if faults:
        more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
        raise ValueError(f"{path}: {'; '.join(faults[:_FAULTS_SHOWN])}{more}.")
    return collection


def _column(name: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[^a-z]|number$", "", name.strip().lower()))


def _page_index(number: str, name: str, count: int) -> int:
    if not number and count > 1:
        raise ValueError(f"it has no page, and {name} has {count}")
    # A column of numbers with a gap in it is often saved as 3.0.
    whole = re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", number or "1")
    if whole is None or not 1 <= int(whole[1]) <= count:
        raise ValueError(f"{name} has no page {number}; its pages run from 1 to {count}")
    return int(whole[1]) - 1


def _decoded(path: Path) -> io.StringIO:
    text = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    return io.StringIO(str(text or ""), newline=None)


def _csv_rows(path: Path) -> Rows:
    lines = list(_decoded(path))
    # The header is the line that names the columns, and its separator is the one that sets them apart.
    for skipped, line in enumerate(lines):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if {"query", "file"} <= set(map(_column, header)):
                return _csv_body(path, lines[skipped + 1 :], skipped + 1, header, separator)
    raise ValueError(f"{path} has no header that names the columns query, file and page.")


def _csv_body(path: Path, lines: list[str], offset: int, header: list[str], separator: str) -> Rows:
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True), offset + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{path}: line {first} has more cells than the header; put its query in quotes.")
            if cells != header:
                yield f"line {first}", dict(zip(header, cells, strict=False))
            first = offset + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}: line {first}: {error}.") from error


def _json_rows(path: Path) -> Rows:
    for number, line in enumerate(_decoded(path), start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise ValueError(f"{path}: line {number} is not a JSON object.")
            yield f"line {number}", row


def _parquet_rows(path: Path) -> Rows:
    names = [name for name in pq.read_schema(path).names if _column(name)]
    for number, row in enumerate(pq.read_table(path, columns=names).to_pylist(), start=1):
        yield f"row {number}", row
