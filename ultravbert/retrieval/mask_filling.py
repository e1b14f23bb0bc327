"""Masked words, predicted from a page."""

from typing import Any

from PIL import Image

from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
from ultravbert.pipelines import PageFillMaskPipeline
from ultravbert.processing_ultravbert import UltraVBertProcessor
from ultravbert.tiling import IMAGE


def masked_prompt(processor: UltraVBertProcessor, text: str) -> str:
    """The prompt for ``text`` on a page. Its masks are masks, and the rest of it is plain text."""
    mask = processor.tokenizer.mask_token
    if mask is None:
        raise ValueError("This model has no mask token.")
    if mask not in text:
        raise ValueError(f"The text has no {mask} to fill.")
    # The model card's examples begin with <image>, and get pasted.
    return IMAGE + processor.escape(text.removeprefix(IMAGE), keep=[mask])


def fill_masks(
    model: UltraVBertForMaskedLM, processor: UltraVBertProcessor, page: Image.Image, prompt: str, top: int
) -> list[list[dict[str, Any]]]:
    """For each mask, its ``top`` candidates: ``word``, ``token`` and ``probability``."""
    found = PageFillMaskPipeline(model, processor=processor, device=model.device)(prompt, images=page, top_k=top)
    return [
        [{"word": entry["token_str"].strip(), "token": entry["token"], "probability": entry["score"]} for entry in mask]
        for mask in (found if isinstance(found[0], list) else [found])
    ]
