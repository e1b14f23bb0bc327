import pytest


def test_a_dry_run_trains_nothing(command, tmp_path):
    output = command("train", "tiny", "--dry-run", "steps=100")
    assert "reading: 100 steps of 160 text tokens" in output and "30.00%  text_instructions" in output
    assert "decay         20 steps" in output and "2,560  embeddings, at 0.001" in output
    assert "1 tiles" in output and "<image>" in output and "<|mask|>" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.yaml"], "one of adapt, mixture, reading"),
        (["adapt"], "add pdfs=FOLDER"),
        (["tiny", "pdfs=missing"], "missing: No such file"),
        (["tiny", "pages.decay_edge=999"], "tags for 6 x 6"),
        (["tiny", "rates.adapters=1e30", "schedule.warmup=0", "run.log_every=1"], "lower the learning rate"),
    ],
)
def test_one_line_for_a_bad_run(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("train", *arguments)
