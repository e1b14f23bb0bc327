"""Fine-tune a page classifier with the plain Trainer. PAGES holds one folder of images for each class."""

from pathlib import Path
from typing import Any

import typer
from datasets import load_dataset
from transformers import Trainer, TrainingArguments

from ultravbert import UltraVBertForSequenceClassification, UltraVBertProcessor


def main(pages: Path, output: Path, model: str = "athrael-soju/UltraVBERT", learning_rate: float = 5e-5) -> None:
    rows = load_dataset("imagefolder", data_dir=str(pages), split="train")
    processor = UltraVBertProcessor.from_pretrained(model, max_image_tiles=4)
    classifier = UltraVBertForSequenceClassification.from_pretrained(
        model, id2label=dict(enumerate(rows.features["label"].names)), classifier_pooling="mean", dtype="float32"
    )
    classifier.model.vision_model.requires_grad_(False)

    def collate(batch: list[dict[str, Any]]) -> Any:
        return processor.collator([{**processor(images=row["image"]), "label": row["label"]} for row in batch])

    arguments = TrainingArguments(
        str(output), learning_rate=learning_rate, num_train_epochs=5, save_strategy="no", remove_unused_columns=False
    )
    trainer = Trainer(classifier, arguments, collate, train_dataset=rows, processing_class=processor)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
