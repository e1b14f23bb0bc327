from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.retrieval.processes import processes
lazy from ultravbert.retrieval.progress import progress_bar
lazy from ultravbert.search.index import Index

from .options import Device, IndexLocation, IndexModel, LongestEdge, Password, Precision
from .printing import one_line


def index(
    paths: Annotated[list[Path], typer.Argument(help="PDFs, images, and folders of them.")],
    location: IndexLocation,
    model: IndexModel = None,
    prune: Annotated[bool, typer.Option("--prune", help="Also drop files whose folder is missing or empty.")] = False,
    longest_edge: LongestEdge = None,
    password: Password = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Add new and changed files to an index, and drop deleted ones. A new index uses ColUltraVBERT by default."""
    state = processes()
    if device == "auto" and state.num_processes > 1:
        device = str(state.device)
    opened = Index(location, model, longest_edge=longest_edge, device=device, precision=precision)
    with progress_bar(state.is_main_process) as bar:
        task = bar.add_task("Pages", total=None, visible=False)
        report = opened.update(
            paths,
            prune=prune,
            password=password,
            worker=(state.process_index, state.num_processes),
            on_progress=lambda done, total: bar.update(task, completed=done, total=total, visible=True),
        )
    typer.echo(
        f"Files: {report.encoded:,} encoded, {report.reused:,} reused, {report.unchanged:,} unchanged, "
        f"{report.removed:,} removed. Pages in the index: {len(opened):,}."
    )
    for folder in dict.fromkeys(path.parent for path in report.out_of_reach):
        typer.echo(f"kept: {one_line(folder)} is missing or empty; --prune drops its files.", err=True)
    for path, reason in report.failures.items():
        typer.echo(f"skipped: {one_line(path)}: {one_line(reason)}.", err=True)
    if report.failures:
        raise typer.Exit(1)
    if state.num_processes == 1 and opened.store.open() is None:
        raise ValueError("Found no PDF or image to index.")
