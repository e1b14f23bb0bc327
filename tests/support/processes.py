"""Running programs as a user would: in another process, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "report.pdf"
BIN = Path(sys.executable).parent


def run(*command, cwd, check=True, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def new_environment(folder, *packages):
    """A virtual environment holding only ``packages``. Returns its ``bin``."""
    run(BIN / "uv", "venv", "--python", sys.executable, folder, cwd=folder.parent)
    install(folder / "bin", *packages)
    return folder / "bin"


def install(bin_folder, *packages):
    run(BIN / "uv", "pip", "install", "--system-certs", "--python", bin_folder / "python", *packages, cwd=bin_folder)


def hub_variables(hub, home):
    """Point a child process at the stand-in Hub, with an empty cache."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": home,
        "HF_HUB_CACHE": home / "hub",
        "HF_MODULES_CACHE": home / "modules",
        "HF_TOKEN": "stand-in",
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
    }
