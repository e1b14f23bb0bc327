"""The checkpoint, the pages and the two implementations that a benchmark compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import ultravbert
from ultravbert.documents.pages import Page, list_pages

from .measure import interleave

A4_AT_200_DPI = (1654, 2339)


def write_checkpoint(folder: Path, layers: int | None = None) -> Path:
    """The card's model in bfloat16, with SmolVLM's real tower and a random text stack. ``layers`` cuts both short."""
    starter = ultravbert.starter_checkpoint()
    parent = ultravbert.UltraVBertModel.from_pretrained(starter)
    depth = {} if layers is None else {"num_hidden_layers": layers}
    config = ultravbert.UltraVBertConfig(
        text_config=depth, vision_config=depth, image_token_id=parent.config.image_token_id
    )
    torch.manual_seed(0)
    model = ultravbert.UltraVBertForMaskedLM(config).bfloat16()
    model.model.vision_model.load_state_dict(parent.vision_model.state_dict(), strict=False)
    model.save_pretrained(folder)
    ultravbert.UltraVBertProcessor.from_pretrained(starter).save_pretrained(folder)
    return folder


@dataclass
class Subjects:
    """Both sides are loaded as users load them, through the Auto classes."""

    checkpoint: Path
    files: Sequence[Path]
    device: torch.device
    longest_edge: int
    rounds: int

    def model(self, ours: bool, head: str = "", **options: Any) -> Any:
        auto_class = getattr(transformers, f"AutoModel{head}")
        return auto_class.from_pretrained(self.checkpoint, trust_remote_code=ours, **options).to(self.device)

    def processor(self, ours: bool, longest_edge: int | None = None) -> Any:
        size = {"longest_edge": longest_edge or self.longest_edge}
        return transformers.AutoProcessor.from_pretrained(self.checkpoint, trust_remote_code=ours, size=size)

    def inputs(self, processor: Any, pages: list[Image.Image], text: str = "<image>") -> Any:
        return processor(text=[text] * len(pages), images=pages, padding=True, return_tensors="pt").to(self.device)

    @cached_property
    def pages(self) -> list[Page]:
        """The first page of each file."""
        return list_pages(self.files, 1)

    def a4_pages(self, count: int) -> list[Image.Image]:
        """Portrait pages as A4 scans. Once the files run out they repeat, shifted, so that no tile does."""
        rendered = (next(ultravbert.load_pages(page.path)) for page in self.pages)
        portraits = [page for page in rendered if page.height > page.width][:count]
        return [
            portraits[index % len(portraits)].resize(A4_AT_200_DPI).rotate(0.1 * (index // len(portraits)))
            for index in range(count)
        ]

    @cached_property
    def best_dtype(self) -> torch.dtype:
        """The type in which the peer encodes a tile fastest here."""
        inputs = self.inputs(self.processor(False, 512), self.a4_pages(1))
        models = {dtype: self.model(False, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}
        with torch.no_grad():
            times = interleave(2, *(partial(model, **inputs) for model in models.values()))
        return min(zip(models, times, strict=True), key=lambda timed: min(timed[1]))[0]

    @property
    def against(self) -> str:
        return f"peer in {str(self.best_dtype).removeprefix('torch.')}"
