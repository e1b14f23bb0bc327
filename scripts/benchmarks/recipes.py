"""The training recipe on the full-size model: what the loader costs, and what the feature cache saves."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from transformers import PrinterCallback

from ultravbert import load_recipe
from ultravbert.training.held_out import HeldOut
from ultravbert.training.masked_trainer import MaskedTrainer
from ultravbert.training.stages import prepare

from .measure import Row, seconds
from .subjects import Subjects

_PAGES = 3


def write_pages(subjects: Subjects, path: Path, count: int) -> Path:
    """One PDF of the first pages that have a text layer."""
    pdf = pdfium.PdfDocument.new()
    for page in [page for page in subjects.pages if page.text()][:count]:
        pdf.import_pages(pdfium.PdfDocument(page.path), [0])
    pdf.save(path)
    return path


def _epochs(subjects: Subjects, name: str, epochs: int, *overrides: str) -> list[dict[str, Any]]:
    """A step is one page. Gives each epoch's log, with its time."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pages = len(pdfium.PdfDocument(write_pages(subjects, folder / "pages.pdf", _PAGES)))
        settings = [f"pdfs={folder}", f"steps={epochs * pages}", "tokens_per_step=1", f"run.log_every={pages}"]
        [recipe] = load_recipe(name, [*settings, *overrides])
        trainer = MaskedTrainer(*prepare(recipe, subjects.checkpoint), HeldOut(frozenset(), [], []), folder, folder)
        trainer.remove_callback(PrinterCallback)
        step, times = trainer.training_step, []

        def timed(*arguments: Any) -> Any:
            loss: list[Any] = []
            times.append(seconds(lambda: loss.append(step(*arguments))))
            return loss[0]

        trainer.training_step = timed  # type: ignore[method-assign,assignment]
        trainer.run()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return [log | {"seconds": sum(times[n * pages : (n + 1) * pages])} for n, log in enumerate(logs)]


def recipes(subjects: Subjects) -> Iterator[Row | str]:
    first, second = _epochs(subjects, "adapt", 2, f"pages.edge={subjects.longest_edge}")
    note = f"both ours; {second['waiting_for_data']:.0%} of the second waits for data"
    yield Row("frozen tower: first epoch (left) and second", [first["seconds"]], [second["seconds"]], note=note)
    [card] = _epochs(subjects, "reading", 1)
    yield f"| the card's recipe: share of a step spent waiting for data | | {card['waiting_for_data']:.1%} | | |"
