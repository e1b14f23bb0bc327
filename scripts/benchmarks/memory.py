"""A training step, and the peak memory of training, of a batch, and of a long run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ultravbert
from ultravbert.checkpoints.loading import load_model, load_processor
from ultravbert.documents.pages import Page
from ultravbert.retrieval.embedding import embed_pages

from .measure import Row, Work, interleave, megabytes_beyond_setup
from .subjects import Subjects, write_checkpoint

_ANSWER = "<image>" + "The table reports revenue in thousands of euros for each product and year. " * 6


def _resident(model: Any) -> Any:
    """Read every weight, since they are mapped from the file and would otherwise count as a rise."""
    for parameter in model.parameters():
        parameter.detach().max()
    return model


def _training_step(subjects: Subjects, ours: bool, pages: int) -> Work:
    """Every parameter is trained, with half of the answer's tokens as labels."""
    model = _resident(subjects.model(ours, "ForMaskedLM", dtype=subjects.best_dtype)).train()
    inputs = subjects.inputs(subjects.processor(ours, 1024), subjects.a4_pages(pages), _ANSWER)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, -80::2] = inputs["input_ids"][:, -80::2]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(subjects: Subjects) -> Iterator[Row]:
    name, against = "masked-LM step, 2 pages at 1,024 px", subjects.against
    steps = [_training_step(subjects, ours, 2) for ours in (False, True)]
    peer, ours = interleave(subjects.rounds + 1, *steps)
    yield Row(name, peer[1:], ours[1:], note=against)
    del steps
    if subjects.device.type == "cpu":
        peer, ours = ([megabytes_beyond_setup(_training_step, subjects, side, 4)] for side in (False, True))
        yield Row(
            "masked-LM step, 4 pages: memory beyond the weights", peer, ours, "MB", "with gradients and AdamW's state"
        )


def _batch(subjects: Subjects, ours: bool) -> Work:
    model, processor = _resident(subjects.model(ours, dtype=subjects.best_dtype)), subjects.processor(ours)
    pages = subjects.a4_pages(8)
    return torch.no_grad()(lambda: model(**subjects.inputs(processor, pages)))


def _embed(folder: Path, pages: list[Page]) -> Work:
    model, processor = _resident(load_model(ultravbert.UltraVBertModel, folder, "cpu")), load_processor(folder)
    return lambda: embed_pages(model, processor, pages, folder / "out" / "pages.safetensors", metadata={})


def memory(subjects: Subjects) -> Iterator[Row]:
    against = subjects.against
    peer, ours = ([megabytes_beyond_setup(_batch, subjects, side)] for side in (False, True))
    yield Row("8 A4 pages in a batch: memory beyond the weights", peer, ours, "MB", against)
    # Depth changes the time that a page takes, and none of its buffers.
    shallow = write_checkpoint(subjects.checkpoint.parent / "shallow", layers=1)
    few, many = ([megabytes_beyond_setup(_embed, shallow, subjects.pages[:1] * count)] for count in (10, 100))
    yield Row("`embed`: memory for 100 pages (left) and for 10", many, few, "MB", "both ours, one layer deep")
