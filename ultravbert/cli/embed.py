from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.checkpoints.loading import find_checkpoint, load_model, load_processor
lazy from ultravbert.documents.pages import list_pages
lazy from ultravbert.modeling_ultravbert import UltraVBertModel
lazy from ultravbert.retrieval.embedding import embed_pages

from .options import RELEASED, Device, LongestEdge, Model, Password, Precision


def embed(
    files: Annotated[list[Path], typer.Argument(help="PDFs and images.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="The .safetensors file to write.")],
    model: Model = RELEASED,
    pages: Annotated[str | None, typer.Option(help="Which pages of each file, such as 1-3,7,10-.")] = None,
    longest_edge: LongestEdge = None,
    password: Password = None,
    device: Device = "auto",
    precision: Precision = "auto",
    compile_tower: Annotated[bool, typer.Option("--compile", help="Compile the tower, for long GPU runs.")] = False,
) -> None:
    """Write one (tokens, width) tensor for each page, named FILE:PAGE."""
    if output.suffix.lower() != ".safetensors":
        raise ValueError(f"{output}: the output's name must end in .safetensors.")
    chosen = list_pages(files, pages, password)
    folder = find_checkpoint(model)
    processor = load_processor(folder, longest_edge)
    encoder = load_model(UltraVBertModel, folder, device, precision)
    if compile_tower:
        encoder.compile_tower()
    embed_pages(encoder, processor, chosen, output, metadata={"model": model}, password=password)
    typer.echo(f"Wrote {len(chosen)} page{'s' * (len(chosen) != 1)} to {output}")
