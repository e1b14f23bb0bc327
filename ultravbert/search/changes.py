"""How the files on disk differ from those in an index."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from ultravbert.documents.folders import find_documents
from ultravbert.documents.pages import open_document

from .store import File


@dataclass
class Changes:
    new: list[Path] = field(default_factory=list)
    """Files whose content the index has never seen."""
    copies: list[tuple[File, File]] = field(default_factory=list)
    """A moved, copied or touched file, after the indexed one that has the same content."""
    unchanged: int = 0
    deleted: list[Path] = field(default_factory=list)
    out_of_reach: list[Path] = field(default_factory=list)
    """Indexed files whose whole folder is missing or empty, as when a drive is not mounted."""
    failures: dict[Path, str] = field(default_factory=dict)


def reason(path: Path, error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error).removeprefix(f"{path}: ")).rstrip(".")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe(path: Path, password: str | None) -> File:
    # Its time is taken first, so that a file which changes while it is read is read again by the next run.
    status = path.stat()
    with closing(open_document(path, password)) as document:
        return File(path, status.st_size, status.st_mtime_ns, _digest(path), len(document))


def find_changes(roots: Sequence[Path], indexed: dict[Path, File]) -> Changes:
    changes = Changes()
    by_digest, sizes = {file.digest: file for file in indexed.values()}, {file.size for file in indexed.values()}

    def unreadable(error: OSError) -> None:
        changes.failures[Path(error.filename)] = reason(Path(error.filename), error)

    found = dict.fromkeys(path for root in roots for path in find_documents(root, on_error=unreadable))
    for path in found:
        try:
            status, known = path.stat(), indexed.get(path)
            if known is not None and (known.size, known.modified) == (status.st_size, status.st_mtime_ns):
                changes.unchanged += 1
            elif status.st_size in sizes and (digest := _digest(path)) in by_digest:
                source = known if known is not None and known.digest == digest else by_digest[digest]
                changes.copies.append((source, source._replace(path=path, modified=status.st_mtime_ns)))
            else:
                changes.new.append(path)
        except OSError as error:
            changes.failures[path] = reason(path, error)

    moved = {copy.digest for _, copy in changes.copies}
    for path in _vanished((path for path in indexed if path not in found), roots):
        is_gone = indexed[path].digest in moved or _has_entries(path.parent)
        (changes.deleted if is_gone else changes.out_of_reach).append(path)
    return changes


def _vanished(paths: Iterable[Path], roots: Sequence[Path]) -> Iterable[Path]:
    given = set(roots)
    for path in paths:
        if not given.isdisjoint((path, *path.parents)):
            try:
                path.lstat()
            except FileNotFoundError, NotADirectoryError:
                yield path
            except OSError:
                # Not being allowed to look is no sign that it is gone.
                continue


def _has_entries(folder: Path) -> bool:
    return folder.is_dir() and any(not entry.name.startswith(".") for entry in folder.iterdir())
