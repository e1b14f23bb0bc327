"""Rows kept out of training, masked once with their own page and once with another row's."""

import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .mixing import ROW_FAULTS, Data
from .recipe import Masking
from .rows import Row
from .sources import Example, fingerprint

# No source loses more than one row in this many.
_STRIDE = 10


class HeldOut(NamedTuple):
    fingerprints: frozenset[str]
    right: list[Row]
    wrong: list[Row]


def hold_out(data: Data) -> HeldOut:
    """About ``held_out_rows`` rows with images, the same number from each source that has any."""
    examples = dict(_examples(data))
    pages = [example.images for example in examples.values()]
    # Every chosen token is hidden: one left unchanged would be a free answer.
    masking = Masking(rate=data.recipe.masking.rate, mask=1, random=0)
    right, wrong = [], []
    for (key, example), other in zip(examples.items(), pages[1:] + pages[:1], strict=True):
        with suppress(*ROW_FAULTS):
            versions = (example, example._replace(images=other))
            own, swapped = (data.encoder.encode(each, data.edge, masking, random.Random(key)) for each in versions)
            # With larger images fewer turns may fit, and the two would not be comparable.
            if other is not example.images and own.text_tokens == swapped.text_tokens:
                right.append(own)
                wrong.append(swapped)
    return HeldOut(frozenset(examples), right, wrong)


def _examples(data: Data) -> Iterator[tuple[str, Example]]:
    tiling = data.encoder.processor.image_processor.tiling(size=data.edge)
    quota = -(-data.recipe.held_out_rows // len(data.sources))
    for source in data.sources:
        for raw in islice(source.reader.first_epoch(data.recipe.seed), _STRIDE - 1, _STRIDE * quota, _STRIDE):
            with suppress(*ROW_FAULTS):
                example = source.example(raw, tiling, random.Random(key := fingerprint(raw)))
                if example.images:
                    yield key, example
