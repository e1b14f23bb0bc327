from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.checkpoints.convert import convert as convert_checkpoint
lazy from ultravbert.checkpoints.folders import push as push_folder


def convert(
    source: Annotated[str, typer.Argument(help="A Hub name, a folder, or 'starter'.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to this Hub repo.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repo public. It is private otherwise.")] = False,
) -> None:
    """Rewrite any UltraVBERT checkpoint as a complete repo on this code."""
    convert_checkpoint(source, out)
    typer.echo(f"Wrote {out}")
    if push is not None:
        typer.echo(f"Pushed to {push_folder(out, push, private=not public)}")
