import json
import shutil
import sys

import pytest
from safetensors.torch import load_file

import ultravbert
from tests.support import models
from tests.support.processes import BIN, EXAMPLE, hub_variables, run

EXACT = ("--precision", "float32", "--device", "cpu")


def test_help_imports_nothing_heavy(tmp_path):
    script = "import atexit, sys, ultravbert.cli; atexit.register(lambda: print(*sys.modules)); ultravbert.cli.main()"
    words = run(sys.executable, "-c", script, "embed", "--help", cwd=tmp_path).stdout.split()
    assert "--longest-edge" in words
    assert not {"torch", "transformers", "numpy", "PIL"} & set(words)


def test_embed(command, checkpoint, processor, tmp_path):
    pages = [models.page(seed=seed) for seed in range(4)]
    pages[0].save("a scan.tif", save_all=True, append_images=pages[1:])
    shutil.copy(EXAMPLE, "report.pdf")
    options = ("--model", checkpoint, "--pages", "1-3", "--longest-edge", 64, *EXACT)
    assert "4 pages" in command("embed", "a scan.tif", "report.pdf", "--output", "new/out.safetensors", *options)

    saved = load_file(tmp_path / "new/out.safetensors")
    images = {f"a scan.tif:{n}": pages[n - 1] for n in (1, 2, 3)}
    [images["report.pdf:1"]] = ultravbert.load_pages(EXAMPLE, longest_edge=64)
    assert saved.keys() == images.keys()
    model = models.tiny_model("ForMaskedLM").model
    for name, image in images.items():
        models.assert_close(saved[name], model(**processor(image, size=64, return_tensors="pt"))[0][0], 1e-5)


def test_fill(command, checkpoint, processor):
    models.page().save("page.png")
    text = "An <image> tag, <|mask|> and <|mask|>"
    prompt = "<image>" + processor.escape("An <image> tag,") + " <|mask|> and <|mask|>"
    inputs = processor(models.page(), prompt, return_tensors="pt")
    best = models.tiny_model("ForMaskedLM")(**inputs).logits[inputs["input_ids"] == 16].softmax(-1).topk(3)

    masks = json.loads(command("fill", "page.png", text, "--model", checkpoint, "--top", 3, "--json", *EXACT))
    assert [[candidate["token"] for candidate in mask] for mask in masks] == best.indices.tolist()
    assert masks[1][0]["probability"] == pytest.approx(best.values[1, 0].item(), rel=1e-4)
    lines = command("fill", "page.png", "<image>" + text, "--model", checkpoint, *EXACT).splitlines()
    assert (len(lines), lines[0], lines[1][:6]) == (12, "Mask 1", f"{best.values[0, 0]:.4f}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "absent.pdf", "--output", "o.safetensors"], "absent.pdf: No such file"),
        (["embed", ".", "--output", "o.safetensors"], "Is a directory"),
        (["embed", EXAMPLE, "notes.txt", "--output", "o.safetensors"], "notes.txt: .*supported format"),
        (["embed", EXAMPLE, "--output", "notes.txt"], "must end in .safetensors"),
        (["embed", EXAMPLE, "--output", "o.safetensors", "--device", "cuda:9"], "no device 'cuda:9'"),
        (["embed", EXAMPLE, "--output", "o.safetensors", "--model", "./absent"], "no such folder.*`starter`"),
        (["embed", EXAMPLE, "--output", "o.safetensors", "--model", "."], "no config.json"),
        (["embed", EXAMPLE, "--output", "o.safetensors", "--model", "cut"], "weights are truncated"),
        (["fill", EXAMPLE, "no mask here"], r"no <\|mask\|>"),
        (["fill", EXAMPLE, "<|mask|>", "--page", 2], "no page 2"),
        (["fill", EXAMPLE, "<|mask|>", "--model", "headless"], "no head for this task"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, command, checkpoint, processor, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    shutil.copytree(checkpoint, "cut")
    (tmp_path / "cut/model.safetensors").write_bytes((checkpoint / "model.safetensors").read_bytes()[:-99])
    models.tiny_model().save_pretrained("headless")
    processor.save_pretrained("headless")
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        command(arguments[0], "--model", checkpoint, *arguments[1:])
    assert {file.name for file in tmp_path.iterdir()} == {"notes.txt", "cut", "headless"}


def test_convert_pushes_a_private_repo_that_embed_can_fetch(checkpoint, hub, tmp_path):
    options = {"cwd": tmp_path, **hub_variables(hub, tmp_path)}
    embed = (BIN / "ultravbert", "embed", EXAMPLE, "--output", "o.safetensors", "--model", "team/tiny")
    failure = run(*embed, check=False, **options)
    [line] = failure.stderr.splitlines()
    assert failure.returncode == 1 and "no such repo" in line and "`starter`" in line

    run(BIN / "ultravbert", "convert", checkpoint, "out", "--push", "team/tiny", **options)
    assert hub.repos["team/tiny"].keys() == {file.name for file in checkpoint.iterdir()}
    assert hub.created["team/tiny"]["visibility"] == "private"
    run(*embed, **options)
    assert len(load_file(tmp_path / "o.safetensors")) == 1
