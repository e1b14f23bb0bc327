"""Pages: the processor, the card's snippet, whole files, and the accuracy of each path."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

import ultravbert
from ultravbert.checkpoints.loading import load_model, load_processor
from ultravbert.hardware import fastest_dtype
from ultravbert.onednn import has_int8
from ultravbert.retrieval.page_stream import encode_pages

from .measure import Row, interleave, matmul_peak
from .subjects import Subjects

_TILE_FLOP = 215e9


def processor(subjects: Subjects) -> Iterator[Row]:
    pages = subjects.a4_pages(1)
    peer, ours = subjects.processor(False, 3072), subjects.processor(True, 3072)
    works = [lambda side=side: side(text="<image>", images=pages, return_tensors="pt") for side in (peer, ours)]
    sizes = [sum(tensor.nbytes for tensor in work().values()) / 1e6 for work in works]
    yield Row("processor, A4 at 3,072 px", *interleave(15, *works), note=f"{sizes[0]:.0f} MB against {sizes[1]:.1f} MB")  # type: ignore[arg-type,misc]


@torch.no_grad()
def snippet(subjects: Subjects) -> Iterator[Row]:
    path = subjects.checkpoint.parent / "page.png"
    subjects.a4_pages(1)[0].save(path)

    def work(ours: bool) -> Any:
        model, processor = subjects.model(ours, dtype=torch.bfloat16), subjects.processor(ours)
        model(**subjects.inputs(subjects.processor(ours, 512), [Image.open(path)]))
        return lambda: model(**subjects.inputs(processor, [Image.open(path)]))

    peer, ours = interleave(subjects.rounds, work(False), work(True))
    yield Row("the card's snippet, A4 PNG to states", peer, ours, note="both in bfloat16")


@torch.no_grad()
def encoding(subjects: Subjects) -> Iterator[Row]:
    """PDF to states, as ``ultravbert embed`` does it. Each round takes other pages."""
    on_cpu = subjects.device.type == "cpu"
    count = 1 if on_cpu else 256
    pages = itertools.cycle(subjects.pages)
    rounds = [list(itertools.islice(pages, count)) for _ in range(subjects.rounds)]
    their_model, their_processor = subjects.model(False, dtype=subjects.best_dtype), subjects.processor(False)
    their_model(**subjects.inputs(subjects.processor(False, 512), subjects.a4_pages(1)))
    our_processor = load_processor(subjects.checkpoint, subjects.longest_edge)
    tiling = our_processor.image_processor.tiling()

    def peer(turns: Iterator[Any] = iter(rounds)) -> None:  # noqa: B008
        for batch in itertools.batched(next(turns), 4, strict=False):
            their_model(**subjects.inputs(their_processor, [page.render(tiling) for page in batch]))[0].cpu()

    def ours(precision: str) -> Any:
        model = load_model(ultravbert.UltraVBertModel, subjects.checkpoint, str(subjects.device), precision)
        if not on_cpu:
            model.compile_tower()
        list(encode_pages(model, load_processor(subjects.checkpoint, 512 if on_cpu else None), subjects.pages[:5]))
        turns = iter(rounds)
        return lambda: sum(1 for _ in encode_pages(model, our_processor, next(turns)))

    precisions = ["auto", "int8"] if on_cpu and has_int8() else ["auto"]
    their_times, *our_times = interleave(subjects.rounds, peer, *map(ours, precisions))
    views = {page: tiling.plan(page.render(tiling).size).grid.views for page in set(itertools.chain(*rounds))}
    speeds = [sum(map(views.__getitem__, turn)) * _TILE_FLOP / t for turn, t in zip(rounds, our_times[0], strict=True)]
    peak = matmul_peak(fastest_dtype(subjects.device), subjects.device)
    share = f"ours at {statistics.median(speeds) / peak:.0%} of a matmul peak of {peak / 1e9:,.0f} GFLOP/s"
    name = "PDF page to states" if count == 1 else f"{count} PDF pages to states"
    yield Row(name, their_times, our_times[0], note=f"{subjects.against}; {share}")
    if len(our_times) > 1:
        yield Row(f"{name}, int8", their_times, our_times[1], note=subjects.against)

    if not on_cpu:
        inputs = [subjects.inputs(subjects.processor(side), subjects.a4_pages(4)) for side in (False, True)]
        model = subjects.model(True, dtype=subjects.best_dtype).compile_tower()
        model(**inputs[1])
        their_times, times = interleave(10, lambda: their_model(**inputs[0]), lambda: model(**inputs[1]))
        yield Row("the model alone, 4 A4 pages", their_times, times, note=subjects.against)


@torch.no_grad()
def accuracy(subjects: Subjects) -> Iterator[str]:
    """Each path against the port in float32, on the starter, where every weight is a real one."""
    edge = min(1024, subjects.longest_edge)
    real = Subjects(ultravbert.starter_checkpoint(), subjects.files, subjects.device, edge, subjects.rounds)
    tiling = real.processor(True).image_processor.tiling()
    pages = [page.render(tiling) for page in real.pages[:: max(1, len(real.pages) // real.rounds)][: real.rounds]]

    def outputs(ours: bool, **options: Any) -> list[torch.Tensor]:
        model, processor = real.model(ours, **options), real.processor(ours)
        tokens, states = [], []
        for page in pages:
            inputs = real.inputs(processor, [page])
            features = model.get_image_features(inputs.pop("pixel_values")).pooler_output
            tokens.append(features[0].float())
            states.append(model(inputs["input_ids"], image_hidden_states=features)[0][0].float())
        return [torch.cat(tokens), torch.cat(states)]

    paths: dict[str, tuple[bool, dict[str, Any]]] = {
        "ours, float32": (True, {"dtype": torch.float32}),
        "ours, bfloat16": (True, {"dtype": torch.bfloat16}),
        "peer, bfloat16": (False, {"dtype": torch.bfloat16}),
    }
    if subjects.device.type == "cpu" and has_int8():
        paths["ours, int8"] = (True, {"dtype": fastest_dtype(subjects.device), "precision": "int8"})
    exact = outputs(False, dtype=torch.float32)
    yield "\n| Path | Output | Largest error / scale | RMS error / RMS | Cosine, mean | Cosine, least |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for path, (ours, options) in paths.items():
        for name, found, truth in zip(("image tokens", "final states"), outputs(ours, **options), exact, strict=True):
            error, cosine = found - truth, F.cosine_similarity(found, truth, dim=-1)
            errors = f"{error.abs().max() / truth.abs().max():.1e} | {error.norm() / truth.norm():.2e}"
            yield f"| {path} | {name} | {errors} | {cosine.mean():.5f} | {cosine.min():.4f} |"
