"""Dropped files: kept in a folder, and indexed one after another in the background."""

import filecmp
import queue
import re
import tempfile
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from fastapi import HTTPException

from ultravbert.documents.folders import DOCUMENTS

from .index import Index


@dataclass
class Upload:
    name: str
    state: Literal["waiting", "indexing", "done", "failed"] = "waiting"
    done: int = 0
    total: int = 0
    error: str | None = None


class Uploads:
    def __init__(self, index: Index, folder: Path | None, max_bytes: int, password: str | None) -> None:
        self.index, self.folder, self.password = index, folder, password
        self.max_bytes = 0 if folder is None else max_bytes
        self.all: list[Upload] = []
        self._queue: queue.SimpleQueue[tuple[Upload, Path, bool]] = queue.SimpleQueue()
        # A daemon, so that Ctrl-C does not wait for a long file. The index holds whole files whenever it stops.
        threading.Thread(target=self._work, daemon=True).start()

    async def receive(self, name: str, declared_bytes: int, content: AsyncIterator[bytes]) -> Upload:
        if self.folder is None or not self.max_bytes:
            raise HTTPException(403, "Uploads are off; start the server with --uploads FOLDER.")
        safe = Path(re.sub(r'[\x00-\x1f<>:"|?*]', "_", re.split(r"[/\\]", name)[-1]).lstrip(". "))
        if safe.suffix.lower() not in DOCUMENTS:
            raise HTTPException(415, "Only PDFs and images can be indexed.")
        too_large = HTTPException(413, f"The file is larger than the limit of {self.max_bytes / 1e6:g} MB.")
        if declared_bytes > self.max_bytes:
            raise too_large
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
            with (draft := Path(scratch) / "draft").open("wb") as file:
                async for chunk in content:
                    if file.tell() + len(chunk) > self.max_bytes:
                        raise too_large
                    file.write(chunk)
            path, is_new = _keep(draft, self.folder, safe)
        self.all.append(upload := Upload(path.name))
        self._queue.put((upload, path, is_new))
        return upload

    def _work(self) -> None:
        while True:
            upload, path, is_new = self._queue.get()
            upload.state = "indexing"
            try:
                report = self.index.update(
                    path,
                    password=self.password,
                    on_progress=lambda done, total: vars(upload).update(done=done, total=total),  # noqa: B023
                )
                upload.error = next(iter(report.failures.values()), None)
                if upload.error and is_new:
                    path.unlink()
            except Exception as error:  # Whatever it is, the page must hear of it and later files must go on.
                upload.error = str(error) or type(error).__name__
            upload.state = "failed" if upload.error else "done"


def _keep(draft: Path, folder: Path, name: Path) -> tuple[Path, bool]:
    """Move ``draft`` to its name, or a numbered one. Nothing is overwritten, and nothing is stored twice."""
    stem = name.stem.encode()[:200].decode(errors="ignore")
    names = (folder / f"{stem}{f' ({number})' * (number > 1)}{name.suffix}" for number in count(1))
    path = next(path for path in names if not path.exists() or filecmp.cmp(path, draft, shallow=False))
    return (path, False) if path.exists() else (draft.replace(path), True)
