"""transformers' ``Trainer``, with steps measured in text tokens."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainingArguments, get_wsd_schedule

from ultravbert.heads import IGNORED
from ultravbert.retrieval.processes import processes

from .feature_cache import FeatureCache, is_frozen
from .feed import Feed, LaneStates
from .held_out import HeldOut
from .launch import tokens_per_pass, trainer_arguments, training_dtype
from .mixing import Data, Tally, tokens_by_category
from .parameters import Trainable, narrow_frozen
from .recipe import Recipe
from .rows import Row, pack
from .run_folder import AtomicCheckpoints, checkpoint_to_resume

_GPU_WORKERS = 8


def schedule(optimizer: torch.optim.Optimizer, recipe: Recipe) -> Any:
    decay_steps = recipe.steps - recipe.decay_start
    return get_wsd_schedule(optimizer, recipe.warmup_steps, decay_steps, recipe.steps, decay_type="1-sqrt")


class MaskedTrainer(AtomicCheckpoints, Trainer):
    """A step holds as many packs as its tokens need, so it does its own accumulation."""

    def __init__(self, trainable: Trainable, data: Data, held_out: HeldOut, folder: Path, cache_folder: Path) -> None:
        self.recipe = recipe = data.recipe
        self.data, self.held_out = data, held_out
        self.settings = recipe.outcome_settings()
        self.checkpoint, self.notes = checkpoint_to_resume(folder, self.settings)
        dtype = training_dtype(recipe.precision)
        model = trainable.model.to(processes().device)
        if dtype == torch.bfloat16:
            narrow_frozen(model)
        arguments = trainer_arguments(
            TrainingArguments,
            folder,
            dtype,
            recipe.seed,
            max_steps=recipe.steps,
            max_grad_norm=recipe.optimizer.clip,
            activation_checkpointing=recipe.run.activation_checkpointing,
            logging_steps=recipe.run.log_every,
            save_steps=recipe.run.save_every,
            eval_strategy="steps",
            eval_steps=min(recipe.run.evaluate_every, recipe.steps),
            ignore_data_skip=True,
        )
        optimizer = trainable.optimizer()
        super().__init__(model, arguments, eval_dataset=held_out, optimizers=(optimizer, schedule(optimizer, recipe)))

        self.on_cpu = model.device.type == "cpu"
        self.pack_tokens = recipe.run.pack_tokens or tokens_per_pass(model.device)
        self.cache = None
        if is_frozen(model.model.vision_model):
            cache_folder = recipe.run.feature_cache or cache_folder
            self.cache = FeatureCache(model.model, cache_folder, dtype, recipe.run.feature_cache_gb)
        elif self.on_cpu:
            # Adapters have work to do for each call, and every activation is kept for the gradient anyway.
            model.model.tile_chunk_size = 64
        self._plan_lanes()
        self.waited = 0.0
        """Seconds spent waiting for data since the last log."""

    def _plan_lanes(self) -> None:
        workers, count = self.recipe.run.workers, self.args.world_size
        self.workers = (0 if self.on_cpu else _GPU_WORKERS) if workers is None else workers
        self.lanes = len(self.notes.get("lanes", ())) or self.recipe.lanes or count * max(1, self.workers)
        if self.lanes % count:
            raise ValueError(f"The run has {self.lanes} lanes of data, which {count} processes cannot share evenly.")

    def run(self) -> None:
        self.train(self.checkpoint and str(self.checkpoint))

    def get_train_dataloader(self) -> Any:
        step = self.notes.get("step", 0)
        self.feed = Feed(
            self.data,
            range(self.args.process_index, self.lanes, self.args.world_size),
            self.lanes,
            step=step,
            states=self.notes.get("lanes"),
            pack_tokens=self.pack_tokens,
            workers=self.workers > 0,
            pin_memory=self.args.device.type == "cuda",
        )
        self._logged = (time.perf_counter(), sum(tally.tokens for _, tally in self.tallies()))
        # The packs come through training_step as they are needed: a whole step's pixels can be gigabytes.
        return ({} for _ in range(step, self.recipe.steps))

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Accumulate the gradient of the mean loss over the step's labels, on all processes."""
        model.train()
        # Dropout then draws the same after a restart.
        torch.manual_seed(hash((self.recipe.seed, self.state.global_step, self.args.process_index)))
        # The count is known only after the last pack, so gradients are scaled by an estimate and corrected then.
        estimate, labels, loss = self.recipe.tokens_per_step, 0, torch.zeros((), device=self.args.device)
        for packed, is_last in self._timed(self.feed.step()):
            labels += int((packed["labels"] != IGNORED).sum())
            with nullcontext() if is_last else self.accelerator.no_sync(model):
                no_logits = torch.zeros_like(packed["labels"], dtype=torch.bool)
                part = model(**self._with_features(packed), logits_mask=no_logits, num_items_in_batch=estimate).loss
                self.accelerator.backward(part)
            loss += part.detach()
        total = self.accelerator.reduce(torch.tensor(labels, device=self.args.device), "sum")
        # Gradients and logged losses are averaged over the processes, where we want their sum.
        correction = estimate * self.args.world_size / total.clamp(min=1)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(correction)
        return loss * correction

    def _timed[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        start = time.perf_counter()
        for item in items:
            self.waited += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    def _with_features(self, packed: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.cache is not None and "pixel_values" in packed:
            packed["image_hidden_states"] = self.cache.image_tokens(packed.pop("pixel_values")[0])
        return packed

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.model.eval()
        metrics = {}
        if self.held_out.right:
            metrics["accuracy_right_page"] = self._accuracy(self.held_out.right)
            metrics["accuracy_wrong_page"] = self._accuracy(self.held_out.wrong)
            self.log(dict(metrics))
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _accuracy(self, rows: list[Row]) -> float:
        counts = torch.zeros(2, device=self.args.device)
        for row in rows[self.args.process_index :: self.args.world_size]:
            inputs = self._with_features(pack([row]))
            labels = inputs.pop("labels")
            guesses = self.model(**inputs, logits_mask=labels != IGNORED).logits.argmax(dim=-1)
            counts[0] += (guesses.cpu() == labels[labels != IGNORED]).sum()
            counts[1] += len(guesses)
        correct, masked = self.accelerator.reduce(counts, "sum").tolist()
        return correct / max(1, masked)

    def _lane_states(self) -> LaneStates:
        return {lane: state for own in gather_object([self.feed.states()]) for lane, state in own.items()}

    def tallies(self) -> list[tuple[int, Tally]]:
        """Every lane's tallies, each with the number of its source. All processes must call this together."""
        return [(index, Tally(**each)) for state in self._lane_states().values() for index, each in enumerate(state)]

    def checkpoint_notes(self) -> dict[str, Any]:
        return {"step": self.state.global_step, "lanes": self._lane_states()}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            indices, tallies = map(list, zip(*self.tallies(), strict=True))
            tokens = tokens_by_category([self.data.sources[index] for index in indices], tallies)
            (then, before), now, total = self._logged, time.perf_counter(), sum(tokens.values())
            logs |= {f"mix/{category}": count / total for category, count in tokens.items()}
            logs["tokens_per_second"] = (total - before) / (now - then)
            logs["waiting_for_data"] = self.waited / (now - then)
            logs["skipped_rows"] = sum(tally.skipped for tally in tallies)
            self._logged, self.waited = (now, total), 0.0
        super().log(logs, start_time)
