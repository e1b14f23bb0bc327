"""Many pages to token states, with rendering, copying and computing overlapped on a GPU."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ultravbert.documents.pages import Page
from ultravbert.modeling_ultravbert import UltraVBertModel
from ultravbert.processing_ultravbert import UltraVBertProcessor

_GPU_BATCH = 4
# A worker takes seconds to start, in which a GPU could have encoded this many pages the slow way.
_PAGES_PER_WORKER = 16


class _Batches(Dataset[dict[str, Tensor]]):
    def __init__(self, pages: Sequence[Page], processor: UltraVBertProcessor, size: int, password: str | None) -> None:
        self.batches = [pages[start : start + size] for start in range(0, len(pages), size)]
        self.processor = processor
        self.password = password

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tiling = self.processor.image_processor.tiling()
        images = [page.render(tiling, self.password) for page in self.batches[index]]
        return dict(self.processor(images=images, return_tensors="pt"))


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
    on_cpu = model.device.type == "cpu"
    if workers is None:
        # On a CPU the model wants every core, and rendering is a hundredth of the work.
        workers = 0 if on_cpu else min((os.process_cpu_count() or 1) - 1, len(pages) // _PAGES_PER_WORKER)
    batches = _Batches(pages, processor, batch_size or (1 if on_cpu else _GPU_BATCH), password)
    loader = DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=model.device.type == "cuda")

    backend: Any = torch.cuda if model.device.type == "cuda" else torch.cpu
    copier = torch.cuda.Stream(model.device) if backend is torch.cuda else backend.Stream()
    running = None
    for inputs in loader:
        started = _Launch(model, inputs, backend, copier)
        # The last batch is collected only now, so that the device always has one queued.
        if running is not None:
            yield from running.collect()
        running = started
    if running is not None:
        yield from running.collect()


class _Launch:
    """One batch, queued on the device without waiting for it. ``torch.cpu`` has the same calls, done at once."""

    @torch.inference_mode()
    def __init__(self, model: UltraVBertModel, inputs: dict[str, Tensor], backend: Any, copier: Any) -> None:
        self.attended = inputs["attention_mask"].bool()
        compute = backend.current_stream(model.device)
        with backend.stream(copier):
            # Held until collect, or the allocator would give its memory to the next copy while it is being read.
            self.tiles = inputs["pixel_values"].to(model.device, non_blocking=True)
        compute.wait_stream(copier)
        states = model(**inputs | {"pixel_values": self.tiles}).last_hidden_state
        self.states = states.to("cpu", non_blocking=states.is_cuda)
        self.done = backend.Event()
        self.done.record(compute)

    def collect(self) -> Iterator[Tensor]:
        self.done.synchronize()
        for row, attended in zip(self.states, self.attended, strict=True):
            yield row[attended]
