from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.retrieval.processes import processes
lazy from ultravbert.training.dry_run import describe
lazy from ultravbert.training.recipe_files import load_recipe
lazy from ultravbert.training.stages import train as run_recipe


def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or reading, mixture, adapt, starter or tiny.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=100.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. The default is runs/RECIPE.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be trained, and on what.")] = False,
) -> None:
    """Train with masked language modelling. The same command resumes a run that was stopped."""
    if dry_run:
        for line in describe(load_recipe(recipe, overrides or [])):
            typer.echo(line)
        return
    folder = run_recipe(recipe, output, overrides or [])
    if processes().is_main_process:
        typer.echo(f"Wrote {folder}")
