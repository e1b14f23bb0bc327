"""The settings of a fine-tuning, and sentence-transformers' trainers set up for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from sentence_transformers import (
    MultiVectorEncoderTrainer,
    MultiVectorEncoderTrainingArguments,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)

from ultravbert.retrieval.processes import processes

from .launch import trainer_arguments, training_dtype
from .page_store import PageStore
from .pair_batches import GroupedBatches, Pair, PairCollator
from .run_folder import AtomicCheckpoints


@dataclass(frozen=True)
class Finetuning:
    """The settings that decide the result. ``docs/retrievers.md`` explains each."""

    epochs: float = 3
    batch_size: int = 256
    learning_rate: float = 2e-4
    rank: int = 32
    temperature: float = 0.02
    widths: tuple[int, ...] | None = None
    hard_negatives: int = 0
    queries_per_page: int = 16
    group: int = 4
    query_padding: int | None = None
    held_out: float = 0.1
    longest_edge: int | None = None
    split: str | None = None
    precision: str = "auto"
    seed: int = 0


class _PairTraining(AtomicCheckpoints):
    batches: GroupedBatches

    def add_model_card_callback(self, default_args_dict: Any) -> None:
        """None: it would copy training queries and pages into the card."""

    def get_batch_sampler(self, *args: Any, **kwargs: Any) -> GroupedBatches:
        return self.batches


class _ColTrainer(_PairTraining, MultiVectorEncoderTrainer):
    pass


class _BiTrainer(_PairTraining, SentenceTransformerTrainer):
    pass


def pair_trainer(
    store: PageStore, pairs: list[Pair], loss: Any, settings: Finetuning, folder: Path, save_every: int
) -> Any:
    is_col = store.retriever.kind == "col"
    arguments = trainer_arguments(
        MultiVectorEncoderTrainingArguments if is_col else SentenceTransformerTrainingArguments,
        folder,
        training_dtype(settings.precision),
        settings.seed,
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=0.05,
        logging_steps=5,
        save_steps=save_every,
        dataloader_pin_memory=False,
    )
    trainer: Any = (_ColTrainer if is_col else _BiTrainer)(
        model=store.retriever.pipeline,
        args=arguments,
        train_dataset=Dataset.from_dict({"pair": range(len(pairs))}),
        loss=loss,
        data_collator=PairCollator(pairs, store),
    )
    # A batch needs several pages, or there is nothing to tell apart.
    group = max(1, min(settings.group, settings.batch_size // 4))
    trainer.batches = GroupedBatches(pairs, settings.batch_size, group, settings.seed, processes().num_processes)
    return trainer
