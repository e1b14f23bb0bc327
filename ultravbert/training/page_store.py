"""A collection's pages as tokens and cached image features, so that each is rendered and read by the tower once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ultravbert.retrieval.inputs import PageSource, Preprocessor
from ultravbert.retrieval.page_stream import Inputs, prepared
from ultravbert.retrieval.processes import processes
from ultravbert.retrieval.progress import progress_bar
from ultravbert.retrieval.retriever import Retriever

from .feature_cache import FeatureCache


class PageStore:
    """A batch names its pages by number. Their features are read as each mini-batch enters the encoder."""

    def __init__(self, retriever: Retriever, pages: Sequence[PageSource], cache: FeatureCache) -> None:
        self.retriever, self.pages, self.cache = retriever, pages, cache
        self.prepare = Preprocessor(retriever.pipeline, "document")
        self.ids: dict[int, Tensor] = {}
        self.keys: dict[int, tuple[str, ...]] = {}
        self.hook = retriever.pipeline[0].register_forward_pre_hook(self._add_features)

    def load(self, numbers: Sequence[int]) -> None:
        """Run these pages through the tower, shared among the processes."""
        state, found = processes(), {}
        own = [number for number in numbers if number not in self.ids][state.process_index :: state.num_processes]
        batches = prepared([self.pages[number] for number in own], self.prepare, state.device, batch_size=1)
        with progress_bar(state.is_main_process and bool(own)) as bar:
            for number, inputs in zip(own, bar.track(batches, len(own), description="Pages"), strict=True):
                tile_keys, _ = self.cache.fetch(inputs["pixel_values"][0])
                found[number] = inputs["input_ids"][0].int(), tuple(tile_keys)
        for share in gather_object([found]):
            for number, (ids, keys) in share.items():
                self.ids[number], self.keys[number] = ids, keys

    def inputs(self, numbers: Sequence[int]) -> Inputs:
        rows = [self.ids[number].long() for number in numbers]
        return {
            "input_ids": pad_sequence(rows, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
            "page_numbers": torch.tensor(numbers),
            "modality": "message",
        }

    @torch.no_grad()
    def vectors(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        for number in numbers:
            vectors, mask = self.retriever.forward(self.inputs([number]), "document")
            yield vectors[0].cpu()[mask[0].cpu().bool()]

    def _add_features(self, module: Any, arguments: tuple[Inputs]) -> tuple[Inputs]:
        features = dict(arguments[0])
        if "page_numbers" in features:
            features["image_hidden_states"] = list(map(self._features, features.pop("page_numbers").tolist()))
        return (features,)

    def _features(self, number: int) -> Tensor:
        stored = self.cache.stored_tokens(self.keys[number])
        # The cache may be full.
        return (
            self.cache.image_tokens(self.prepare([self.pages[number]])["pixel_values"][0]) if stored is None else stored
        )
