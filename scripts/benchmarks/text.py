"""Text alone."""

from collections.abc import Iterator
from functools import partial

import torch

from .measure import Row, interleave
from .subjects import Subjects


@torch.no_grad()
def text(subjects: Subjects) -> Iterator[Row]:
    peer, ours = (subjects.model(side, dtype=subjects.best_dtype) for side in (False, True))
    generator = torch.Generator().manual_seed(0)
    # Evenly spread, which is kinder to the peer than real collections, where most texts are short.
    ragged = torch.linspace(10, 2000, 32).long()[torch.randperm(32, generator=generator)]
    for name, lengths, rounds in [
        ("one query of 16 tokens", torch.tensor([16]), 200),
        ("64 queries of 5 to 40 tokens", torch.randint(5, 41, (64,), generator=generator), 3 * subjects.rounds),
        ("one text of 7,000 tokens", torch.tensor([7000]), subjects.rounds),
        ("32 texts of 10 to 2,000 tokens", ragged, max(1, subjects.rounds // 3)),
    ]:
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(subjects.device)
        ids = torch.randint(100, 49_000, mask.shape, generator=generator).to(subjects.device)
        for model in (peer, ours):
            model(ids[:1, :16])
        their_times, our_times = interleave(rounds, partial(peer, ids, mask), partial(ours, ids, mask))
        yield Row(name, their_times, our_times, note=subjects.against)
