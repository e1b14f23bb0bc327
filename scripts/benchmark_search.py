"""Time the index on a large collection, beside exact MaxSim in sentence-transformers, and measure what it misses.

The pages of PDFS, with the starter's vectors, are hidden among pages composed from the tiles of other real pages.
"""

import itertools
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from benchmarks.measure import Row, seconds
from sentence_transformers.util import maxsim as their_maxsim
from starter_scores import Trial, encode
from torch import Tensor

from ultravbert import Retriever
from ultravbert.checkpoints.starter import LONGEST_EDGE
from ultravbert.retrieval.metrics import ranking_metrics
from ultravbert.retrieval.scoring import maxsim, narrow
from ultravbert.search.ranking import by_vectors
from ultravbert.search.settings import Settings
from ultravbert.search.store import File, Store
from ultravbert.search.writing import Writer, codec_of, vector_columns

QUERIES, ROUNDS = 40, 3
MOST_CANDIDATES = 10_000
MOST_PAGES_STUDIED_IN_FULL = 10_000
TILES_A_PAGE, TILE_TOKENS = 10, 68
NOISE = 0.3
PAGES_A_FILE = 500
# So many are far beyond any cache. The peer goes through them again and again, as it could not hold all.
PEER_PAGES = 1000


def composed_pages(real: Sequence[Tensor]) -> Iterator[Tensor]:
    tokens, generator = torch.cat(list(real)).float(), torch.Generator().manual_seed(0)
    tiles = tokens[: len(tokens) // TILE_TOKENS * TILE_TOKENS].unflatten(0, (-1, TILE_TOKENS))
    # Along the directions in which real tokens vary, so that narrowing cannot filter it out.
    noise = NOISE * (tokens - tokens.mean(dim=0))
    while True:
        page = tiles[torch.randint(len(tiles), (TILES_A_PAGE,), generator=generator)].flatten(0, 1)
        yield F.normalize(page + noise[torch.randint(len(noise), (len(page),), generator=generator)])


class Collection:
    """An index that grows, with every page's score for every query, before and after compression."""

    def __init__(self, folder: Path, settings: Settings, queries: list[Tensor], pages: Iterator[Tensor]) -> None:
        self.folder, self.settings, self.queries, self.pages = folder, settings, queries, pages
        self.store = Store(str(folder))
        self.store.create(settings)
        self.exact: list[Tensor] = []
        self.coded: list[Tensor] = []
        self.sample: list[Tensor] = []

    def grow_to(self, size: int) -> None:
        writer, codec = Writer(self.store), codec_of(self.settings)
        for start in range(len(self.store), size, PAGES_A_FILE):
            pages = list(itertools.islice(self.pages, PAGES_A_FILE))
            rows: list[dict[str, Any]] = [
                {"page": number, "text": "", "has_text": False} | vector_columns(self.fit(page), self.settings)
                for number, page in enumerate(pages, 1)
            ]
            writer.add(File(Path(str(start)), 0, 0, "", len(pages)), rows)
            self.exact.append(maxsim(self.queries, pages))
            self.coded.append(maxsim(list(map(self.fit, self.queries)), [codec.decode(row["codes"]) for row in rows]))
            self.sample += pages[: PEER_PAGES - len(self.sample)]
        writer.commit()
        self.store.maintain()

    def fit(self, vectors: Tensor) -> Tensor:
        return narrow(vectors[: self.settings.max_tokens], self.settings.width)

    def best(self, query: Tensor, candidates: int | None) -> list[int]:
        hits = by_vectors(self.store, self.fit(query), 10, candidates=candidates)
        return [int(hit.file.name) + hit.page - 1 for hit in hits]

    def time_peer(self) -> list[float]:
        everything = list(itertools.islice(itertools.cycle(self.sample), len(self.store)))
        # One query takes it minutes on a large collection.
        rounds = ROUNDS if len(everything) <= MOST_PAGES_STUDIED_IN_FULL else 1
        return [seconds(partial(their_maxsim, [query], everything)) for query in self.queries[:rounds]]

    def report(self, answers: list[dict[int, int]], peer: list[float], candidates: int | None) -> Row:
        size, exact, best = len(self.store), torch.cat(self.exact, dim=1), partial(self.best, candidates=candidates)
        found = list(map(best, self.queries))
        ours = [seconds(partial(best, query)) for query in self.queries]

        def recall(scores: Tensor, top: int) -> float:
            wanted = scores.topk(top).indices.tolist()
            return statistics.mean(len({*ideal} & {*hits}) / top for ideal, hits in zip(wanted, found, strict=True))

        ranked = torch.zeros_like(exact).scatter(
            1, torch.tensor(found), torch.arange(10.0, 0, -1).expand(len(found), 10)
        )
        stored = sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        got, ideal = (ranking_metrics(scores, answers)["nDCG@5"] for scores in (ranked, exact))
        note = (
            f"finds {recall(exact, 1):.2f} of the exact best pages, {recall(exact, 10):.2f} of the exact top 10 and "
            f"{recall(torch.cat(self.coded, dim=1), 10):.2f} of the codes' top 10; nDCG@5 "
            f"{got:.3f} against {ideal:.3f}; {stored / size / 1000:.1f} KB a page; "
            f"the median of all {len(ours)} queries is {statistics.median(ours):.2f} s"
        )
        work = f"a warm query over {size:,} pages, {candidates or 'default'} candidates"
        return Row(work, peer, ours[: len(peer)], note=note)


def main(pdfs: Path, sizes: list[int], work: Path = Path("starter-work")) -> None:
    """SIZES are numbers of pages, rising. WORK holds what starter_data.py gathers, in pages."""
    trial, retriever = Trial(pdfs, work / "pages"), Retriever.from_pretrained("starter")
    settings = Settings.new("starter", "", "col", LONGEST_EDGE, retriever.width)
    real = encode(retriever, trial.pages, work / "features")
    own, others = [page.float() for page in real[: len(trial.own)]], real[len(trial.own) :]
    chosen = range(trial.phrases)[:: max(1, trial.phrases // QUERIES)][:QUERIES]
    queries = retriever.encode_query([trial.queries[number] for number in chosen])
    print(Row.HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        pages = itertools.chain(own, composed_pages(others))
        collection = Collection(Path(scratch), settings, [query.float() for query in queries], pages)
        for size in sizes:
            collection.grow_to(size)
            peer = collection.time_peer()
            for candidates in (None, 256, MOST_CANDIDATES)[: 3 if size <= MOST_PAGES_STUDIED_IN_FULL else 1]:
                print(collection.report([trial.answers[number] for number in chosen], peer, candidates), flush=True)


if __name__ == "__main__":
    typer.run(main)
