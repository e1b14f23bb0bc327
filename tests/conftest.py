import os
import sys
import tempfile

# Set before transformers is imported, to keep the tests' copies of the remote code out of the user's cache.
_modules = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _modules.name
os.environ["HF_DATASETS_CACHE"] = f"{_modules.name}/datasets"
# The tests run in two processes, whose thread pools would spin against each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Long enough for a slow mirror. Machines that set it to years make httpcore2 overflow as it connects.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import ultravbert  # noqa: E402
from tests.support import models  # noqa: E402
from tests.support.hub import serve_hub  # noqa: E402
from ultravbert.checkpoints.retrievers import projection_of  # noqa: E402
from ultravbert.cli import main  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def processor():
    return models.tiny_processor()


@pytest.fixture
def batch(processor):
    """Ragged in every way: one page, none, two; every row far longer than the window, and one of a few tokens."""
    return processor(
        text=[f"<image>{models.PROSE}", models.PROSE * 5, "a<image>b <|mask|><image>", "Total"],
        images=[[models.page()], [], [models.page(200, 50, seed=1), models.page(20, 20, seed=2)], None],
        return_tensors="pt",
    )


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny masked-LM repo that we saved. Tests only read it."""
    folder = tmp_path_factory.mktemp("tiny")
    models.tiny_model("ForMaskedLM").save_pretrained(folder)
    models.tiny_processor().save_pretrained(folder)
    return folder


@pytest.fixture
def hub():
    with serve_hub() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """What the ``tiny`` recipe makes: a model that reads four words from a tile."""
    return ultravbert.train("tiny", tmp_path_factory.mktemp("runs") / "tiny")


@pytest.fixture(scope="session")
def retrievers(checkpoint, tmp_path_factory):
    """A tiny repo of each kind, with random heads. Tests only read them."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("col", "bi")}
    for kind, folder in folders.items():
        retriever = ultravbert.Retriever.from_pretrained(checkpoint, kind=kind, precision="float32")
        models.randomize(projection_of(retriever.pipeline))
        retriever.save_pretrained(folder)
    return folders


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run ``ultravbert ...`` in this process, from a scratch folder. Returns its output, or raises ``SystemExit``."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ultravbert", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run
