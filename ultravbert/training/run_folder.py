"""The working folder of a run, and checkpoints that exist whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file

from ultravbert.checkpoints.folders import check_new
from ultravbert.retrieval.processes import processes

FORMAT = 1
TRAINED = "trained.safetensors"


@contextmanager
def working_folder(output: Path) -> Iterator[Path]:
    """``OUTPUT.run``, held by this run alone. It is apart from the result, so pushing that gives no data away."""
    check_new(output)
    folder = output.resolve().with_name(f"{output.resolve().name}.run")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if processes().is_main_process:
            try:
                held.enter_context(FileLock(folder / "lock", timeout=0))
            except Timeout as error:
                raise OSError(f"Another run is using {folder}.") from error
        yield folder


def checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def checkpoint_to_resume(folder: Path, settings: dict[str, Any]) -> tuple[Path | None, dict[str, Any]]:
    """The latest checkpoint and its notes, provided that it was made with the same ``settings``."""
    if not (found := checkpoints(folder)):
        return None, {}
    notes = json.loads((found[-1] / "run.json").read_bytes())
    if notes["format"] > FORMAT:
        raise ValueError(f"{found[-1]} was written by a newer UltraVBERT (format {notes['format']}); upgrade to go on.")
    # Only settings that it knew: a later release may have more.
    if changed := [key for key, value in notes["settings"].items() if not _agrees(value, settings.get(key))]:
        raise ValueError(
            f"{folder} holds a run with another {changed[0]}. Restore that to resume it, or give another output."
        )
    return found[-1], notes


def _agrees(saved: Any, current: Any) -> bool:
    if isinstance(saved, dict) and isinstance(current, dict):
        return all(_agrees(value, current.get(key)) for key, value in saved.items())
    return saved == current


class AtomicCheckpoints:
    """Mixin for a ``Trainer``. A checkpoint holds the trained tensors alone, and is renamed into place when whole."""

    model: Any
    args: Any
    accelerator: Any
    settings: dict[str, Any]
    _draft: Path | None = None

    def checkpoint_notes(self) -> dict[str, Any]:
        """More to keep in a checkpoint, as JSON. Every process calls this."""
        return {}

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._draft or self.args.output_dir)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, is_main = Path(self.args.output_dir), self.accelerator.is_main_process
        notes = {"format": FORMAT, "settings": self.settings} | self.checkpoint_notes()
        self._draft = scratch = folder / ".saving"
        if is_main:
            shutil.rmtree(scratch, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)  # type: ignore[misc]
        self._draft = None
        self.accelerator.wait_for_everyone()
        if is_main:
            [draft] = scratch.iterdir()
            (draft / "run.json").write_text(json.dumps(notes))
            for path in draft.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            draft.replace(folder / draft.name)
            for old in checkpoints(folder)[:-2]:
                old.replace(scratch / old.name)
            shutil.rmtree(scratch)

    def _trained(self) -> dict[str, Any]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        if self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.detach() for name, tensor in self._trained().items()}, Path(output_dir) / TRAINED)

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        saved, trained = load_file(Path(checkpoint) / TRAINED), self._trained()
        if saved.keys() != trained.keys():
            raise ValueError(f"{checkpoint} belongs to another model.")
        for name, parameter in trained.items():
            parameter.data.copy_(saved[name])
