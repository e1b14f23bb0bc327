import json
from pathlib import Path
from typing import Annotated, Literal

import typer

lazy from ultravbert.search.index import Index

from .options import AsJson, Device, IndexLocation, IndexModel, Password, Precision
from .printing import one_line


def search(
    query: Annotated[str, typer.Argument(help="Plain text.")],
    location: IndexLocation,
    top: Annotated[int, typer.Option(min=1, help="How many pages.")] = 10,
    mode: Annotated[
        Literal["hybrid", "visual", "text"], typer.Option(help="Rank by the pages' look, their text layer, or both.")
    ] = "hybrid",
    candidates: Annotated[int | None, typer.Option(help="Pages to score in full. More miss less.")] = None,
    as_json: AsJson = False,
    heatmaps: Annotated[Path | None, typer.Option(file_okay=False, help="Write each hit's heat map here.")] = None,
    model: IndexModel = None,
    password: Password = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Print the best pages for a query."""
    index = Index(location, model, device=device, precision=precision)
    hits = index.search(query, top, mode, candidates)
    if as_json:
        typer.echo(json.dumps([hit._asdict() for hit in hits], default=str))
    else:
        lines = [f"{hit.score:8.4f}  page {hit.page:<4} {one_line(hit.file)}" for hit in hits]
        typer.echo("\n".join(lines) or "No page's text layer has a word of the query.")
    if heatmaps is not None:
        heatmaps.mkdir(parents=True, exist_ok=True)
        for rank, hit in enumerate(hits, start=1):
            picture = index.similarity_maps(query, hit, password).picture()
            picture.save(heatmaps / f"{rank:02}-{hit.file.stem[:50]}-page-{hit.page}.png")
