"""Endless streams of raw rows, split into lanes and resumable at any row."""

import glob
import random
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, Protocol

import datasets
from datasets.distributed import split_dataset_by_node

from ultravbert.documents.folders import find_documents

type Position = dict[str, Any]
"""Where a stream goes on after a row, as JSON. Empty at the start."""

_LOCAL_FORMATS = {".parquet": "parquet", ".jsonl": "text", ".ndjson": "text"}
# Rows shuffled together. Unlike a rolling buffer, a block can be read again after a restart, so no row is lost.
_BLOCK = 64


class Reader(Protocol):
    size: int | None

    def read(self, lane: int, lanes: int, seed: int, position: Position) -> Iterator[tuple[Any, Position]]:
        """One lane's rows, epoch after epoch. In an epoch every row goes to one lane."""

    def first_epoch(self, seed: int) -> Iterator[Any]: ...


class ListReader:
    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows
        self.size: int | None = len(rows)

    def _shuffled(self, seed: int, epoch: int) -> list[Any]:
        return random.Random(f"{seed}/{epoch}").sample(self.rows, len(self.rows))

    def read(self, lane: int, lanes: int, seed: int, position: Position) -> Iterator[tuple[Any, Position]]:
        order, shuffled_for = [], None
        for index in count(position.get("next", lane), lanes):
            epoch, place = divmod(index, len(self.rows))
            if epoch != shuffled_for:
                order, shuffled_for = self._shuffled(seed, epoch), epoch
            yield order[place], {"next": index + lanes}

    def first_epoch(self, seed: int) -> Iterator[Any]:
        return iter(self._shuffled(seed, 0))


class StreamReader:
    """A Hub data set, or local Parquet or JSONL files. A JSONL row is its line, so that a bad one spoils no other."""

    def __init__(self, path: str, subset: str | None, split: str) -> None:
        self.path, self.folder = path, Path()
        if files := _local_files(Path(path) / (subset or "")):
            formats = {_LOCAL_FORMATS[file.suffix.lower()] for file in files}
            if len(formats) > 1:
                raise ValueError(f"{path} holds both Parquet and JSONL files; make them two sources.")
            self.folder = Path(path) / (subset or "") if Path(path).is_dir() else files[0].parent
            self.is_lines = formats == {"text"}
            options = {"encoding": "utf-8-sig", "encoding_errors": "replace"} if self.is_lines else {}
            names = [glob.escape(str(file.absolute())) for file in files]
            dataset = datasets.load_dataset(*formats, data_files=names, split="train", streaming=True, **options)
        elif Path(path).exists():
            raise ValueError(f"{Path(path) / (subset or '')} holds no Parquet or JSONL file.")
        else:
            self.is_lines = False
            try:
                dataset = datasets.load_dataset(path, subset, split=split, streaming=True)
            except (OSError, ValueError) as error:
                raise OSError(f"{path} is no local file, and cannot be streamed from the Hub: {error}") from error
        splits = dataset.info.splits or {}
        self.size: int | None = (splits[split].num_examples or None) if split in splits else None
        # Images stay bytes, so that a broken one fails its own row and not the stream.
        self.dataset = dataset.decode(False) if dataset.features else dataset

    def _part(self, lane: int, lanes: int, seed: int, epoch: int) -> Any:
        dataset = self.dataset
        if by_file := dataset.num_shards >= lanes:
            # Lanes swap files each epoch, so that rows of short files are not seen more often for ever.
            dataset = dataset.shard(lanes, (lane + epoch) % lanes, contiguous=False)
        dataset = dataset.shuffle(seed + epoch, buffer_size=1, max_buffer_input_shards=1)
        return dataset if by_file else split_dataset_by_node(dataset, lane, lanes)

    def read(self, lane: int, lanes: int, seed: int, position: Position) -> Iterator[tuple[Any, Position]]:
        start, number, skip = position.get("start"), position.get("block", 0), position.get("skip", 0)
        for epoch in count(position.get("epoch", 0)):
            part = self._part(lane, lanes, seed, epoch)
            if start is not None:
                part.load_state_dict(start)
            rows = self._rows(part)
            while block := list(islice(rows, _BLOCK)):
                random.Random(f"{seed}/{lane}/{epoch}/{number}").shuffle(block)
                for place in range(skip, len(block)):
                    yield block[place], {"epoch": epoch, "start": start, "block": number, "skip": place + 1}
                start, number, skip = part.state_dict(), number + 1, 0
            if not number:
                raise ValueError(f"{self.path} has no rows" + f" for lane {lane + 1} of {lanes}" * (lanes > 1) + ".")
            start, number = None, 0

    def first_epoch(self, seed: int) -> Iterator[Any]:
        return self._rows(self._part(0, 1, seed, 0))

    def _rows(self, dataset: Any) -> Iterator[Any]:
        return (row["text"] for row in dataset if row["text"].strip()) if self.is_lines else iter(dataset)


def _local_files(path: Path) -> list[Path]:
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    found = (file for match in matches for file in find_documents(match, _LOCAL_FORMATS))
    return [file for file in found if file.suffix.lower() in _LOCAL_FORMATS]
