"""Retrievers, against sentence-transformers on the built-in port."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import MultiVectorEncoder, MultiVectorEncoderTrainer, MultiVectorEncoderTrainingArguments
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from sentence_transformers.util import maxsim as their_maxsim
from transformers import PrinterCallback

from ultravbert import Retriever, finetune
from ultravbert.retrieval.scoring import maxsim

from .measure import Row, interleave
from .subjects import Subjects

_PAIRS = 6


def col_checkpoint(subjects: Subjects, longest_edge: int) -> Path:
    if not (folder := subjects.checkpoint.with_name(f"col-{longest_edge}")).exists():
        Retriever.from_pretrained(subjects.checkpoint, kind="col", longest_edge=longest_edge).save_pretrained(folder)
    return folder


def _peer(subjects: Subjects, folder: Path) -> Any:
    return MultiVectorEncoder(str(folder), device=str(subjects.device), model_kwargs={"dtype": subjects.best_dtype})


def documents(subjects: Subjects) -> Iterator[Row]:
    folder = col_checkpoint(subjects, subjects.longest_edge)
    pages = subjects.a4_pages(1 if subjects.device.type == "cpu" else 32)
    peer, ours = _peer(subjects, folder), Retriever.from_pretrained(folder, device=str(subjects.device))
    ours.encode_document("warm")
    works = [lambda: peer.encode_document(pages, batch_size=4), lambda: ours.encode_document(pages, progress=False)]
    their_times, times = interleave(subjects.rounds, *works)
    yield Row("`encode_document`, A4", their_times, times, note=subjects.against)


def finetuning(subjects: Subjects) -> Iterator[Row]:
    """One query a page, which gives our grouping nothing to save. Loading is timed on both sides, saving on ours."""
    folder, pages = col_checkpoint(subjects, 1024), subjects.a4_pages(_PAIRS)
    queries = [f"what does table {number} report" for number in range(_PAIRS)]

    def theirs(output: Path) -> None:
        model = _peer(subjects, folder)
        model[0].model.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=r".*text_model.*_proj"))
        arguments = MultiVectorEncoderTrainingArguments(
            str(output / "theirs"),
            num_train_epochs=3,
            per_device_train_batch_size=_PAIRS,
            save_strategy="no",
            disable_tqdm=True,
        )
        # Their uncached loss, which is the faster: the cached one would run the tower twice.
        loss, rows = (
            MultiVectorMultipleNegativesRankingLoss(model),
            Dataset.from_dict({"query": queries, "image": pages}),
        )
        trainer = MultiVectorEncoderTrainer(model, arguments, rows, loss=loss)
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch)
        for number, page in enumerate(pages):
            page.save(output / f"{number}.png")
        (output / "q.csv").write_text("query,file\n" + "".join(f"{q},{n}.png\n" for n, q in enumerate(queries)))
        names = map(str, itertools.count())

        def ours(tokens: int | None) -> None:
            options = {"batch_size": _PAIRS, "held_out": 0, "mini_batch_tokens": tokens}
            finetune(output / "q.csv", folder, output / next(names), **options)  # type: ignore[arg-type]

        works = partial(theirs, output), partial(ours, None), partial(ours, 16_384)
        peer, default, one_pass = interleave(subjects.rounds, *works)
    yield Row(f"fine-tuning Col, 3 epochs of {_PAIRS} pages at 1,024 px", peer, default, note=subjects.against)
    yield Row("the same, with the batch in one pass as the peer has it", peer, one_pass)


def scoring(subjects: Subjects) -> Iterator[Row]:
    for width, dtype in itertools.product((128, 768), (torch.float32, torch.bfloat16)):
        # 2 GB of distinct pages, far beyond any cache, repeated.
        distinct = [
            F.normalize(torch.randn(1393, width)).to(dtype) for _ in range(int(2e9 / 1393 / width / dtype.itemsize))
        ]
        pages, query = list(itertools.islice(itertools.cycle(distinct), 10_000)), [distinct[0][:24].to(subjects.device)]
        works = [lambda score=score, query=query, pages=pages: score(query, pages) for score in (their_maxsim, maxsim)]
        peer, ours = interleave(min(subjects.rounds, 3), *works)
        name = f"MaxSim of a query over 10,000 pages, {width} wide, {str(dtype).removeprefix('torch.')}"
        yield Row(name, peer, ours)
