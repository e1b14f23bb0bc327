"""Files in, one tensor of token states a page out."""

import os
from collections.abc import Sequence
from pathlib import Path

from ultravbert.documents.pages import Page
from ultravbert.modeling_ultravbert import UltraVBertModel
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .page_stream import encode_pages
from .progress import progress_bar
from .tensor_file import write_tensors


def embed_pages(
    model: UltraVBertModel,
    processor: UltraVBertProcessor,
    pages: Sequence[Page],
    output: Path,
    *,
    metadata: dict[str, str],
    password: str | None = None,
) -> None:
    """Write each page's states to ``output`` as ``FILE:PAGE``, showing progress on a terminal."""
    names = [f"{printable(page.path)}:{page.number}" for page in pages]
    tiling = processor.image_processor.tiling()
    settings = {"format": "pt", "longest_edge": str(tiling.longest_edge), "max_image_tiles": str(tiling.max_tiles)}
    with progress_bar() as progress:
        states = progress.track(
            encode_pages(model, processor, pages, password=password), len(pages), description="Pages"
        )
        write_tensors(output, names, states, settings | {key: printable(value) for key, value in metadata.items()})


def printable(name: str | Path) -> str:
    """A file's name as valid Unicode, which a safetensors header must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
