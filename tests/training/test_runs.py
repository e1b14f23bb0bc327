import json
import re
import signal
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ultravbert
from tests.support import models
from tests.support.processes import BIN, ROOT, run
from tests.support.training import conversation, mix, small_recipe, write_parquet, write_recipe
from ultravbert.hardware import cpu_has_bfloat16
from ultravbert.training.feature_cache import FeatureCache
from ultravbert.training.stages import prepare


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    rows = [conversation(number, images=number % 3) for number in range(120)]
    return mix({"path": str(write_parquet(tmp_path_factory.mktemp("rows"), rows, files=2))}, {"kind": "copying"})


def weights(folder):
    return load_file(folder / "model.safetensors")


def logged(folder, name):
    return [event.value for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)]


def test_the_tiny_recipe_learns_to_read(tiny_run):
    for stage in ("reading", "mixture"):
        folder = tiny_run.with_name("tiny.run") / stage
        assert logged(folder, "accuracy_right_page")[-1] > 0.9 and logged(folder, "accuracy_wrong_page")[-1] < 0.25
    assert logged(folder, "mix/text_instructions")[-1] == pytest.approx(0.3, abs=0.01)
    assert logged(folder, "tokens_per_second")[-1] > 0
    assert {file.suffix for file in tiny_run.iterdir()} <= {".py", ".json", ".jinja", ".md", ".safetensors", ""}


def test_the_merged_model_is_the_adapted_one(tmp_path, checkpoint, sources, batch):
    trainable, _ = prepare(small_recipe(tmp_path, checkpoint, mix=sources), checkpoint)
    with torch.no_grad():
        untrained = trainable.model.eval()(**batch).logits
        for group in trainable.groups.values():
            for parameter in group:
                parameter += 0.05 * torch.randn_like(parameter)
        adapted = trainable.model(**batch).logits
        trainable.merge().save_pretrained(tmp_path / "out")
        remote = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
        models.assert_close(remote(**batch).logits, adapted)
        attended = batch["attention_mask"].bool()
        port = models.built_in(tmp_path / "out", "ForMaskedLM")(**models.for_built_in(batch))
        models.assert_close(port.logits[attended], adapted[attended])
    assert (adapted - untrained).abs().max() > 0.1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_what_the_card_trains_moves(tmp_path, checkpoint, sources, precision):
    recipe = small_recipe(tmp_path, checkpoint, mix=sources, steps=3, precision=precision)
    before, after = weights(checkpoint), weights(ultravbert.train(recipe, tmp_path / "out"))
    assert before.keys() == after.keys()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    trained = r"connector|embed_tokens|^head\.|layers\..*(_proj|fc\d)\.weight"
    assert moved == {name for name in before if re.search(trained, name)}
    table = "model.text_model.embed_tokens.weight"
    assert (before[table] != after[table]).any(dim=1).nonzero()[:, 0].tolist() == list(range(384, 424))


def first_gradient(output):
    """After one step, Adam's first moment is a tenth of the gradient."""
    state = torch.load(output.with_name(f"{output.name}.run") / "stage" / "checkpoint-1" / "optimizer.pt")["state"]
    return torch.cat([entry["exp_avg"].flatten() for entry in state.values()])


def test_the_gradient_depends_on_neither_packs_nor_processes(tmp_path, checkpoint, sources):
    settings = {"steps": 1, "lanes": 2, "adapters": {"rank": 2, "dropout": 0}, "optimizer": {"clip": 1e9}}
    recipe = write_recipe(tmp_path / "r.yaml", checkpoint, mix=sources, tokens_per_step=500, **settings)
    whole = first_gradient(ultravbert.train(recipe, tmp_path / "whole"))
    models.assert_close(first_gradient(ultravbert.train(recipe, tmp_path / "rows", ["run.pack_tokens=1"])), whole)
    launch = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "ultravbert")
    run(*launch, "train", recipe, "--output", "two", "run.pack_tokens=80", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    models.assert_close(first_gradient(tmp_path / "two"), whole)


# Killed as the optimiser's state of the second checkpoint has just been written.
KILLED_IN_MID_SAVE = """
import os, signal, torch, ultravbert
save = torch.save
def save_and_die(state, path, **options):
    save(state, path, **options)
    if "checkpoint-4" in str(path):
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_and_die
ultravbert.train("r.yaml", "broken")
"""


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, checkpoint, sources):
    settings = {
        "lanes": 2,
        "held_out_rows": 8,
        "run": {"save_every": 2, "evaluate_every": 3},
        "schedule": {"decay": 0.5},
    }
    recipe = write_recipe(tmp_path / "r.yaml", checkpoint, mix=sources, **settings)
    assert run(sys.executable, "-c", KILLED_IN_MID_SAVE, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert [path.name for path in tmp_path.glob("broken.run/stage/checkpoint-*")] == ["checkpoint-2"]
    with pytest.raises(ValueError, match="a run with another seed"):
        ultravbert.train(recipe, tmp_path / "broken", ["seed=1"])

    resumed, unbroken = (ultravbert.train(recipe, tmp_path / name) for name in ("broken", "unbroken"))
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    notes = [json.loads(file.read_text()) for file in tmp_path.glob("*.run/stage/checkpoint-6/run.json")]
    assert notes[0]["lanes"] == notes[1]["lanes"]
    with pytest.raises(FileExistsError):
        ultravbert.train(recipe, resumed)


def test_a_run_stopped_after_its_last_step_trains_no_further(tmp_path, checkpoint, sources):
    recipe = small_recipe(tmp_path, checkpoint, mix=sources, steps=2)
    first = ultravbert.train(recipe, tmp_path / "out").rename(tmp_path / "first")
    torch.testing.assert_close(weights(ultravbert.train(recipe, tmp_path / "out")), weights(first), rtol=0, atol=0)


@pytest.mark.parametrize("connector", [0, 1e-2])
def test_a_frozen_tower_runs_once_for_each_tile(tmp_path, checkpoint, sources, monkeypatch, connector):
    computed, compute = [], FeatureCache._compute
    monkeypatch.setattr(FeatureCache, "_compute", lambda self, tiles: computed.append(1) or compute(self, tiles))
    settings = {"adapters": {"parts": ["text"], "rank": 2}, "rates": {"connector": connector}, "steps": 3}
    recipe = small_recipe(tmp_path, checkpoint, mix=sources, run={"feature_cache": str(tmp_path / "cache")}, **settings)
    cold = weights(ultravbert.train(recipe, tmp_path / "cold"))
    assert len(computed) == len(list(tmp_path.glob("cache/*/*/*"))) > 0
    next(tmp_path.glob("cache/*/*/*")).write_bytes(b"")
    computed.clear()
    torch.testing.assert_close(weights(ultravbert.train(recipe, tmp_path / "warm")), cold, rtol=0, atol=0)
    assert len(computed) == 1
    name = "model.connector.norm.weight"
    assert torch.equal(cold[name], weights(checkpoint)[name]) == (not connector)


def test_cached_features_are_the_towers_and_belong_to_its_weights(tmp_path, batch):
    tiles = batch["pixel_values"][0, :10]
    for seed in (0, 1):
        encoder = models.tiny_model(seed=seed).requires_grad_(False)
        cached = FeatureCache(encoder, tmp_path, torch.float32, gigabytes=seed).image_tokens(tiles)
        models.assert_close(cached.flatten(0, 1), encoder.get_image_features(tiles[None]).pooler_output[0])
    assert len({file.parents[1] for file in tmp_path.glob("*/*/*")}) == 1


@pytest.mark.skipif(not cpu_has_bfloat16(), reason="needs a CPU with bfloat16")
def test_a_bfloat16_checkpoint_trains_with_activation_checkpointing(tmp_path, sources):
    models.tiny_model("ForMaskedLM").bfloat16().save_pretrained(tmp_path / "start")
    models.tiny_processor().save_pretrained(tmp_path / "start")
    recipe = write_recipe(tmp_path / "r.yaml", tmp_path / "start", mix=sources, steps=1, precision="auto")
    plain, lean = (
        first_gradient(ultravbert.train(recipe, tmp_path / on, [f"run.activation_checkpointing={on}"]))
        for on in ("false", "true")
    )
    assert plain.abs().max() > 0
    models.assert_close(lean, plain, 0.02)


def test_the_page_classification_example(tmp_path, tiny_run):
    for label, colour in (("blue", "navy"), ("red", "red")):
        (tmp_path / "pages" / label).mkdir(parents=True)
        for seed in range(15):
            page = models.page(seed=seed)
            page.paste(colour, (0, 50, 85, 110))
            page.save(tmp_path / "pages" / label / f"{seed}.png")
    example = ROOT / "examples" / "classify_pages.py"
    run(sys.executable, example, "pages", "out", "--model", tiny_run, "--learning-rate", 2e-3, cwd=tmp_path)
    classify = transformers.pipeline("page-classification", str(tmp_path / "out"), trust_remote_code=True)
    for label in ("blue", "red"):
        assert classify("<image>", images=tmp_path / "pages" / label / "0.png")[0]["label"] == label
