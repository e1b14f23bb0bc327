"""What a recipe would do, in words."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ultravbert.heads import IGNORED
from ultravbert.tiling import AROUND_IMAGE, IMAGE

from .mixing import Mixer
from .recipe import Recipe
from .stages import prepare
from .starting_point import starting_point

_ROWS = 3
_ROW_LETTERS = 400
_PAGE = re.compile(f"{AROUND_IMAGE}.*?{IMAGE}{AROUND_IMAGE}(?!<row|<global)", re.DOTALL)


def describe(stages: Sequence[Recipe]) -> Iterator[str]:
    """Lines to print. Those that need no download come first."""
    for recipe in stages:
        yield from _plan(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        start = starting_point(stages[0], Path(scratch) / "start")
        for recipe in stages:
            yield from _trial(recipe, start)


def _plan(recipe: Recipe) -> Iterator[str]:
    total, pages = recipe.steps * recipe.tokens_per_step, recipe.pages
    edge = f"{pages.edge:,} px" if pages.edge else "the checkpoint's size"
    yield f"{recipe.name}: {recipe.steps:,} steps of {recipe.tokens_per_step:,} text tokens, {total:,} in all"
    yield f"  warm-up  {recipe.warmup_steps:>7,} steps, pages at {edge}"
    yield f"  stable   {recipe.decay_start - recipe.warmup_steps:>7,} steps, pages at {edge}"
    late = f"from {edge} to {pages.decay_edge:,} px" if pages.decay_edge else f"at {edge}"
    yield f"  decay    {recipe.steps - recipe.decay_start:>7,} steps (1 - sqrt), pages {late}"
    for name, category in recipe.categories.items():
        sources = [f"{each.path or each.kind} {' '.join(each.subsets)}".strip() for each in category.sources]
        yield f"  {recipe.shares[name]:>7.2%}  {name}: {'; '.join(sources)}"


def _trial(recipe: Recipe, start: Path) -> Iterator[str]:
    trainable, data = prepare(recipe, start)
    counts = {name: sum(parameter.numel() for parameter in group) for name, group in trainable.groups.items()}
    yield f"\n{recipe.name}: {sum(counts.values()):,} trainable parameters of {trainable.model.num_parameters():,}"
    for name, count in counts.items():
        yield f"  {count:>12,}  {name}, at {getattr(recipe.rates, name):g}"
    mixer, tokenizer = Mixer(data, 0, 1), data.encoder.processor.tokenizer
    for row in (mixer.draw(0) for _ in range(_ROWS)):
        text = _PAGE.sub(IMAGE, tokenizer.decode(row.input_ids))
        tiles, labels = 0 if row.tiles is None else len(row.tiles), int((row.labels != IGNORED).sum())
        yield f"  {len(row.input_ids):,} tokens, {tiles} tiles, {labels} labels: {text[:_ROW_LETTERS]!r}"
