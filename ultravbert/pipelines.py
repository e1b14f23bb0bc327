"""Pipelines that read pages: ``pipeline("page-fill-mask", repo, trust_remote_code=True)`` and its siblings."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import Pipeline

from .image_processing_ultravbert import image_rows, is_image_list
from .tiling import IMAGE
from .token_rows import NO_WORD

_ROW_KEYS = {"text", "image", "images", "words"}


class PagePipeline(Pipeline):
    """Takes a text, an image, a dict of ``text``, ``images`` and ``words``, or a list or stream of those.

    A string is always text, so a path goes under ``images``. Images that the text does not place with ``<image>``
    come before it. Arguments that the pipeline does not know go to the processor.
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_feature_extractor = _load_video_processor = False
    postprocess_arguments: tuple[str, ...] = ()

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        postprocess = {name: kwargs.pop(name) for name in self.postprocess_arguments if name in kwargs}
        return kwargs, {}, postprocess

    def __call__(self, inputs: Any = None, *, images: Any = None, batch_size: int | None = None, **kwargs: Any) -> Any:
        """``images`` holds the images of a single input, or one entry for each input in a list."""
        if inputs is None and images is None:
            raise ValueError("Pass text, images or both.")
        if inputs is None:
            inputs = [{} for _ in images] if is_image_list(images) else {}
        is_single = isinstance(inputs, (str, Mapping)) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable)
        rows = map(_as_row, [inputs] if is_single else inputs)
        if images is not None:
            listed, pages = list(rows), image_rows([images] if is_single else images)
            if len(pages) != len(listed) or any(row["images"] for row in listed):
                raise ValueError(f"Give the images of each of the {len(listed)} inputs once; got {len(pages)} sets.")
            rows = (row | {"images": row_pages} for row, row_pages in zip(listed, pages, strict=True))  # type: ignore[assignment]
        results = self._run(rows, batch_size or self._batch_size or 1, kwargs)
        return next(results) if is_single else results if isinstance(inputs, Iterator) else list(results)

    def _run(self, rows: Iterator[dict[str, Any]], batch_size: int, arguments: dict[str, Any]) -> Iterator[Any]:
        # Batched here, because transformers' own collation cannot pad tiles.
        preprocess, _, postprocess = self._sanitize_parameters(**arguments)
        while batch := list(islice(rows, batch_size)):
            outputs = self.forward(self.preprocess(batch, **self._preprocess_params | preprocess))
            for row, output in zip(batch, outputs, strict=True):
                yield self.postprocess(row | output, **self._postprocess_params | postprocess)

    def preprocess(self, rows: list[dict[str, Any]], **arguments: Any) -> dict[str, Tensor]:
        texts = [row["text"] if IMAGE in row["text"] else IMAGE * len(row["images"]) + row["text"] for row in rows]
        if any(row["words"] for row in rows):
            arguments["words"] = [row["words"] for row in rows]
        images = [row["images"] for row in rows]
        return dict(self.processor(text=texts, images=images, return_tensors="pt", **arguments))


def _as_row(given: Any) -> dict[str, Any]:
    row = given if isinstance(given, Mapping) else {"text" if isinstance(given, str) else "images": given}
    if not row.keys() <= _ROW_KEYS or row.keys() >= {"image", "images"}:
        raise ValueError(f"An input has text, images (or image) and words; got {sorted(row)}.")
    images = image_rows([row.get("images", row.get("image"))])[0]
    return {"text": row.get("text") or "", "images": images, "words": row.get("words") or []}


class PageFeatureExtractionPipeline(PagePipeline):
    """Gives a (tokens, width) tensor for each input."""

    def _forward(self, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        states = self.model(**inputs).last_hidden_state
        return [{"states": row[mask.bool()]} for row, mask in zip(states, inputs["attention_mask"], strict=True)]

    def postprocess(self, row: dict[str, Any]) -> Tensor:
        return row["states"]


class PageFillMaskPipeline(PagePipeline):
    """Gives the ``top_k`` candidates (``score``, ``token``, ``token_str``); with several masks, a list for each."""

    postprocess_arguments = ("top_k",)

    def _forward(self, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        if self.tokenizer.mask_token_id is None:
            raise ValueError("This model has no mask token, so it cannot fill masks.")
        masked = inputs["input_ids"] == self.tokenizer.mask_token_id
        counts = masked.sum(dim=1).tolist()
        if not all(counts):
            raise ValueError(f"The text has no {self.tokenizer.mask_token} to fill.")
        return [{"logits": logits} for logits in self.model(**inputs, logits_mask=masked).logits.split(counts)]

    def postprocess(self, row: dict[str, Any], top_k: int = 5) -> list[Any]:
        best = row["logits"].float().softmax(dim=-1).topk(min(top_k, row["logits"].shape[-1]))
        masks = [
            [
                {"score": score, "token": token, "token_str": self.tokenizer.decode([token])}
                for score, token in zip(scores, tokens, strict=True)
            ]
            for scores, tokens in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]
        return masks[0] if len(masks) == 1 else masks


class PageClassificationPipeline(PagePipeline):
    """Gives each ``label`` with its ``score``, best first: all of them, or the ``top_k``."""

    postprocess_arguments = ("top_k",)

    def _forward(self, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        return [{"logits": logits} for logits in self.model(**inputs).logits.float()]

    def postprocess(self, row: dict[str, Any], top_k: int | None = None) -> list[dict[str, Any]]:
        config, scores = self.model.config, row["logits"]
        if config.problem_type == "multi_label_classification":
            scores = scores.sigmoid()
        elif config.problem_type != "regression" and config.num_labels > 1:
            scores = scores.softmax(dim=-1)
        ranked = scores.argsort(descending=True)[:top_k].tolist()
        return [{"label": config.id2label[label], "score": scores[label].item()} for label in ranked]


class PageTokenClassificationPipeline(PagePipeline):
    """Gives the ``label`` and ``score`` of each of an input's ``words``."""

    def preprocess(self, rows: list[dict[str, Any]], **arguments: Any) -> dict[str, Tensor]:
        if not all(row["words"] for row in rows):
            raise ValueError('Each input needs the words to label: {"images": page, "words": [...]}.')
        return super().preprocess(rows, **arguments)

    def _forward(self, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        words = inputs["word_ids"]
        first_tokens = (words != NO_WORD) & (words.diff(prepend=torch.full_like(words[:, :1], NO_WORD)) != 0)
        logits = self.model(**inputs).logits.float()
        return [
            {"scores": row[first].softmax(dim=-1), "indices": row_words[first]}
            for row, row_words, first in zip(logits, words, first_tokens, strict=True)
        ]

    def postprocess(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        scores, labels = row["scores"].max(dim=-1)
        return [
            {"index": index, "word": row["words"][index], "label": self.model.config.id2label[label], "score": score}
            for index, label, score in zip(row["indices"].tolist(), labels.tolist(), scores.tolist(), strict=True)
        ]
