import json
from importlib.metadata import version
from typing import Annotated

import typer

lazy from ultravbert.retrieval.data import load_collection
lazy from ultravbert.retrieval.evaluation import evaluate as run_evaluation
lazy from ultravbert.retrieval.retriever import Retriever

from .options import RELEASED_COL, AsJson, Data, Device, LongestEdge, Model, Precision, Seed, Split


def evaluate(
    data: Data,
    model: Model = RELEASED_COL,
    as_json: AsJson = False,
    width: Annotated[int | None, typer.Option(min=1, help="Keep this many dimensions of each vector.")] = None,
    pool_factor: Annotated[float, typer.Option(min=1, help="Merge tokens until so many times fewer remain.")] = 1,
    queries_per_page: Annotated[int, typer.Option(min=1, help="Taken from the text layer, for a folder.")] = 4,
    longest_edge: LongestEdge = None,
    split: Split = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
) -> None:
    """Score a retriever, beside BM25 on the text layer."""
    collection = load_collection(data, split=split or "test", queries_per_page=queries_per_page, seed=seed)
    retriever = Retriever.from_pretrained(model, device=device, precision=precision, longest_edge=longest_edge)
    results = run_evaluation(retriever, collection, width=width, pool_factor=pool_factor)
    tiling = retriever.processor.image_processor.tiling()
    settings = {
        "data": data,
        "split": split,
        "queries": len(collection.answers),
        "pages": len(collection.pages),
        "queries_per_page": queries_per_page,
        "seed": seed,
        "model": model,
        "kind": retriever.kind,
        "width": width or retriever.width,
        "pool_factor": pool_factor,
        "longest_edge": tiling.longest_edge,
        "max_image_tiles": tiling.max_tiles,
        "precision": precision,
        "dtype": str(retriever.pipeline.dtype).removeprefix("torch."),
        "device": str(retriever.pipeline.device),
    } | {package: version(package) for package in ("ultravbert", "torch", "transformers", "sentence-transformers")}
    if as_json:
        typer.echo(json.dumps({"results": results, "settings": settings}))
        return
    typer.echo(" " * 6 + "".join(f"{name:>11}" for name in results["model"]))
    for system, metrics in results.items():
        typer.echo(f"{system:<6}" + "".join(f"{value:>11.3f}" for value in metrics.values()))
    if "bm25" not in results:
        typer.echo("bm25   no page has a text layer")
    typer.echo("\n" + " ".join(f"{name}={value}" for name, value in settings.items() if value is not None))
