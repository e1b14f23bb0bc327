"""Fine-tuning a retriever on a collection, with a frozen tower and connector."""

import hashlib
import os
import random
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ultravbert.checkpoints.loading import find_checkpoint
from ultravbert.checkpoints.retrievers import Kind, projection_of, retriever_kind, save_pipeline, set_prompts
from ultravbert.retrieval.collection import Collection
from ultravbert.retrieval.data import load_collection
from ultravbert.retrieval.evaluation import score_stream
from ultravbert.retrieval.metrics import ranking_metrics
from ultravbert.retrieval.processes import processes
from ultravbert.retrieval.retriever import Retriever

from .contrastive import retrieval_loss
from .feature_cache import FeatureCache
from .launch import tokens_per_pass, training_dtype
from .page_store import PageStore
from .pair_batches import Pair, mine_negatives
from .pair_trainer import Finetuning, pair_trainer
from .parameters import add_adapters, narrow_frozen
from .principal_axes import turn_projection
from .recipe import Adapters
from .reporting import Reporter
from .run_folder import checkpoint_to_resume, working_folder

_MATRYOSHKA_WIDTHS = (128, 256, 320, 512)
_MAX_HELD_OUT = 500
_MAX_HELD_OUT_PAGES = 1000
_MIN_QUERIES = 4


class Outcome(NamedTuple):
    folder: Path
    before: dict[str, float]
    after: dict[str, float]
    queries: int
    pages: int
    """How many held-out queries the metrics are of, and among how many pages."""


def finetune(
    data: str | os.PathLike[str],
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    kind: Kind = "col",
    *,
    whiten: bool = False,
    mini_batch_tokens: int | None = None,
    save_every: int = 10,
    feature_cache: Path | None = None,
    feature_cache_gb: float = 20,
    **options: Any,
) -> Outcome:
    """Train a retriever, or resume, and write it to ``output``. ``options`` are the fields of ``Finetuning``."""
    settings, output = Finetuning(**options), Path(output)
    collection = load_collection(
        data, split=settings.split or "train", queries_per_page=settings.queries_per_page, seed=settings.seed
    )
    pairs, held_out = _split(collection, settings)
    with working_folder(output) as work:
        # A run resumes on the same queries, which the digest pins without storing them.
        digest = hashlib.sha256(repr(collection.answers).encode(errors="replace")).hexdigest()
        identity = asdict(settings) | {"widths": settings.widths and list(settings.widths)}
        identity |= {"kind": kind, "model": str(model), "data": digest, "process count": processes().num_processes}
        checkpoint, _ = checkpoint_to_resume(work, identity)
        dtype, device = training_dtype(settings.precision), processes().device
        torch.manual_seed(settings.seed)
        start = find_checkpoint(model, kind)
        retriever = Retriever.from_pretrained(
            start, kind=kind, device=str(device), precision="float32", longest_edge=settings.longest_edge
        )
        pipeline, encoder = retriever.pipeline, retriever.pipeline[0].model
        if whiten:
            # A head that has none is refused now, and not after the training.
            projection_of(pipeline)
        if settings.query_padding is not None:
            set_prompts(pipeline, settings.query_padding)
        widths = sorted({*(settings.widths or (w for w in _MATRYOSHKA_WIDTHS if w < retriever.width)), retriever.width})
        tokens = mini_batch_tokens or tokens_per_pass(device)
        loss = retrieval_loss(pipeline, settings.temperature, widths, tokens)
        lora = Adapters(method="lora", rank=settings.rank, alpha=settings.rank, dropout=0)
        adapted = add_adapters(encoder, [encoder.text_model], lora)
        if dtype == torch.bfloat16:
            narrow_frozen(encoder)

        store = PageStore(
            retriever,
            collection.pages,
            FeatureCache(encoder, feature_cache or work / "features", dtype, feature_cache_gb),
        )
        candidates = _held_out_pages(held_out, len(collection.pages), settings.seed)
        needed = (
            range(len(collection.pages)) if settings.hard_negatives else {p for pair in pairs for p in pair.relevant}
        )
        store.load(sorted({*needed, *candidates}))
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            before = _held_out_metrics(store, held_out, candidates)
            if settings.hard_negatives:
                pairs = mine_negatives(pairs, store, settings.hard_negatives)

        trainer = pair_trainer(store, pairs, loss, settings, work, save_every)
        trainer.settings = identity
        with closing(Reporter(kind, work)) as reporter:
            reporter.attach(trainer)
            trainer.train(checkpoint and str(checkpoint))
        if whiten or retriever_kind(start) != kind:
            turn_projection(store, pairs, whiten)
        after = _held_out_metrics(store, held_out, candidates)

        if processes().is_main_process:
            trainer.accelerator.unwrap_model(pipeline, keep_fp32_wrapper=False).float()
            adapted.merge_and_unload()
            about = (
                f"{kind.title()}UltraVBERT: a retriever of document pages, fine-tuned on {len(pairs):,} pairs of query "
                f"and page, for the Matryoshka widths {', '.join(map(str, widths))}."
            )
            save_pipeline(pipeline, output, output.resolve().name, about)
        processes().wait_for_everyone()
    return Outcome(output, before, after, len(held_out), len(candidates))


def _split(collection: Collection, settings: Finetuning) -> tuple[list[Pair], dict[str, dict[int, int]]]:
    """The pairs to train on, and the queries held out with their answers."""
    queries = random.Random(settings.seed).sample(list(collection.answers), len(collection.answers))
    count = min(_MAX_HELD_OUT, max(1, round(settings.held_out * len(queries)))) if settings.held_out else 0
    answers = collection.answers
    pairs = [Pair(query, page, frozenset(answers[query])) for query in queries[count:] for page in answers[query]]
    if len(pairs) < _MIN_QUERIES * processes().num_processes or len({pair.page for pair in pairs}) < 2:
        raise ValueError(f"Fine-tuning needs at least {_MIN_QUERIES} queries to train on, for at least two pages.")
    return pairs, {query: answers[query] for query in queries[:count]}


def _held_out_pages(held_out: dict[str, dict[int, int]], total: int, seed: int) -> list[int]:
    """The held-out queries' own pages, and others at random."""
    chosen = dict.fromkeys(page for pages in held_out.values() for page in pages)
    others = [page for page in random.Random(seed).sample(range(total), total) if page not in chosen]
    return sorted([*chosen, *others[: max(0, _MAX_HELD_OUT_PAGES - len(chosen))]]) if held_out else []


def _held_out_metrics(store: PageStore, held_out: dict[str, dict[int, int]], pages: list[int]) -> dict[str, float]:
    if not held_out:
        return {}
    retriever, places = store.retriever, {page: place for place, page in enumerate(pages)}
    retriever.pipeline.eval()
    queries = list(retriever.vectors(list(held_out), "query"))
    scores = score_stream(queries, store.vectors(pages), retriever.pipeline.device)
    return ranking_metrics(
        scores, [{places[page]: grade for page, grade in each.items()} for each in held_out.values()]
    )
