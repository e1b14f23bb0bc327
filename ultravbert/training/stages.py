"""Running a recipe's stages, from the first checkpoint to a merged repo."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ultravbert.checkpoints.folders import new_folder
from ultravbert.checkpoints.loading import load_model, load_processor
from ultravbert.model_card import model_card
from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
from ultravbert.retrieval.processes import processes

from .held_out import hold_out
from .masked_trainer import MaskedTrainer
from .mixing import Data
from .parameters import Trainable
from .recipe import Recipe
from .recipe_files import load_recipe
from .reporting import Reporter
from .rows import RowEncoder
from .run_folder import checkpoint_to_resume, working_folder
from .sources import open_sources
from .starting_point import starting_point


def train(
    recipe: str | os.PathLike[str] | Recipe | Sequence[Recipe],
    output: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
) -> Path:
    """Run a recipe, or resume it, and return the folder of the merged model.

    Args:
        recipe: A YAML file, the name of a shipped recipe, or its stages as objects.
        output: A new folder, by default ``runs/NAME``. Checkpoints and logs go to ``OUTPUT.run``.
        overrides: For a file or a name, settings such as ``"rates.adapters=2e-4"``.
    """
    if isinstance(recipe, str | os.PathLike):
        stages, name = load_recipe(recipe, overrides), Path(recipe).stem
    elif overrides:
        raise TypeError("overrides apply to a recipe's file; change a Recipe with model_copy.")
    else:
        stages = [recipe] if isinstance(recipe, Recipe) else list(recipe)
        name = stages[-1].name
    result = Path("runs", name) if output is None else Path(output)
    with working_folder(result) as work:
        with processes().main_process_first():
            start = starting_point(stages[0], work / "start")
        for stage in stages:
            merged = result if stage is stages[-1] else work / stage.name / "model"
            checkpoint_to_resume(work / stage.name, stage.outcome_settings())
            if not (merged / "config.json").exists():
                _run_stage(stage, start, work, merged)
            start = merged
    return result


def prepare(recipe: Recipe, start: Path) -> tuple[Trainable, Data]:
    processor = load_processor(start)
    for edge in (recipe.pages.edge, recipe.pages.decay_edge):
        # A size beyond the tile tags would otherwise show only as skipped rows, and perhaps only in the decay.
        processor.image_processor.tiling(size=edge).plan((1000, 10))
    data = Data(recipe, open_sources(recipe), RowEncoder(processor, recipe))
    torch.manual_seed(recipe.seed)
    return Trainable(load_model(UltraVBertForMaskedLM, start, "cpu", "float32"), processor.tokenizer, recipe), data


def _run_stage(recipe: Recipe, start: Path, work: Path, merged: Path) -> None:
    trainable, data = prepare(recipe, start)
    held_out = hold_out(data)
    data = replace(data, held_out=held_out.fingerprints)
    trainer = MaskedTrainer(trainable, data, held_out, work / recipe.name, work / "features")
    with closing(Reporter(recipe.name, work / recipe.name)) as reporter:
        reporter.attach(trainer)
        trainer.run()
    tallies = trainer.tallies()
    if trainer.is_world_process_zero():
        for index, source in enumerate(data.sources):
            if skips := [tally for number, tally in tallies if number == index and tally.skipped]:
                count = sum(tally.skipped for tally in skips)
                print(f"{source.name}: skipped {count:,} rows (the last: {skips[-1].last_reason}).", file=sys.stderr)
        trainer.accelerator.unwrap_model(trainable.model, keep_fp32_wrapper=False)
        _save(trainable, data, merged)
    processes().wait_for_everyone()


def _save(trainable: Trainable, data: Data, folder: Path) -> None:
    recipe, processor = data.recipe, data.encoder.processor
    model = trainable.merge().to("cpu", getattr(torch, recipe.save_dtype))
    # The largest pages that it has seen.
    edge = (recipe.pages.decay_edge if recipe.decay_start < recipe.steps else None) or data.edge
    processor.image_processor.size = {"longest_edge": edge}
    about = (
        f"An UltraVBERT checkpoint, trained with masked language modelling for {recipe.steps:,} steps of about "
        f"{recipe.tokens_per_step:,} text tokens, on pages of up to {edge:,} px."
    )
    with new_folder(folder) as draft:
        (draft / "README.md").write_text(model_card(model, folder.name, about), encoding="utf-8")
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
