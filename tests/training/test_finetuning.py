import itertools
import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import ultravbert
from tests.support import models
from tests.support.documents import prose, write_pdf
from tests.support.processes import BIN, run
from ultravbert.documents.pages import list_pages
from ultravbert.retrieval.inputs import Preprocessor
from ultravbert.tiling import Tiling
from ultravbert.training import contrastive
from ultravbert.training.feature_cache import FeatureCache
from ultravbert.training.page_store import PageStore
from ultravbert.training.pair_batches import GroupedBatches, Pair, PairCollator, mine_negatives
from ultravbert.training.principal_axes import turn_projection
from ultravbert.training.run_folder import AtomicCheckpoints
from ultravbert.training.sources import words_example

KINDS = pytest.mark.parametrize("kind", ["col", "bi"])


@pytest.fixture(scope="module")
def pdfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pdfs")
    write_pdf(folder / "a.pdf", [prose(seed) for seed in range(4)])
    write_pdf(folder / "b.pdf", [prose(4), prose(0)], size=(400, 130))
    write_pdf(folder / "c.pdf", [prose(0)])
    return folder


@pytest.fixture
def store(retrievers, pdfs, tmp_path):
    def make(kind, gigabytes=1):
        retriever = ultravbert.Retriever.from_pretrained(retrievers[kind], precision="float32")
        encoder = retriever.pipeline[0].model.requires_grad_(False)
        encoder.text_model.requires_grad_(True)
        pages = list_pages(sorted(pdfs.iterdir()))
        store = PageStore(retriever, pages, FeatureCache(encoder, tmp_path, torch.float32, gigabytes))
        store.load(range(len(pages)))
        return store

    return make


def collate(store, pairs):
    batch = PairCollator(pairs, store)([{"pair": index} for index in range(len(pairs))])
    sides = [
        {key.removeprefix(side): value for key, value in batch.items() if key.startswith(side)}
        for side in ("query_", "page_")
    ]
    return sides, batch["label"]


@KINDS
def test_from_chance_to_near_perfect(tiny_run, command, tmp_path, kind):
    rng, lines = random.Random(0), ["query,file,page"]
    for words in rng.sample(list(itertools.combinations(range(16), 4)), 40):
        number = sum(word * 16**place for place, word in enumerate(rng.sample(words, 4)))
        [page], [turn] = words_example(number, Tiling(tile_side=48))
        page.save(tmp_path / f"{number}.png")
        orders = rng.sample(list(itertools.permutations(turn.answer.split())), 16)
        lines += [f"zebra {' '.join(order)},{number}.png,1" for order in orders]
    (tmp_path / "q.csv").write_text("\n".join(lines))
    options = ("--epochs", 8, "--batch-size", 64, "--group", 2, "--learning-rate", 3e-3)
    output = command(
        "finetune", "q.csv", "--kind", kind, "--model", tiny_run, "--output", "out", "--precision", "float32", *options
    )
    before, after = map(float, re.search(r"nDCG@5 +before (\S+) +after (\S+)", output).groups())
    assert before < 0.25 and after > 0.9, output
    assert json.loads(command("evaluate", "q.csv", "--model", "out", "--json"))["results"]["model"]["nDCG@5"] > 0.9
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(file.suffix in (".png", ".jpg") or b"zebra" in file.read_bytes() for file in files)


@KINDS
@pytest.mark.parametrize(("widths", "tokens"), [([32], 50), ([32, 8], 50), ([32, 8], 10_000)])
def test_the_cached_loss_gives_the_librarys_uncached_gradient(store, kind, widths, tokens):
    store = store(kind)
    pipeline = store.retriever.pipeline
    features, roles = collate(
        store, [Pair(prose(page, 1)[: 5 + 4 * page], page, frozenset([page])) for page in range(5)]
    )

    def gradient(loss):
        pipeline.zero_grad()
        value = loss([dict(side) for side in features], roles)
        value.backward()
        return torch.cat(
            [value.detach()[None], *(p.grad.flatten() for p in pipeline.parameters() if p.grad is not None)]
        )

    passes = []
    pipeline.register_forward_hook(lambda *_: passes.append(1))
    cached = gradient(contrastive.retrieval_loss(pipeline, 0.05, widths, tokens))
    assert len(passes) == 2 if tokens > 50 else len(passes) > 4
    if kind == "col":
        pipeline.similarity_fn_name = "meanmaxsim"
        plain, matryoshka = MultiVectorMultipleNegativesRankingLoss, contrastive.MultiVectorMatryoshkaLoss
    else:
        plain, matryoshka = MultipleNegativesRankingLoss, contrastive.MatryoshkaLoss
    models.assert_close(
        cached, gradient(matryoshka(pipeline, plain(pipeline, scale=20), widths, [1 / len(widths)] * len(widths)))
    )


def test_a_right_page_is_never_a_negative(store):
    # Page 6 is a copy of page 0.
    pairs = [Pair("a", 0, frozenset([0])), Pair("b", 6, frozenset([6]), (2,)), Pair("c", 1, frozenset([1, 2]))]
    (_, pages), roles = collate(store("col"), pairs)
    assert pages["page_numbers"].tolist() == [6, 2, 1] and roles.tolist() == [[1, 0, 0], [1, 0, 0], [0, 2, 1]]
    scores = torch.tensor([[9.0, 0, 0], [9, 0, 0], [0, 99, 9]])
    assert contrastive.contrastive(scores, roles, 0.1) < 1e-6


@pytest.mark.parametrize("gigabytes", [0, 1])
def test_mined_negatives_are_the_best_wrong_pages(store, gigabytes):
    store = store("col", gigabytes)
    retriever = store.retriever
    [scores] = retriever.similarity(retriever.encode_query("oak"), retriever.encode_document(store.pages))
    [pair] = mine_negatives([Pair("oak", 0, frozenset([0]))], store, 3)
    assert list(pair.negatives) == [page for page in scores.argsort(descending=True).tolist() if page not in (0, 6)][:3]


def test_batches_hold_every_pair_once_and_suit_the_processes():
    batches = GroupedBatches([Pair("", index % 9, frozenset()) for index in range(70)], 16, 4, 0, processes=2)
    first = list(batches)
    assert len(first) == len(batches) == 6 and sorted(index for batch in first for index in batch) == list(range(70))
    batches.set_epoch(1)
    assert list(batches) != first


def test_a_stopped_run_resumes_to_the_same_weights(pdfs, checkpoint, tmp_path, monkeypatch):
    options = {"epochs": 2, "batch_size": 8, "queries_per_page": 6, "hard_negatives": 1, "save_every": 2}
    save = AtomicCheckpoints._save_checkpoint

    def save_and_stop(self, *arguments):
        save(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(AtomicCheckpoints, "_save_checkpoint", save_and_stop)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                ultravbert.finetune(pdfs, checkpoint, tmp_path / "broken", **options)
    assert (tmp_path / "broken.run" / "checkpoint-4").exists()
    resumed, unbroken = (
        ultravbert.finetune(pdfs, checkpoint, tmp_path / name, **options) for name in ("broken", "whole")
    )
    assert resumed[1:] == unbroken[1:]
    for file in ("model.safetensors", "1_Dense/model.safetensors"):
        torch.testing.assert_close(load_file(resumed.folder / file), load_file(unbroken.folder / file), rtol=0, atol=0)


def test_two_processes(pdfs, checkpoint, tmp_path):
    launch = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "ultravbert")
    options = ("--model", checkpoint, "--output", "out", "--batch-size", 8, "--epochs", 1, "--mini-batch-tokens", 100)
    output = run(*launch, "finetune", pdfs, *options, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    assert output.count("Wrote out") == 1
    before, after = (load_file(folder / "model.safetensors") for folder in (checkpoint, tmp_path / "out"))
    moved = {name for name in after if not torch.equal(after[name], before[f"model.{name}"])}
    assert moved == {name for name in after if re.match(r"text_model.*_proj", name)}


def test_turning_the_projection_keeps_the_scores_and_puts_the_most_first(store):
    store = store("col")
    pairs = [Pair(prose(page, 1), page, frozenset([page])) for page in range(5)]

    def measure():
        queries, pages = store.retriever.encode_query([pair.query for pair in pairs]), list(store.vectors(range(5)))
        return store.retriever.similarity(queries, pages), torch.cat(pages)[:, :8].square().sum(dim=1).mean()

    scores, share = measure()
    turn_projection(store, pairs)
    new_scores, new_share = measure()
    models.assert_close(new_scores, scores)
    assert new_share > 2 * share


@KINDS
def test_whitening_spreads_the_pages_apart_and_is_saved(pdfs, checkpoint, tmp_path, kind):
    def likeness(whiten):
        out = tmp_path / str(whiten)
        ultravbert.finetune(pdfs, checkpoint, out, kind, epochs=0.1, held_out=0, whiten=whiten)
        pages = ultravbert.Retriever.from_pretrained(out).vectors(list_pages([pdfs / "a.pdf"]))
        vectors = torch.cat(list(pages)).float()
        return (vectors @ vectors.T).mean()

    assert 1 - likeness(True) > 1.25 * (1 - likeness(False))


def test_a_head_that_cannot_be_whitened_is_refused_before_training(pdfs, retrievers, tmp_path):
    retriever = ultravbert.Retriever.from_pretrained(retrievers["bi"])
    retriever.pipeline[2].activation_function = torch.nn.Tanh()
    retriever.save_pretrained(tmp_path / "tanh")
    with pytest.raises(ValueError, match="not one linear projection"):
        ultravbert.finetune(pdfs, tmp_path / "tanh", tmp_path / "out", "bi", whiten=True)
    assert not list(tmp_path.glob("out.run/checkpoint-*"))


@pytest.mark.parametrize("padding", [0, 3])
def test_the_query_padding_is_saved_and_outlasts_a_change_of_kind(pdfs, checkpoint, tmp_path, padding):
    ultravbert.finetune(pdfs, checkpoint, tmp_path / "out", epochs=0.1, query_padding=padding, held_out=0)
    for kind in ("col", "bi"):
        retriever = ultravbert.Retriever.from_pretrained(tmp_path / "out", kind=kind)
        [ids] = Preprocessor(retriever.pipeline, "query")(["oak"])["input_ids"]
        assert retriever.processor.decode(ids[1:]) == "oak" + "<end_of_utterance>" * padding
