import json
from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.checkpoints.loading import find_checkpoint, load_model, load_processor
lazy from ultravbert.documents.pages import list_pages
lazy from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
lazy from ultravbert.retrieval.mask_filling import fill_masks, masked_prompt

from .options import RELEASED, Device, LongestEdge, Model, Password, Precision


def fill(
    file: Annotated[Path, typer.Argument(help="A PDF or an image.")],
    text: Annotated[str, typer.Argument(help="Text with one or more <|mask|>.")],
    model: Model = RELEASED,
    page: Annotated[int, typer.Option(help="Counted from 1.")] = 1,
    top: Annotated[int, typer.Option(min=1, help="Candidates for each mask.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print one list of candidates a mask, as JSON.")] = False,
    longest_edge: LongestEdge = None,
    password: Password = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Predict masked words from a page."""
    [chosen] = list_pages([file], page, password)
    folder = find_checkpoint(model)
    processor = load_processor(folder, longest_edge)
    prompt = masked_prompt(processor, text)
    image = chosen.render(processor.image_processor.tiling(), password)
    masks = fill_masks(load_model(UltraVBertForMaskedLM, folder, device, precision), processor, image, prompt, top)
    if as_json:
        typer.echo(json.dumps(masks))
        return
    for number, candidates in enumerate(masks, start=1):
        if len(masks) > 1:
            typer.echo(f"Mask {number}")
        for candidate in candidates:
            word = candidate["word"]
            typer.echo(f"{candidate['probability']:.4f}  {word if word and word.isprintable() else repr(word)}")
