"""Time UltraVBERT beside the port in transformers: same weights, same inputs, same threads, taking turns."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from benchmarks import indexes, memory, pages, recipes, retrievers, text
from benchmarks.measure import Row
from benchmarks.runtimes import runtimes
from benchmarks.subjects import Subjects, write_checkpoint

from ultravbert.checkpoints.loading import choose_device
from ultravbert.hardware import fastest_dtype

EXAMPLES = Path(__file__).parents[1] / "examples"
PARTS: dict[str, Callable[[Subjects], Iterator[Row | str]]] = {
    "processor": pages.processor,
    "snippet": pages.snippet,
    "encoding": pages.encoding,
    "text": text.text,
    "training": memory.training,
    "memory": memory.memory,
    "recipes": recipes.recipes,
    "documents": retrievers.documents,
    "finetuning": retrievers.finetuning,
    "scoring": retrievers.scoring,
    "indexing": indexes.indexing,
    "accuracy": pages.accuracy,
}
QUICK = ["processor", "snippet", "encoding", "accuracy"]


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}, runtimes.")] = None,
    pdfs: Annotated[Path, typer.Option(exists=True, help="A folder of PDFs; first pages are used.")] = EXAMPLES,
    quick: Annotated[bool, typer.Option("--quick", help=f"Only {', '.join(QUICK)}: 2 rounds, small pages.")] = False,
    rounds: int = 5,
    longest_edge: int = 3072,
    device: str = "auto",
    runtimes_python: Annotated[Path | None, typer.Option(help="A Python with openvino and onnxruntime.")] = None,
) -> None:
    available = dict(PARTS)
    if runtimes_python is not None:
        available = {"runtimes": partial(runtimes, python=runtimes_python), **available}
    if unknown := set(parts or []) - available.keys():
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(available)}.")
    target = choose_device(device)
    if quick:
        # The peer takes ten seconds a tile where bfloat16 is emulated.
        rounds, longest_edge = 2, 1024 if fastest_dtype(target) == torch.bfloat16 else 512
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} as {torch.backends.cpu.get_cpu_capability()}"
    print(f"{torch.cuda.get_device_name(target) if target.type == 'cuda' else cpu}, {torch.get_num_threads()} threads,")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, pages at {longest_edge} px\n")
    print(Row.HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = write_checkpoint(Path(scratch) / "checkpoint")
        subjects = Subjects(checkpoint, sorted(pdfs.glob("*.pdf")), target, longest_edge, rounds)
        for name in parts or (QUICK if quick else available):
            for row in available[name](subjects):
                print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
