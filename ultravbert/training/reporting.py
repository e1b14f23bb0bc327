"""A run's progress, on the terminal and in TensorBoard."""

import math
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from transformers import PrinterCallback, TrainerCallback

from ultravbert.retrieval.progress import progress_bar

_SHOWN = {
    "loss": "loss {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "skipped_rows": "{:,} rows skipped",
    "accuracy_right_page": "held-out accuracy {:.1%} with the right page",
    "accuracy_wrong_page": "{:.1%} with a wrong one",
}


class Reporter(TrainerCallback):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.bar = progress_bar()
        self.writer: SummaryWriter | None = None

    def attach(self, trainer: Any) -> None:
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)

    def close(self) -> None:
        if self.writer is not None:
            self.bar.stop()
            self.writer.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            # Hides what a killed run logged after its last checkpoint.
            self.writer = SummaryWriter(self.folder / "tensorboard", purge_step=state.global_step + 1)
            self.task = self.bar.add_task(self.name, total=state.max_steps, completed=state.global_step)
            self.bar.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.writer is not None:
            self.bar.update(self.task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise ValueError(f"The loss is {logs['loss']} at step {state.global_step}; lower the learning rate.")
        if self.writer is not None:
            for name, value in logs.items():
                self.writer.add_scalar(name, value, state.global_step)
            if shown := [form.format(logs[name]) for name, form in _SHOWN.items() if name in logs]:
                line = f"{self.name} {state.global_step}/{state.max_steps}: {', '.join(shown)}"
                self.bar.console.print(line, markup=False, highlight=False, soft_wrap=True)
