import math

import pytest
import torch

from ultravbert import load_recipe
from ultravbert.training.masked_trainer import schedule
from ultravbert.training.recipe_files import SHIPPED


@pytest.mark.parametrize(("name", "steps", "tokens"), [("reading", 3600, 0.36e9), ("mixture", 34_206, 8.9e9)])
def test_the_cards_figures(name, steps, tokens):
    [recipe] = load_recipe(name)
    assert recipe.steps == steps and recipe.steps * recipe.tokens_per_step == pytest.approx(tokens, rel=0.001)
    assert tuple(recipe.adapters.model_dump().values()) == ("dora", ["tower", "text", "head"], 64, 16, 0.1)
    assert (recipe.rates.adapters, recipe.rates.connector) == (1e-4, 1e-3)
    assert recipe.optimizer.model_dump() == {"betas": (0.9, 0.95), "weight_decay": 0.1, "clip": 1}
    assert (recipe.max_row_tokens, recipe.max_row_images, recipe.pages.edge) == (7000, 3, 1024)


def test_the_cards_mix():
    [recipe] = load_recipe("mixture")
    shares = [round(100 * share, 2) for share in recipe.shares.values()]
    assert shares == [48.18, 16.21, 16.71, 5, 5, 3.13, 3, 1.61, 1.16]
    subsets = [sum(len(source.subsets) or 1 for source in entry.sources) for entry in recipe.mix.values()]
    assert subsets == [16, 10, 4, 1, 8, 2, 6, 7, 3]


def test_the_cards_schedule():
    [recipe] = load_recipe("mixture")
    [rate] = schedule(torch.optim.SGD([torch.zeros(1)], lr=1), recipe).lr_lambdas
    assert (recipe.warmup_steps, recipe.decay_start) == (1710, 27_365)
    assert [rate(step) for step in (0, 855, 1710, 27_365)] == [0, 0.5, 1, 1]
    assert rate(30_000) == pytest.approx(1 - math.sqrt(2635 / 6841)) and rate(34_206) == 0


@pytest.mark.parametrize("name", SHIPPED)
def test_overrides_reach_every_stage(name):
    stages = load_recipe(name, ["steps=7", "rates.adapters=2e-4", "pdfs=2024", "adapters.parts=[text]"])
    assert {(s.steps, s.rates.adapters, s.pdfs, *s.adapters.parts) for s in stages} == {(7, 2e-4, "2024", "text")}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "no key stpes; the nearest is steps"),
        ("adapters.rnak=3", "the nearest is adapters.rank"),
        ("rank=3", "the nearest is adapters.rank"),
        ("mix.charts.sources.0.subset=x", "the nearest is mix.charts.sources.0.subsets"),
        ("steps=many", "steps: input should be a valid integer"),
        ("steps=0", "steps: input should be greater than 0"),
        ("schedule.decay=0.99", "more than all the steps"),
        ("steps", "key=value"),
        ("mix.charts.sources.9.path=x", "has no mix.charts.sources.9.path"),
        ("model=null", "add model=NAME"),
    ],
)
def test_a_bad_override(override, message):
    with pytest.raises(ValueError, match=message):
        load_recipe("mixture", [override])


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "not valid YAML"), ("- 1", "not a recipe"), ("step: 1", "steps")]
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_recipe(tmp_path / "r.yaml")
