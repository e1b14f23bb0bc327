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
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.safetensors"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=source)
    run(BIN / "uv", "build", "--system-certs", "--wheel", "--out-dir", tmp_path, cwd=source)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    arguments = shlex.split(re.search(r"bin/ultravbert (.*)", (ROOT / "README.md").read_text())[1])
    output = tmp_path / arguments[arguments.index("--output") + 1]

    environment = new_environment(tmp_path / "venv", *tmp_path.glob("*.whl"))
    run(environment / "ultravbert", *arguments, cwd=tmp_path)
    [states] = load_file(output).values()
    assert states.shape == (1393, 576) and states.isfinite().all()

    output.unlink()
    install(environment, "--reinstall-package", "ultravbert", f"git+{source.as_uri()}")
    run(environment / "ultravbert", *arguments, "--longest-edge", 512, cwd=tmp_path)
    assert [states.shape for states in load_file(output).values()] == [(68, 576)]
