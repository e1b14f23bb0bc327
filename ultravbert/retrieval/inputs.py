"""Whatever users pass as documents, as a pipeline's inputs."""

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from ultravbert.checkpoints.retrievers import Pipeline
from ultravbert.documents.folders import DOCUMENTS
from ultravbert.documents.pages import list_pages
from ultravbert.images import to_rgb
from ultravbert.tiling import Tiling


@runtime_checkable
class PageSource(Protocol):
    """A page that is rendered only when it is needed."""

    def render(self, tiling: Tiling, password: str | None = None) -> Image.Image: ...

    def text(self, password: str | None = None) -> str: ...


def is_file(document: Any) -> bool:
    """A string is a file if it has a document's suffix, unless it is a sentence that merely ends in one."""
    if not isinstance(document, str):
        return isinstance(document, os.PathLike)
    has_suffix = Path(document).suffix.lower() in DOCUMENTS
    return has_suffix and (len(document.split()) == 1 or os.path.isfile(document))  # noqa: PTH113


def expand_files(documents: Iterable[Any], password: str | None) -> list[Any]:
    """Each file replaced by its pages, and each ``{"text": ...}`` by its text."""
    expanded: list[Any] = []
    for document in documents:
        if is_file(document):
            expanded += list_pages([Path(document)], password=password)
        else:
            expanded.append(document["text"] if isinstance(document, dict) else document)
    return expanded


class Preprocessor:
    """The pipeline's own preprocessing, with its prompts and lengths, light enough to send to a loader's worker."""

    def __init__(self, pipeline: Pipeline, task: str, password: str | None = None) -> None:
        self.task, self.password = task, password
        self.prompt = pipeline.prompts.get(task) or None
        self.module = copy.copy(pipeline[0])
        vars(self.module).update(_modules={}, _forward_pre_hooks={}, model=SimpleNamespace(config=pipeline[0].config))

    def message(self, item: Any) -> list[dict[str, Any]]:
        """Spelt out, since the library would take a text that looks like a URL or a file name for an image."""
        processor = self.module.processor
        if isinstance(item, str):
            part = {"type": "text", "text": processor.escape(item)}
        elif isinstance(item, PageSource):
            part = {"type": "image", "image": item.render(processor.image_processor.tiling(), self.password)}
        else:
            part = {"type": "image", "image": to_rgb(item)}
        return [{"role": "user", "content": [part]}]

    def __call__(self, items: Sequence[Any]) -> dict[str, Any]:
        return dict(self.module.preprocess(list(map(self.message, items)), prompt=self.prompt, task=self.task))
