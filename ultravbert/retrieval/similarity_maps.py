"""Where on a page the words of a query are matched."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ultravbert.tiling import Grid

from .inputs import Preprocessor

if TYPE_CHECKING:
    from .retriever import Retriever

_HEAT = (255, 140, 0)


class PageVectors(NamedTuple):
    image: Image.Image
    vectors: Tensor
    """(rows, columns, width): the image tokens, each in its place."""


@dataclass
class SimilarityMaps:
    """A map is (rows, columns) of cosines. Its cells divide the page evenly, whatever the page's proportions."""

    page: Image.Image
    words: list[str]
    by_word: np.ndarray
    """(words, rows, columns)."""

    @property
    def overall(self) -> np.ndarray:
        """Each cell's best match with any word."""
        return self.by_word.max(axis=0)

    def picture(self, word: str | int | None = None) -> Image.Image:
        """The page, highlighted where one word matches best, or by default where any does."""
        if isinstance(word, str) and word not in self.words:
            raise ValueError(f"The query has no word {word!r}; its words are {', '.join(self.words)}.")
        maps = (
            self.by_word if word is None else self.by_word[[self.words.index(word) if isinstance(word, str) else word]]
        )
        # Most of a page is no match, so the typical cell is where the colour starts.
        floor, peak = np.median(maps, axis=(1, 2), keepdims=True), maps.max(axis=(1, 2), keepdims=True)
        heat = (((maps - floor) / np.maximum(peak - floor, 1e-6)).clip(0, 1) ** 3).max(axis=0)
        opacity = Image.fromarray((255 * heat).astype(np.uint8)).resize(self.page.size, Image.Resampling.BICUBIC)
        highlighted = ImageOps.colorize(self.page.convert("L"), "black", _HEAT)
        return Image.composite(highlighted, self.page, opacity)


def arrange(image_tokens: Tensor, grid: Grid) -> Tensor:
    """A page's (tokens, width) in reading order to (rows, columns, width). The view of the whole page is left out."""
    side = round((len(image_tokens) / grid.views) ** 0.5)
    tiles = image_tokens[: grid.rows * grid.columns * side**2].unflatten(0, (grid.rows, grid.columns, side, side))
    return tiles.transpose(1, 2).reshape(grid.rows * side, grid.columns * side, -1)


def similarity_maps(retriever: Retriever, query: str, page: Any, password: str | None = None) -> SimilarityMaps:
    return match(retriever, query, page_vectors(retriever, page, password))


@torch.no_grad()
def page_vectors(retriever: Retriever, page: Any, password: str | None = None) -> PageVectors:
    prepare = Preprocessor(retriever.pipeline, "document", password)
    image = prepare.message(page)[0]["content"][0]["image"]
    inputs = prepare([image])
    is_image = inputs["input_ids"][0] == retriever.processor.image_token_id
    grid = retriever.processor.image_processor.tiling().plan(image.size).grid
    return PageVectors(image, arrange(_token_vectors(retriever, inputs, "document")[is_image], grid))


@torch.no_grad()
def match(retriever: Retriever, query: str, page: PageVectors) -> SimilarityMaps:
    if not query.strip():
        raise ValueError("A query must be a text that is not empty.")
    prepare, processor = Preprocessor(retriever.pipeline, "query"), retriever.processor
    literal = processor.escape(query)
    messages = prepare.module.input_formatter.prepend_prompt_to_messages([prepare.message(query)], prepare.prompt or "")
    prompt = processor.apply_chat_template(messages[0][not prepare.prompt :], task="query")
    inputs = dict(processor(text=prompt, return_offsets_mapping=True, return_tensors="pt"))
    starts, ends = (inputs.pop("offset_mapping")[0] - prompt.index(literal.strip())).T
    tokens = _token_vectors(retriever, inputs | {"modality": "message"}, "query")
    words = [
        tokens[(starts < word.end()) & (ends > word.start())].mean(dim=0)
        for word in re.finditer(r"\S+", literal.strip())
    ]
    by_word = torch.einsum("rcd,wd->wrc", page.vectors, torch.stack(words))
    return SimilarityMaps(page.image, query.split(), by_word.numpy())


def _token_vectors(retriever: Retriever, inputs: dict[str, Any], task: str) -> Tensor:
    length = inputs["input_ids"].shape[1]
    vectors = retriever.forward(inputs, task)[0][0]
    if len(vectors) != length:
        raise ValueError("This model pools its tokens, so its vectors have no place on the page.")
    return vectors.float().cpu()
