"""The README's first command, from an installation outside the checkout."""

import re
import shlex
import shutil

import pytest
from safetensors.torch import load_file

from tests.support.processes import BIN, ROOT, install, new_environment, run


@pytest.mark.network
def test_from_a_wheel_and_from_a_git_url(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "starter-work"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=source)
    run(BIN / "uv", "build", "--system-certs", "--wheel", "--out-dir", tmp_path, cwd=source)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    arguments = shlex.split(re.search(r"bin/ultravbert (.*)", (ROOT / "README.md").read_text())[1])

    environment = new_environment(tmp_path / "venv", *tmp_path.glob("*.whl"))
    assert run(environment / "ultravbert", *arguments, cwd=tmp_path).stdout.split()[1] == "September"
    lacking = run(environment / "ultravbert", "train", "tiny", cwd=tmp_path, check=False).stderr
    assert len(lacking.splitlines()) == 1 and 'pip install ".[train]"' in lacking

    install(environment, "--reinstall-package", "ultravbert", f"git+{source.as_uri()}")
    options = ("--model", "starter", "--longest-edge", 512, "--output", "out.safetensors")
    run(environment / "ultravbert", "embed", "examples/report.pdf", *options, cwd=tmp_path)
    assert [states.shape for states in load_file(tmp_path / "out.safetensors").values()] == [(68, 576)]
