import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch

from tests.support import models
from tests.support.documents import prose, write_pdf
from tests.support.training import conversation, data_for, mix, small_recipe, write_jsonl, write_parquet
from ultravbert.training import rendering
from ultravbert.training.feed import Feed
from ultravbert.training.held_out import hold_out
from ultravbert.training.mixing import Mixer, tokens_by_category
from ultravbert.training.readers import ListReader, StreamReader
from ultravbert.training.rows import TooLongError, pack
from ultravbert.training.sources import Example, Turn


@pytest.fixture
def data(tmp_path, checkpoint):
    def make(*sources, **settings):
        return data_for(small_recipe(tmp_path, checkpoint, **{"mix": mix(*sources or [{"kind": "words"}])} | settings))

    return make


def encode(data, example, seed=0, **masking):
    return data.encoder.encode(example, 64, data.recipe.masking.model_copy(update=masking), random.Random(seed))


def numbers(data, ids):
    return list(map(int, re.findall(r"#(\d+)#", data.encoder.processor.tokenizer.decode(ids.flatten()))))


def test_masking_rates(data):
    data = data()
    tokenizer, example = data.encoder.processor.tokenizer, Example([], [Turn("Why?", models.PROSE * 40)])
    answer = int((encode(data, example, rate=1).labels != -100).sum())
    rows = [encode(data, example, seed) for seed in range(10)]
    ids, labels = (
        torch.cat([getattr(row, name)[row.labels != -100] for row in rows]) for name in ("input_ids", "labels")
    )
    assert len(ids) / (10 * answer) == pytest.approx(0.5, abs=0.015)
    masked, kept = ids == tokenizer.mask_token_id, ids == labels
    assert [masked.float().mean(), kept.float().mean()] == pytest.approx([0.8, 0.1], abs=0.015)
    assert not set(ids[~masked].tolist()) & set(tokenizer.get_added_vocab().values())


def test_exactly_the_answers_can_be_masked_and_text_stays_text(data):
    data = data()
    turns = [Turn("Is <|mask|> é?", "the harvest <end_of_utterance>"), Turn("And?", "six weeks é")]
    row, tokenizer = (
        encode(data, Example([models.page()], turns), rate=1, mask=0, random=0),
        data.encoder.processor.tokenizer,
    )
    assert tokenizer.decode(row.labels[row.labels != -100]) == " the harvest <end_of_utterance> six weeks é"
    assert re.sub("<fake.*image>", "PAGE", tokenizer.decode(row.input_ids[1:]), flags=re.DOTALL) == (
        "User:PAGEIs <|mask|> é?<end_of_utterance>\nAssistant: the harvest <end_of_utterance><end_of_utterance>\n"
        "User:And?<end_of_utterance>\nAssistant: six weeks é<end_of_utterance>"
    )
    counts = Counter(row.input_ids.tolist())
    assert counts[tokenizer.mask_token_id] == 0 and counts[tokenizer.vocab["<end_of_utterance>"]] == 4


def test_limits_drop_whole_turns_or_the_row(data):
    example = Example([models.page()], [Turn("a", "the harvest")] * 3)
    two = len(encode(data(), example._replace(turns=example.turns[:2])).input_ids)
    assert len(encode(data(max_row_tokens=two + 3), example).input_ids) == two
    with pytest.raises(TooLongError):
        encode(data(max_row_tokens=20), example)
    with pytest.raises(TooLongError):
        encode(data(), example._replace(images=example.images * 4))


def test_a_pack_gives_the_unpacked_loss(data):
    data, model = data(), models.tiny_model("ForMaskedLM")
    rows = [encode(data, Example([models.page(seed=n)] * n, [Turn("Why?", models.PROSE)]), n) for n in (1, 0, 2)]
    apart = sum(model(**pack([row]), num_items_in_batch=1).loss for row in rows)
    models.assert_close(model(**pack(rows), num_items_in_batch=1).loss, apart, 1e-6)


def test_the_mix_is_by_text_tokens_however_long_the_rows(data, tmp_path):
    shares = {"long": (10, 60), "short": (60, 2), "middle": (30, 10)}
    categories = {}
    for name, (share, words) in shares.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", [conversation(n, words, images=0) for n in range(30)])
        categories[name] = {"share": share, "sources": [{"path": str(path)}]}
    mixer = Mixer(data(mix=categories), 0, 1)
    assert sum(mixer.draw(0).text_tokens for _ in range(1200)) == mixer.tokens
    for name, tokens in tokens_by_category(mixer.data.sources, mixer.tallies).items():
        assert 100 * tokens / mixer.tokens == pytest.approx(shares[name][0], abs=1)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("layout", ["list", "jsonl", "one parquet", "four parquets"])
def test_lanes_share_an_epoch_and_resume_at_any_row(tmp_path, layout, lanes):
    rows = [conversation(number, images=0) for number in range(200)]
    if layout == "list":
        reader = ListReader(rows)
    elif layout == "jsonl":
        reader = StreamReader(str(write_jsonl(tmp_path / "rows [1].JSONL", rows)), None, "train")
    else:
        reader = StreamReader(str(write_parquet(tmp_path, rows, 1 if "one" in layout else 4)), None, "train")
    read = [list(islice(reader.read(lane, lanes, 0, {}), 300)) for lane in range(lanes)]
    epoch = [json.loads(row) if layout == "jsonl" else row for lane in read for row, _ in lane[: 200 // lanes]]
    assert epoch != rows and sorted(epoch, key=str) == sorted(rows, key=str)
    for stop in (0, 63, 64, 99, 130, 199):
        resumed = reader.read(lanes - 1, lanes, 0, json.loads(json.dumps(read[-1][stop][1])))
        assert [row for row, _ in islice(resumed, 299 - stop)] == [row for row, _ in read[-1][stop + 1 :]]


def test_steps_are_the_same_with_a_worker_and_after_a_resume(data, tmp_path):
    folder = write_parquet(tmp_path, [conversation(number) for number in range(90)], files=2)
    data = data({"path": str(folder)}, steps=10, schedule={"decay": 0.5})

    def steps(feed, count):
        return [[inputs for inputs, _ in feed.step()] for _ in range(count)]

    first = Feed(data, range(1), 1, pack_tokens=1)
    expected = steps(first, 3)
    resumed = Feed(data, range(1), 1, step=3, states=first.states(), pack_tokens=1, workers=True)
    expected += steps(first, 7)
    torch.testing.assert_close(steps(resumed, 7), expected[3:], rtol=0, atol=0)
    tiles = [{inputs["pixel_values"].shape[1] for inputs in step} for step in expected]
    assert set.union(*tiles[:5]) == {1} and set.union(*tiles[5:]) == {1, 5, 10}
    seen = [number for step in expected for inputs in step for number in numbers(data, inputs["input_ids"])]
    assert len(seen) == len(set(seen)) > 30


def test_bad_rows_are_skipped_and_counted(data, tmp_path):
    models.page().save(tmp_path / "page.PNG")
    (tmp_path / "broken.png").write_bytes(b"no image")
    good = [conversation(number, images=0) | {"images": ["page.PNG"]} for number in range(20)]
    bad = ["{cut", "[]", {"texts": []}, {"texts": [{"user": None}]}, good[0] | {"images": ["broken.png"]}]
    path = write_jsonl(tmp_path / "rows.jsonl", ["\ufeff" + json.dumps(good[0]), "", *bad, *good[1:]])
    mixer = Mixer(data({"path": str(path)}), 0, 1)
    assert {numbers(mixer.data, mixer.draw(0).input_ids)[0] for _ in range(20)} == set(range(20))
    mixer.draw(0)
    assert 5 <= mixer.tallies[0].skipped == mixer.tallies[0].bad <= 7


def test_a_mostly_bad_source_stops_the_run(data, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [conversation(0, images=0), *[{"text": "x"}] * 3])
    feed = Feed(data({"path": str(path)}, tokens_per_step=10**4), range(1), 1, pack_tokens=10**4)
    with pytest.raises(ValueError, match=r"rows.jsonl: \d+ of \d+ rows could not be used \(the last: no field 'texts'"):
        list(feed.step())


def test_held_out_rows_are_never_trained_on(data, tmp_path):
    data = data({"path": str(write_parquet(tmp_path, [conversation(n) for n in range(40)]))}, held_out_rows=100)
    held_out = hold_out(data)
    kept = {numbers(data, row.input_ids)[0] for row in held_out.right}
    mixer = Mixer(replace(data, held_out=held_out.fingerprints), 0, 1)
    assert len(kept) == 4
    assert {numbers(data, mixer.draw(0).input_ids)[0] for _ in range(80)} == set(range(40)) - kept
    for right, wrong in zip(held_out.right, held_out.wrong, strict=True):
        assert torch.equal(right.labels, wrong.labels) and not torch.equal(right.tiles, wrong.tiles)


def test_pdfs_are_labelled_by_their_text_layer(data, tmp_path):
    write_pdf(tmp_path / "deep" / "A.PDF", [prose(1), ""])
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4")
    mixer = Mixer(data(pdfs=str(tmp_path), masking={"rate": 1}), 0, 1)
    for row in (mixer.draw(0) for _ in range(6)):
        runs = mixer.data.encoder.processor.tokenizer.decode(row.input_ids.where(row.labels == -100, row.labels))
        assert all(run in " ".join(prose(1).split()) for run in runs.rpartition(">")[2].splitlines())
    assert mixer.tallies[0].skipped > mixer.tallies[0].bad > 0


def test_rendered_pages_vary_and_show_their_label(data, tmp_path, monkeypatch):
    printed, open_pdf = [], rendering.pdfium.PdfDocument

    def spy(content):
        printed.append(" ".join(open_pdf(content)[0].get_textpage().get_text_range().split()))
        return open_pdf(content)

    monkeypatch.setattr(rendering.pdfium, "PdfDocument", spy)
    passages = [f"Café (漢字) {prose(seed, 40)}" for seed in range(9)]
    pages, texts = zip(*(rendering.render_passages(passages, 200, random.Random(n)) for n in range(12)), strict=True)
    assert list(texts) == printed and all(text.startswith("Café ") and "漢" not in text for text in texts)
    assert len({page.size for page in pages}) > 2 and len(set(map(len, texts))) > 8

    row = {"query": "q", "positive_passages": [{"docid": "1", "title": "Oak", "text": "elm"}], "negative_passages": []}
    Mixer(data({"kind": "passages", "path": str(write_jsonl(tmp_path / "rlhn.jsonl", [row]))}), 0, 1).draw(0)
    assert printed[-1] == "Oak elm"
