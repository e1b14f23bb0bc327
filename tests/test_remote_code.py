"""A saved repo stands alone."""

import ast
import json
import sys
from importlib.metadata import version

import pytest
import torch
import transformers

import ultravbert
from tests.support import models
from tests.support.processes import ROOT, hub_variables, install, new_environment, run
from ultravbert.licenses import LICENSE_FILES
from ultravbert.remote_code import MODEL_AUTO_MAP, PROCESSOR_AUTO_MAP, code_files

CODE = {file.name for file in (ROOT / "ultravbert").glob("*.py")} - {"__init__.py", "__main__.py"}


def test_the_code_is_every_flat_file_and_imports_only_what_the_card_promises():
    assert {file.name for file in code_files()} == CODE
    for file in code_files():
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1 and f"{node.module}.py" in CODE
            elif isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                assert module.partition(".")[0] in {"torch", "transformers", "PIL", "numpy", *sys.stdlib_module_names}
                assert not module.startswith("transformers.models")


def test_the_licences_in_the_code_are_the_repositorys():
    assert {name: (ROOT / name).read_text() for name in LICENSE_FILES} == LICENSE_FILES


@pytest.mark.parametrize("module", ["configuration", "modeling", "processing", "image_processing"])
def test_the_root_files_re_export(module):
    exported = {name: value for name, value in vars(__import__(f"{module}_ultravbert")).items() if name[0] == "U"}
    assert exported and all(value is getattr(ultravbert, name) for name, value in exported.items())


@pytest.mark.parametrize("auto_class", MODEL_AUTO_MAP)
def test_any_remote_class_saves_the_whole_code(auto_class, checkpoint, tmp_path):
    loaded = getattr(transformers, auto_class).from_pretrained(checkpoint, trust_remote_code=True)
    assert type(loaded).__module__.startswith("transformers_modules")
    loaded.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.glob("*.py")} == CODE
    is_processor = auto_class in PROCESSOR_AUTO_MAP
    saved = json.loads((tmp_path / ("preprocessor_config.json" if is_processor else "config.json")).read_text())
    assert saved["auto_map"] == (PROCESSOR_AUTO_MAP if is_processor else MODEL_AUTO_MAP)
    assert (tmp_path / "LICENSE-APACHE").exists()


PUSH = """
import sys, ultravbert
model = ultravbert.UltraVBertForMaskedLM.from_pretrained(sys.argv[1])
processor = ultravbert.UltraVBertProcessor.from_pretrained(sys.argv[1])
processor.push_to_hub("team/new")
model.push_to_hub("team/new")
model.push_to_hub("team/old")
model.save_pretrained("out", push_to_hub=True, repo_id="team/saved")
processor.save_pretrained("other", push_to_hub=True, repo_id="team/processor")
"""


def test_pushing(checkpoint, hub, tmp_path):
    hub.repos["team/old"] = {"README.md": b"---\nlicense: other\n---\nOur own card.", "LICENSE": b"Our own terms."}
    run(sys.executable, "-c", PUSH, checkpoint, cwd=tmp_path, **hub_variables(hub, tmp_path))
    assert hub.repos["team/new"].keys() == {file.name for file in checkpoint.iterdir()}
    assert b'repo = "team/new"' in hub.repos["team/new"]["README.md"]
    assert b'repo = "team/saved"' in hub.repos["team/saved"]["README.md"]
    assert all(files.keys() >= CODE | set(LICENSE_FILES) for files in hub.repos.values())
    assert b"Our own card." in hub.repos["team/old"]["README.md"]
    assert hub.repos["team/old"]["LICENSE"] == b"Our own terms."


USE = """
import importlib.util, sys, torch, transformers
from transformers import AutoImageProcessor, AutoModelForMaskedLM, AutoProcessor, pipeline

assert transformers.__version__ == sys.argv[1]
assert not any(map(importlib.util.find_spec, ["ultravbert", "torchvision", "accelerate"]))
results = []
for source in (sys.argv[2], "team/tiny", "saved-again"):
    processor = AutoProcessor.from_pretrained(source, trust_remote_code=True)
    model = AutoModelForMaskedLM.from_pretrained(source, trust_remote_code=True)
    inputs = processor(text="<image>Total <|mask|>", images="page.png", return_tensors="pt")
    tiles = AutoImageProcessor.from_pretrained(source, trust_remote_code=True)("page.png", return_tensors="pt")
    assert torch.equal(tiles["pixel_values"], inputs["pixel_values"])
    with torch.no_grad():
        results.append(model(**inputs).logits)
    fill = pipeline("page-fill-mask", source, trust_remote_code=True)
    assert fill("Total <|mask|>", images="page.png")[0]["token"] == results[-1][0, -1].argmax()
    if source == "team/tiny":
        model.save_pretrained("saved-again")
        processor.save_pretrained("saved-again")
model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
torch.save(results, "logits.pt")
"""


@pytest.fixture(scope="module")
def bare_environment(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("bare") / "venv", f"torch=={version('torch')}", "pillow", "numpy")


@pytest.mark.network
@pytest.mark.parametrize("release", ["5.20.0", version("transformers")])
def test_a_clean_environment_loads_from_a_folder_and_from_the_hub(release, bare_environment, checkpoint, hub, tmp_path):
    install(bare_environment, f"transformers=={release}")
    hub.repos["team/tiny"] = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    models.page().save(tmp_path / "page.png")
    run(bare_environment / "python", "-c", USE, release, checkpoint, cwd=tmp_path, **hub_variables(hub, tmp_path))

    inputs = models.tiny_processor()(text="<image>Total <|mask|>", images=models.page(), return_tensors="pt")
    expected = models.tiny_model("ForMaskedLM")(**inputs).logits
    models.assert_close(torch.stack(torch.load(tmp_path / "logits.pt")), expected.expand(3, -1, -1, -1), 1e-5)
    models.built_in(tmp_path / "saved-again", "ForMaskedLM")
