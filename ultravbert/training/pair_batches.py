"""Query-page pairs, their hard negatives, and the batches that they are trained in."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from ultravbert.retrieval.evaluation import score_stream
from ultravbert.retrieval.inputs import Preprocessor

from .contrastive import ALSO_RELEVANT, NEGATIVE, TARGET
from .page_store import PageStore

# Negatives are mined among this many neighbouring pages, which keeps the time linear in the collection.
_MINING_WINDOW = 1000


class Pair(NamedTuple):
    query: str
    page: int
    relevant: frozenset[int]
    negatives: tuple[int, ...] = ()


def mine_negatives(pairs: Sequence[Pair], store: PageStore, count: int) -> list[Pair]:
    """Give each pair the ``count`` wrong pages that the model now scores highest."""
    mined = list(pairs)
    for window in batched(sorted(store.ids), _MINING_WINDOW, strict=False):
        if not (places := [place for place, pair in enumerate(pairs) if window[0] <= pair.page <= window[-1]]):
            continue
        queries = list(store.retriever.vectors([pairs[place].query for place in places], "query"))
        scores = score_stream(queries, store.vectors(window), store.retriever.pipeline.device)
        for place, row in zip(places, scores, strict=True):
            right = {store.keys[page] for page in pairs[place].relevant}
            ranked = (window[index] for index in row.argsort(descending=True, stable=True).tolist())
            wrong = [page for page in ranked if store.keys[page] not in right]
            mined[place] = pairs[place]._replace(negatives=tuple(wrong[:count]))
    return mined


class GroupedBatches(BatchSampler):
    """Shuffled batches in which a page comes with up to ``group`` of its queries, as it costs the same with one."""

    def __init__(self, pairs: Sequence[Pair], batch_size: int, group: int, seed: int, processes: int) -> None:
        self.pairs, self.group, self.seed, self.epoch = pairs, group, seed, 0
        self.batch_size, self.drop_last = batch_size, False
        # Every process must take the same number of steps.
        self.count = -(-len(pairs) // (batch_size * processes)) * processes

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[int]]:
        rng = random.Random(f"{self.seed}/{self.epoch}")
        by_page: dict[int, list[int]] = {}
        for index in rng.sample(range(len(self.pairs)), len(self.pairs)):
            by_page.setdefault(self.pairs[index].page, []).append(index)
        groups = [group for indices in by_page.values() for group in batched(indices, self.group, strict=False)]
        rng.shuffle(groups)
        for batch in torch.tensor([index for group in groups for index in group]).tensor_split(self.count):
            yield batch.tolist()


@dataclass
class PairCollator:
    pairs: Sequence[Pair]
    store: PageStore
    valid_label_columns = ["label"]

    def __call__(self, rows: list[dict[str, int]]) -> dict[str, Any]:
        pairs, keys = [self.pairs[row["pair"]] for row in rows], self.store.keys
        # By their pixels, so that a copy of the right page in another file is no negative either.
        pages = {keys[page]: page for pair in pairs for page in (pair.page, *pair.negatives)}
        columns = {key: column for column, key in enumerate(pages)}
        roles = torch.full((len(pairs), len(pages)), NEGATIVE)
        for row, pair in zip(roles, pairs, strict=True):
            row[[columns[keys[page]] for page in pair.relevant if keys[page] in columns]] = ALSO_RELEVANT
            row[columns[keys[pair.page]]] = TARGET
        sides = {
            "query": Preprocessor(self.store.retriever.pipeline, "query")([pair.query for pair in pairs]),
            "page": self.store.inputs(list(pages.values())),
        }
        return {f"{side}_{name}": value for side, inputs in sides.items() for name, value in inputs.items()} | {
            "label": roles
        }
