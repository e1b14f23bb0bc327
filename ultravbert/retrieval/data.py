"""Any of the forms that labelled pages come in, as a collection."""

import os
from pathlib import Path

from .collection import Collection
from .image_datasets import is_dataset, read_dataset
from .query_tables import read_table
from .text_queries import queries_from_pdfs


def load_collection(
    data: str | os.PathLike[str], *, split: str | None = None, queries_per_page: int = 4, seed: int = 0
) -> Collection:
    """Read a table of query, file and page, a folder of PDFs, or a data set of images, on disk or on the Hub."""
    path = Path(data)
    if is_dataset(path):
        collection = read_dataset(os.fspath(data), split)
    elif path.is_dir() or path.suffix.lower() == ".pdf":
        collection = queries_from_pdfs(path, queries_per_page, seed)
    else:
        collection = read_table(path)
    if not collection.answers:
        raise ValueError(f"{data} gives no queries.")
    return collection
