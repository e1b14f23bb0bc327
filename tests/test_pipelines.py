import pytest
import torch
from transformers import pipeline

from tests.support import models
from tests.support.models import assert_close, page, tiny_model


def load(task, head, processor, folder, **config):
    model = tiny_model(head, **config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    loaded = pipeline(task, folder, trust_remote_code=True)
    assert type(loaded.model).__module__.startswith("transformers_modules")
    return loaded, model


@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("fill-mask", "ForMaskedLM"),
        ("feature-extraction", "Model"),
        ("text-classification", "ForSequenceClassification"),
        ("token-classification", "ForTokenClassification"),
    ],
)
def test_the_standard_pipelines_on_text_agree_with_the_port(task, head, processor, tmp_path):
    ours, _ = load(task, head, processor, tmp_path)
    mine, expected = ours("Total <|mask|> euros"), pipeline(task, tmp_path)("Total <|mask|> euros")
    if task == "feature-extraction":
        assert_close(torch.tensor(mine), torch.tensor(expected))
    else:
        assert mine and mine == [entry | {"score": pytest.approx(entry["score"], rel=1e-3)} for entry in expected]
    with pytest.raises(ValueError, match="no images were passed"):
        ours("<image>Total <|mask|>")


def test_filling_reads_the_page(processor, tmp_path):
    fill, model = load("page-fill-mask", "ForMaskedLM", processor, tmp_path)
    page().save(tmp_path / "page.png")
    inputs = processor(text="<image>Total <|mask|>", images=page(), return_tensors="pt")
    best = model(**inputs).logits[0, -1].softmax(-1).max(-1)
    for result in [
        fill("Total <|mask|>", images=page(), top_k=2),
        fill("<image>Total <|mask|>", images=[tmp_path / "page.png"], top_k=2),
        fill({"text": "Total <|mask|>", "image": str(tmp_path / "page.png")}, top_k=2),
        fill(["<|mask|>", "Total <|mask|>"], images=[None, page()], batch_size=2, top_k=2)[1],
    ]:
        assert len(result) == 2
        assert (result[0]["token"], result[0]["score"]) == (best.indices, pytest.approx(best.values.item(), rel=1e-4))
    assert [len(candidates) for candidates in fill("<|mask|> and <|mask|>")] == [5, 5]
    with pytest.raises(ValueError, match=r"no <\|mask\|>"):
        fill("Total", images=page())


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (["a", "b"], {"images": [page()]}),
        ({"text": "a", "picture": page()}, {}),
        ({"text": "a", "images": page()}, {"images": page()}),
        ("a", {"image": page()}),
        ("<image>", {"images": [page(), page()]}),
    ],
)
def test_an_image_is_never_ignored(inputs, arguments, checkpoint):
    with pytest.raises((ValueError, TypeError), match=r"image"):
        pipeline("page-feature-extraction", checkpoint, trust_remote_code=True)(inputs, **arguments)


def test_features_of_a_stream_of_pages(processor, tmp_path):
    extract, model = load("page-feature-extraction", "Model", processor, tmp_path)
    pages = [page(), page(200, 40), page(20, 90)]
    for states, image in zip(extract(iter(pages), batch_size=2, size=64), pages, strict=True):
        assert_close(states, model(**processor(images=image, size=64, return_tensors="pt"))[0][0], 1e-5)


@pytest.mark.parametrize(
    ("problem", "squash"),
    [(None, lambda x: x.softmax(-1)), ("multi_label_classification", torch.sigmoid), ("regression", lambda x: x)],
)
def test_classifying_a_page(problem, squash, processor, tmp_path):
    classify, model = load(
        "page-classification", "ForSequenceClassification", processor, tmp_path, problem_type=problem
    )
    scores = squash(model(**processor(images=page(), return_tensors="pt")).logits[0])
    expected = {f"LABEL_{label}": score for label, score in enumerate(scores.tolist())}
    assert {entry["label"]: entry["score"] for entry in classify(page())} == pytest.approx(expected, rel=1e-4)
    assert classify(page(), top_k=1)[0]["label"] == f"LABEL_{scores.argmax()}"


def test_labelling_the_words_of_a_page(processor, tmp_path):
    tag, model = load("page-token-classification", "ForTokenClassification", processor, tmp_path)
    words = models.PROSE.split()
    inputs = processor(images=page(), words=words, word_labels=[0] * len(words), return_tensors="pt")
    labels = model(**inputs).logits[inputs["labels"] == 0].argmax(-1).tolist()
    tagged = [(entry["word"], entry["label"]) for entry in tag({"images": page(), "words": words})]
    assert tagged == [(word, f"LABEL_{label}") for word, label in zip(words, labels, strict=True)]
