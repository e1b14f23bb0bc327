"""BiUltraVBERT and ColUltraVBERT behind one class."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from sentence_transformers.util import batch_to_device
from torch import Tensor

from ultravbert.checkpoints.folders import push
from ultravbert.checkpoints.loading import choose_device, find_checkpoint, precision_options
from ultravbert.checkpoints.retrievers import Kind, Pipeline, kind_of, open_pipeline, retriever_kind, save_pipeline
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .inputs import Preprocessor, expand_files, is_file
from .page_stream import Inputs, stream
from .progress import progress_bar
from .scoring import maxsim, narrow
from .similarity_maps import SimilarityMaps, similarity_maps

type Vectors = Tensor | list[Tensor]
"""For Col, one (tokens, width) tensor an input. For Bi, (inputs, width)."""

_TEXT_BATCH = 32


def token_pooling(factor: float = 1, max_tokens: int | None = None) -> HierarchicalTokenPooling:
    # Vectors are pooled on the host, where the library has no kernel and would warn of that on every call.
    return HierarchicalTokenPooling(factor, max_tokens=max_tokens, use_kernels=False)


class Retriever:
    """Encodes queries and pages, and scores them. ``pipeline`` is the sentence-transformers model inside."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.kind = kind_of(pipeline)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        kind: Kind | None = None,
        device: str = "auto",
        precision: str = "auto",
        longest_edge: int | None = None,
    ) -> Self:
        """Load a retriever from a Hub name, a folder, ``starter`` or ``starter-bi``. None of its repo's code is run.

        Args:
            kind: ``"col"`` or ``"bi"``. A checkpoint that is not of this kind gets a new head, to be fine-tuned.
            precision: ``auto``, ``float32``, ``bfloat16``, ``float16`` or ``int8``.
            longest_edge: The size that pages are scaled to, in place of the checkpoint's.
        """
        if kind not in (None, "col", "bi"):
            raise ValueError(f"kind is 'col' or 'bi', not {kind!r}.")
        folder, target = find_checkpoint(name, kind or "col"), choose_device(device)
        if (kind := kind or retriever_kind(folder)) is None:
            raise ValueError(f"{name} is a base checkpoint and not a retriever; make one with `ultravbert finetune`.")
        retriever = cls(open_pipeline(folder, kind, precision_options(target, precision)).to(target))
        if longest_edge is not None:
            retriever.processor.image_processor.size = {"longest_edge": longest_edge}
        return retriever

    @property
    def processor(self) -> UltraVBertProcessor:
        return self.pipeline[0].processor

    @property
    def width(self) -> int:
        return self.pipeline.get_embedding_dimension()

    def encode_query(
        self, queries: str | Sequence[str], *, width: int | None = None, batch_size: int | None = None
    ) -> Any:
        """A query is always plain text. ``width`` keeps the first dimensions of a Matryoshka model."""
        texts = [queries] if isinstance(queries, str) else list(queries)
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError("A query must be a text that is not empty.")
        vectors = self._collect(self.vectors(texts, "query", width=width, batch_size=batch_size))
        return vectors[0] if isinstance(queries, str) else vectors

    def encode_document(
        self,
        documents: Any,
        *,
        width: int | None = None,
        pool_factor: float = 1,
        batch_size: int | None = None,
        password: str | None = None,
        progress: bool | None = None,
    ) -> Any:
        """One entry for each image, each text, and each page of each file, in order.

        Args:
            documents: A list of PIL images, arrays, paths of PDFs and images, and texts. A string that has such a
                file's suffix is a path; ``{"text": ...}`` never is. A lone image or text gives a lone result.
            pool_factor: For Col, merge similar tokens until this many times fewer remain.
            progress: By default it is shown for more than one page.
        """
        is_lone = not isinstance(documents, Iterator | list | tuple)
        items = expand_files([documents] if is_lone else documents, password)
        found = self.vectors(items, width=width, pool_factor=pool_factor, batch_size=batch_size, password=password)
        with progress_bar(len(items) > 1 if progress is None else progress) as bar:
            vectors = self._collect(iter(bar.track(found, len(items), description="Pages")))
        return vectors[0] if is_lone and not is_file(documents) else vectors

    def vectors(
        self,
        items: Sequence[Any],
        task: str = "document",
        *,
        width: int | None = None,
        pool_factor: float = 1,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        password: str | None = None,
    ) -> Iterator[Tensor]:
        """Lazily, the (vectors, width) of each text, image or page. A Bi model gives one vector."""
        if pool_factor != 1 and self.kind == "bi":
            raise ValueError("pool_factor is for Col models; a Bi model gives one vector a page.")
        pooling = token_pooling(pool_factor, max_tokens) if pool_factor != 1 or max_tokens else None
        width = self.pipeline.truncate_dim if width is None else width
        narrow(torch.ones(self.width), width)
        prepare, compute = Preprocessor(self.pipeline, task, password), partial(self.forward, task=task)
        for is_text, run in groupby(items, key=lambda item: isinstance(item, str)):
            size, workers = (batch_size or _TEXT_BATCH, 0) if is_text else (batch_size, None)
            for vectors in stream(list(run), prepare, compute, self.pipeline.device, size, workers):
                yield narrow(vectors if pooling is None else pooling.pool_one(vectors), width)

    def forward(self, inputs: Inputs, task: str) -> tuple[Tensor, Tensor]:
        """(batch, vectors, width), and a mask of those that count."""
        outputs = self.pipeline(batch_to_device(inputs, self.pipeline.device), task=task)
        if self.kind == "col":
            return outputs["token_embeddings"], outputs["attention_mask"]
        pooled = outputs["sentence_embedding"][:, None]
        if self.pipeline.similarity_fn_name == "cosine":
            pooled = torch.nn.functional.normalize(pooled, dim=-1)
        return pooled, torch.ones(len(pooled), 1)

    def _collect(self, vectors: Iterator[Tensor]) -> Vectors:
        found = list(vectors)
        return found if self.kind == "col" else torch.cat(found) if found else torch.empty(0, self.width)

    def similarity(self, queries: Vectors, documents: Vectors) -> Tensor:
        """(queries, documents) in float32: MaxSim for Col, the cosine for Bi. A lone entry counts as a list of one."""
        if self.kind == "bi":
            left, right = (
                torch.atleast_2d(side if isinstance(side, Tensor) else torch.stack(side)).float()
                for side in (queries, documents)
            )
            return left @ right.T
        asked, pages = (
            [side] if isinstance(side, Tensor) and side.ndim == 2 else list(side) for side in (queries, documents)
        )
        device = self.pipeline.device
        scores = maxsim([query.to(device) for query in asked], pages).cpu()
        if self.pipeline.similarity_fn_name == "meanmaxsim":
            scores /= torch.tensor(list(map(len, asked)))[:, None]
        return scores

    def similarity_maps(self, query: str, page: Any, *, password: str | None = None) -> SimilarityMaps:
        """Where on a page each word of the query is matched. ``page`` is an image, or a file of one page."""
        if self.kind != "col":
            raise ValueError("Similarity maps need a Col model; a Bi model has no vector for each place on a page.")
        pages = expand_files([page], password)
        if len(pages) != 1 or isinstance(pages[0], str):
            raise ValueError("A similarity map is of one page; choose it with ultravbert.load_pages(file, number).")
        return similarity_maps(self, query, pages[0], password)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a sentence-transformers repo to a new or empty folder."""
        save_pipeline(self.pipeline, Path(folder), Path(folder).resolve().name)

    def push_to_hub(self, repo: str, *, private: bool = True) -> str:
        """Upload it, and return the repo's address."""
        with tempfile.TemporaryDirectory() as scratch:
            save_pipeline(self.pipeline, Path(scratch) / "repo", repo)
            return push(Path(scratch) / "repo", repo, private)
