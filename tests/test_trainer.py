"""Fine-tuning with the plain ``Trainer``."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

import ultravbert
from tests.support import models
from tests.support.models import tiny_model


def train(model, rows, processor, folder, resume=None, **arguments):
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | arguments)
    trainer = Trainer(model, arguments, processor.collator, rows, processing_class=processor)
    return trainer, trainer.train(resume).training_loss


def labelled_rows(processor, labels):
    rows = []
    for index in range(4):
        page = [models.page(30 + 40 * index, seed=index)] if index % 2 else []
        row = processor(text="<image>" * len(page) + models.PROSE[: 20 + 30 * index], images=page)
        rows.append({**row, "labels": labels(index, len(row["input_ids"][0]))})
    return rows


def uneven(index, length):
    return [position % 3 if position < 1 + 4 * index else -100 for position in range(length)]


@pytest.mark.parametrize(
    ("head", "labels", "config"),
    [
        ("ForMaskedLM", uneven, {}),
        ("ForTokenClassification", uneven, {}),
        ("ForSequenceClassification", lambda index, _: index % 3, {}),
        ("ForSequenceClassification", lambda index, _: [index % 2, 1.0, 0.0], {}),
        ("ForSequenceClassification", lambda index, _: index / 2, {"num_labels": 1}),
    ],
)
def test_accumulation_changes_neither_loss_nor_gradient(head, labels, config, processor, tmp_path):
    rows = labelled_rows(processor, labels)
    expected = tiny_model(head, **config)(**processor.collator(rows)).loss.item()
    trained = []
    for steps in (1, 2, 4):
        model = tiny_model(head, **config)
        sizes = {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps}
        assert train(model, rows, processor, tmp_path, **sizes)[1] == pytest.approx(expected, rel=1e-5)
        trained.append(model.state_dict())
    torch.testing.assert_close(trained[1], trained[0])
    torch.testing.assert_close(trained[2], trained[0])


def test_pages_are_learnt_and_the_checkpoint_is_a_whole_repo(checkpoint, processor, tmp_path):
    rows = [{**processor(images=models.page(seed=seed), size=32), "label": seed} for seed in range(3)]
    model = ultravbert.UltraVBertForSequenceClassification.from_pretrained(checkpoint, num_labels=3)
    settings = {"optim": "adamw_torch", "learning_rate": 3e-3, "save_strategy": "steps", "save_steps": 30}
    trainer, _ = train(model, rows, processor, tmp_path, max_steps=60, **settings)
    assert trainer.predict(rows).predictions.argmax(-1).tolist() == [0, 1, 2]

    saved = tmp_path / "checkpoint-30"
    assert ultravbert.UltraVBertProcessor.from_pretrained(saved).image_seq_len == 4
    resumed = tiny_model("ForSequenceClassification", seed=5)
    train(resumed, rows, processor, tmp_path, resume=str(saved), max_steps=60, **settings)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=1e-3, rtol=0)
