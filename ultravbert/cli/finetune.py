from pathlib import Path
from typing import Annotated, Literal

import typer

lazy from ultravbert.retrieval.processes import processes
lazy from ultravbert.training.finetuning import finetune as run_finetuning

from .options import RELEASED, Data, LongestEdge, Model, Seed, Split


def finetune(
    data: Data,
    output: Annotated[Path, typer.Option(help="A new folder for the retriever.")],
    kind: Annotated[Literal["col", "bi"], typer.Option(help="A vector for each token, or one for each page.")] = "col",
    model: Model = RELEASED,
    epochs: Annotated[float, typer.Option(min=0.001)] = 3,
    batch_size: Annotated[int, typer.Option(min=2, help="Queries in a step, on each process.")] = 256,
    learning_rate: Annotated[float, typer.Option(min=0)] = 2e-4,
    rank: Annotated[int, typer.Option(min=1, help="Of the LoRA adapters.")] = 32,
    temperature: Annotated[float, typer.Option(min=0.001)] = 0.02,
    width: Annotated[list[int] | None, typer.Option(min=1, help="A Matryoshka width; repeat for several.")] = None,
    hard_negatives: Annotated[int, typer.Option(min=0, help="Wrong pages to mine for each query.")] = 0,
    queries_per_page: Annotated[int, typer.Option(min=1, help="Taken from the text layer, for a folder.")] = 16,
    group: Annotated[int, typer.Option(min=1, help="Queries of one page that share a batch.")] = 4,
    query_padding: Annotated[int | None, typer.Option(min=0, help="Tokens added to each query.")] = None,
    whiten: Annotated[bool, typer.Option(help="Even out the dimensions at the end. It helps Bi.")] = False,
    held_out: Annotated[float, typer.Option(min=0, max=0.5, help="The share of queries kept for the scores.")] = 0.1,
    longest_edge: LongestEdge = None,
    split: Split = None,
    precision: Annotated[Literal["auto", "bfloat16", "float32"], typer.Option()] = "auto",
    mini_batch_tokens: Annotated[int | None, typer.Option(min=1, help="Lower it to use less memory.")] = None,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 10,
    feature_cache: Annotated[Path | None, typer.Option(help="A folder that runs can share.")] = None,
    feature_cache_gb: Annotated[float, typer.Option(min=0)] = 20,
    seed: Seed = 0,
) -> None:
    """Train a retriever on your own pages. The same command resumes a run that was stopped."""
    options = dict(locals())
    options["widths"] = tuple(options.pop("width") or ()) or None
    outcome = run_finetuning(**options)
    if processes().is_main_process:
        if outcome.queries:
            typer.echo(f"{outcome.queries:,} held-out queries among {outcome.pages:,} pages")
            for name in ("nDCG@5", "nDCG@10"):
                typer.echo(f"{name:<8} before {outcome.before[name]:.3f}  after {outcome.after[name]:.3f}")
        typer.echo(f"Wrote {output}")
