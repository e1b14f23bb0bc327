"""Many pages through a model, with rendering, copying and computing overlapped on a GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ultravbert.documents.pages import Page
from ultravbert.modeling_ultravbert import UltraVBertModel
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .processes import preload_for_workers

type Inputs = dict[str, Any]
type Compute = Callable[[Inputs], tuple[Tensor, Tensor]]
"""A batch's (batch, length, width) vectors, and a (batch, length) mask of those that count."""

_GPU_BATCH = 4
# A worker takes seconds to start, in which a GPU could have encoded this many pages the slow way.
_PAGES_PER_WORKER = 16


def encode_pages(
    model: UltraVBertModel,
    processor: UltraVBertProcessor,
    pages: Sequence[Page],
    *,
    password: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[Tensor]:
    """Yield each page's (tokens, width) states on the host, in order, in memory that does not grow with ``pages``."""

    def compute(inputs: Inputs) -> tuple[Tensor, Tensor]:
        return model(**inputs).last_hidden_state, inputs["attention_mask"]

    return stream(pages, partial(_prepare, processor, password), compute, model.device, batch_size, workers)


def _prepare(processor: UltraVBertProcessor, password: str | None, pages: Sequence[Page]) -> Inputs:
    images = [page.render(processor.image_processor.tiling(), password) for page in pages]
    return dict(processor(images=images, return_tensors="pt"))


def prepared[Item](
    items: Sequence[Item],
    prepare: Callable[[Sequence[Item]], Inputs],
    device: torch.device,
    batch_size: int | None = None,
    workers: int | None = None,
) -> DataLoader[Inputs]:
    """Batches of inputs. For a GPU, ``prepare`` runs ahead in other processes."""
    on_cpu = device.type == "cpu"
    if workers is None:
        # On a CPU the model wants every core, and rendering is a hundredth of the work.
        workers = 0 if on_cpu else min((os.process_cpu_count() or 1) - 1, len(items) // _PAGES_PER_WORKER)
    if workers:
        preload_for_workers(__name__, prepare.__module__)
    return DataLoader(
        list(batched(items, batch_size or (1 if on_cpu else _GPU_BATCH), strict=False)),  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=prepare,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )


def stream[Item](
    items: Sequence[Item],
    prepare: Callable[[Sequence[Item]], Inputs],
    compute: Compute,
    device: torch.device,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[Tensor]:
    """Each item's (tokens, width) vectors on the host, in order."""
    on_cuda = device.type == "cuda"
    backend: Any = torch.cuda if on_cuda else torch.cpu
    copier = torch.cuda.Stream(device) if on_cuda else backend.Stream()
    running = None
    for inputs in prepared(items, prepare, device, batch_size, workers):
        started = _Launch(compute, inputs, device, backend, copier)
        # The last batch is collected only now, so that the device always has one queued.
        if running is not None:
            yield from running.collect()
        running = started
    if running is not None:
        yield from running.collect()


class _Launch:
    """One batch, queued on the device without waiting for it. ``torch.cpu`` has the same calls, done at once."""

    def __init__(self, compute: Compute, inputs: Inputs, device: torch.device, backend: Any, copier: Any) -> None:
        computing = backend.current_stream(device)
        if "pixel_values" in inputs:
            with backend.stream(copier):
                # Held until collect, or the allocator would give its memory to the next copy while it is being read.
                self.tiles = inputs["pixel_values"] = inputs["pixel_values"].to(device, non_blocking=True)
            computing.wait_stream(copier)
        with torch.inference_mode():
            self.vectors, self.mask = (each.to("cpu", non_blocking=each.is_cuda) for each in compute(inputs))
        self.done = backend.Event()
        self.done.record(computing)

    def collect(self) -> Iterator[Tensor]:
        self.done.synchronize()
        for row, counted in zip(self.vectors, self.mask.bool(), strict=True):
            yield row[counted]
