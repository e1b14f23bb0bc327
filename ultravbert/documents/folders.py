"""The documents in a folder."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

PDF = {".pdf"}
DOCUMENTS = PDF | {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".gif", ".bmp", ".avif", ".jp2"}


def _raise(error: OSError) -> None:
    raise error


def find_documents(
    path: Path, suffixes: Collection[str] = DOCUMENTS, on_error: Callable[[OSError], None] = _raise
) -> Iterator[Path]:
    """``path`` if it is a file, or else the files below it, in order. Hidden ones are left out."""
    if path.is_file():
        yield path
        return
    for folder, subfolders, names in path.walk(on_error=on_error):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            # Opening a pipe would wait for ever.
            if not name.startswith(".") and Path(name).suffix.lower() in suffixes and not (folder / name).is_fifo():
                yield folder / name
