import sys

import pytest

from ultravbert.cli import main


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
