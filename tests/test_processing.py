import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import models
from tests.support.models import page

SMALL, WIDE = page(20, 20), page(200, 40)


def ids(inputs):
    return [list(row) for row in inputs["input_ids"]]


@pytest.mark.parametrize("images", [None, [], [[]], [None]])
def test_text_alone(images, processor):
    inputs = processor(text="Total", images=images)
    assert dict(inputs) == dict(processor.tokenizer(["Total"]))


def test_images_alone_are_one_a_row(processor):
    assert ids(processor(images=[SMALL, WIDE])) == ids(processor(text=["<image>"] * 2, images=[[SMALL], [WIDE]]))
    assert ids(processor(images=[[SMALL, WIDE]])) == ids(processor(text="<image><image>", images=[SMALL, WIDE]))
    assert processor(images=torch.zeros(2, 3, 40, 40))["tile_counts"].tolist() == [10, 10]


@pytest.mark.parametrize("images", [[SMALL, WIDE, WIDE], [[SMALL, WIDE], [], [WIDE]], [(SMALL, WIDE), None, WIDE]])
def test_every_way_to_give_a_ragged_batch(images, processor):
    inputs = processor(text=["<image> or <image>", "Total", "<image>"], images=images, return_tensors="pt")
    assert inputs["tile_counts"].tolist() == [14, 0, 4]
    assert (inputs["input_ids"] == processor.image_token_id).sum(1).tolist() == [56, 0, 16]
    assert torch.equal(inputs["pixel_values"][0, 10:], inputs["pixel_values"][2, :4])
    assert not inputs["pixel_values"][1].any()


def test_padding_never_hides_the_bos_that_shares_its_id(processor):
    short = processor.tokenizer("a")["input_ids"]
    for side in ("left", "right"):
        processor.tokenizer.padding_side = side
        inputs = processor(text=["a", models.PROSE], padding=True, pad_to_multiple_of=8, return_tensors="np")
        assert inputs["input_ids"].shape[1] % 8 == 0
        assert inputs["input_ids"][0][inputs["attention_mask"][0] == 1].tolist() == short
        assert inputs["attention_mask"][0, 0] == (side == "right")
    assert len(ids(processor(text="a", padding="max_length", max_length=9))[0]) == 9


def test_truncation_cuts_text_and_never_an_image(processor):
    request = {"text": f"Total<image>{models.PROSE}", "images": WIDE, "truncation": True}
    whole = ids(processor(**request))[0]
    image_end = len(ids(processor(text="Total<image>", images=WIDE))[0])
    assert ids(processor(**request, max_length=image_end)) == [whole[:image_end]]
    for length in (image_end - 1, 2):
        with pytest.raises(ValueError, match="cut into an image"):
            processor(**request, max_length=length)
    processor.tokenizer.truncation_side = "left"
    assert ids(processor(**request, max_length=len(whole) - 1)) == [whole[:1] + whole[2:]]
    with pytest.raises(ValueError, match="cut into an image"):
        processor(**request, max_length=image_end)


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("<image>", None),
        ("<image>", []),
        ("Total", SMALL),
        ("<image>", [SMALL, SMALL]),
        (["<image>", "Total"], [[], [SMALL]]),
        (["<image>", "Total"], [[SMALL]]),
    ],
)
def test_placeholders_and_images_must_match(text, images, processor):
    with pytest.raises(ValueError, match="but the number of images is"):
        processor(text=text, images=images)


def test_nothing_at_all_is_refused(processor):
    for images in (None, [], [SMALL, None]):
        with pytest.raises(ValueError, match="needs text or an image"):
            processor(images=images)


def test_the_chat_template(processor):
    question = {"role": "user", "content": [{"type": "image", "image": WIDE}, {"type": "text", "text": "Describe."}]}
    prompt = "User:<image>Describe.<end_of_utterance>\nAssistant:"
    assert processor.apply_chat_template([question], add_generation_prompt=True) == prompt
    turn = [question, {"role": "assistant", "content": "A table."}]
    inputs = processor.apply_chat_template(turn, tokenize=True, return_dict=True, return_tensors="pt")
    expected = processor(text=prompt + " A table.<end_of_utterance>", images=WIDE, return_tensors="pt")
    torch.testing.assert_close(dict(inputs), dict(expected))

    quoting = [{"role": "user", "content": "What is <image>?"}]
    [literal] = processor.apply_chat_template(quoting, tokenize=True, sanitize_control_tokens=True)
    assert processor.tokenizer.decode(literal, skip_special_tokens=True) == "User: What is <image>?"


@given(st.lists(st.sampled_from(["<image>", "<|mask|>", "<row_1_col_1>", "<|endoftext|>", " ", "the", "<", "é", "\n"])))
def test_escaped_text_is_plain_text(processor, parts):
    text = "".join(parts)
    expected = processor.tokenizer(text, split_special_tokens=True)["input_ids"]
    assert ids(processor(text=processor.escape(text))) == [expected]
    assert ids(processor(text=text, split_special_tokens=True)) == [expected]


def test_offsets_refer_to_the_text_as_given(processor):
    text = "Total<image> revenue"
    inputs = processor(text=text, images=WIDE, return_offsets_mapping=True, return_mm_token_type_ids=True)
    spans = [text[start:end] for start, end in inputs["offset_mapping"][0]]
    assert spans[-1] == " revenue"
    assert [span == "<image>" for span in spans] == [bool(kind) for kind in inputs["mm_token_type_ids"][0]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_word_labels_land_on_first_tokens(side, processor):
    words = [["Total", "50,000", "<image>", "naïve"], ["revenue"]]
    labels = [[1, 2, 0, 1], [2]]
    inputs = processor(images=[WIDE, SMALL], words=words, word_labels=labels, padding_side=side, return_tensors="pt")
    for row, (row_words, row_labels) in enumerate(zip(words, labels, strict=True)):
        for index, (word, label) in enumerate(zip(row_words, row_labels, strict=True)):
            tokens = inputs["word_ids"][row] == index
            assert processor.tokenizer.decode(inputs["input_ids"][row, tokens]) == f" {word}"
            assert inputs["labels"][row, tokens].tolist() == [label] + [-100] * (int(tokens.sum()) - 1)
        assert (inputs["labels"][row] != -100).sum() == len(row_words)
    assert processor(words=["revenue"], word_labels=[2])["labels"] == [[-100, 2]]
    with pytest.raises(ValueError, match="one label for each"):
        processor(words=["a", "b"], word_labels=[1])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "store", [lambda v: v, lambda v: v[0], lambda v: np.asarray(v).tolist(), lambda v: torch.as_tensor(v)[0]]
)
def test_the_collator_gives_what_one_call_would(store, side, processor):
    processor.tokenizer.padding_side = side
    texts, images = ["Total", "<image>", "<image><image>"], [[], [WIDE], [SMALL, WIDE]]
    words, labels = [["a"], ["b", "revenue"], ["c"]], [[0], [1, 2], [1]]
    rows = [
        {name: store(value) for name, value in processor(i, t, words=w, word_labels=y).items()}
        for t, i, w, y in zip(texts, images, words, labels, strict=True)
    ]
    expected = processor(images, texts, words=words, word_labels=labels, return_tensors="pt")
    torch.testing.assert_close(processor.collator(rows), dict(expected))
