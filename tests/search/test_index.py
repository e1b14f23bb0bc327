import json
import os
import shutil
import sys
from dataclasses import astuple

import numpy as np
import pytest
import torch
from lancedb.table import LanceTable

from tests.support import models
from tests.support.documents import prose, write_pdf
from tests.support.processes import ROOT, run
from ultravbert import Index, Retriever
from ultravbert.checkpoints.convert import convert
from ultravbert.documents.pdf import PdfDocument
from ultravbert.retrieval.scoring import maxsim
from ultravbert.search import ranking, settings, store
from ultravbert.search.codes import Codec


def contents(index):
    listed = {file.path.name: file.pages for file in index.files()}
    assert sum(listed.values()) == len(index)
    return listed


def counts(report):
    """Encoded, reused, unchanged, removed."""
    return astuple(report)[:4]


@pytest.mark.parametrize(("bits", "cosine"), [(4, 0.99), (8, 0.999)])
def test_codes_keep_the_vectors(bits, cosine):
    # As in a Matryoshka model, the first dimensions are far the largest.
    codec, vectors = Codec(64, bits, 32, 8), torch.nn.functional.normalize(torch.randn(50, 64) / torch.arange(1, 65))
    stored = codec.encode(vectors)
    assert len(stored) == 128 + 50 * codec.token_bytes
    assert torch.cosine_similarity(codec.decode(stored), vectors).mean() > cosine
    models.assert_close(codec.decode(codec.encode(vectors[:1])), vectors[:1], 1e-3)
    pages, query = [stored, codec.encode(vectors[:7])], torch.randn(3, 64)
    models.assert_close(codec.score(query, pages), maxsim([query], list(map(codec.decode, pages)))[0])


def test_a_sketch_keeps_the_few_words_of_a_nearly_blank_page():
    blank, *words = torch.eye(16)[:4]
    page = torch.nn.functional.normalize(torch.stack([blank] * 200 + words) + 0.01 * torch.randn(203, 16))
    for tokens in (page, page[-4:], torch.stack([blank] * 9 + words)):
        sketch = torch.tensor(Codec(16, 8, 16, 5).sketch(tokens)).float()
        assert (maxsim([word[None] for word in words], [sketch]) > 0.99).all()


@pytest.mark.parametrize("kind", ["col", "bi"])
def test_visual_scores_are_the_retrievers(tmp_path, docs, retrievers, kind):
    index = Index(tmp_path / "index", retrievers[kind], precision="float32")
    assert counts(index.update([docs, docs / "a.pdf"])) == (2, 0, 0, 0)
    retriever, hits = index.retriever, index.search("the harvest", mode="visual")
    pages = retriever.encode_document([index.page(hit.file, hit.page) for hit in hits])
    exact = retriever.similarity(retriever.encode_query("the harvest"), pages)[0]
    assert len(hits) == 5 and hits == sorted(hits, key=lambda hit: -hit.score)
    models.assert_close(torch.tensor([hit.score for hit in hits]), exact, 0.01)


def test_text_and_hybrid(index, docs):
    assert [hit[:2] for hit in index.search("HARVEST", mode="text")] == [(docs / "a.pdf", 2)]
    assert next(hit for hit in index.search("revenue") if hit.page == 1).file.name == "b.PDF"
    assert [hit[:2] for hit in index.search("zebra")] == [hit[:2] for hit in index.search("zebra", mode="visual")]
    for query in ['"revenue', "revenue' OR 1=1 --", "text:revenue AND (", "<image> revenue", "-revenue"]:
        assert index.search(query, mode="text")[0].file.name == "b.PDF" and len(index.search(query)) == 5
    assert index.search("?!", mode="text") == []


def test_a_scan_is_not_ranked_down_for_having_no_text():
    assert ranking.fuse(np.array([5.0]), np.array([2.0]), np.array([True])) == [1]
    scores = ranking.fuse(np.array([5.0, 9, 8, 1]), np.array([4.0, 0, 0, 0]), np.array([True, False, True, True]))
    assert scores.tolist() == [0.75, 1, 0.4375, 0]


def test_updates_do_only_what_changed(index, docs, monkeypatch):
    before = index.search("oak", mode="visual")
    with monkeypatch.context() as patch:
        patch.setattr(Retriever, "vectors", None)
        assert counts(index.update(docs)) == (0, 0, 2, 0)
        (docs / "deep").rename(docs / "moved")
        os.utime(docs / "a.pdf", (1, 1))
        assert counts(index.update(docs)) == (0, 2, 0, 1)
    assert [hit.score for hit in index.search("oak", mode="visual")] == pytest.approx([hit.score for hit in before])
    assert index.search("revenue", mode="text")[0].file == docs / "moved" / "b.PDF"

    write_pdf(docs / "a.pdf", ["Zebra"])
    models.page().save(docs / "moved" / "c.png")
    (docs / "moved" / "b.PDF").unlink()
    assert counts(index.update(docs)) == (2, 0, 0, 1) and contents(index) == {"a.pdf": 1, "c.png": 1}
    assert index.search("zebra", mode="text") and not index.search("harvest", mode="text")


@pytest.mark.parametrize("commit_pages", [1, 1000])
def test_files_that_swap_names(index, docs, monkeypatch, commit_pages):
    monkeypatch.setattr("ultravbert.search.writing._COMMIT_PAGES", commit_pages)
    first, second = docs / "a.pdf", docs / "deep" / "b.PDF"
    first.rename(docs / "spare")
    second.rename(first)
    (docs / "spare").rename(second)
    index.update(docs)
    assert contents(index) == {"a.pdf": 2, "b.PDF": 3} and index.search("revenue", mode="text")[0].file == first


def test_a_missing_or_unmounted_folder_deletes_nothing(index, docs, tmp_path):
    (docs / "deep" / "b.PDF").unlink()
    assert index.update(docs).out_of_reach == [docs / "deep" / "b.PDF"]
    shutil.rmtree(docs)
    assert list(index.update(docs).failures) == [docs]
    docs.mkdir()
    assert len(index.update(docs).out_of_reach) == 2
    assert counts(index.update(tmp_path / "elsewhere", prune=True)) == (0, 0, 0, 0) and len(index) == 5
    docs.rmdir()
    report = index.update(docs, prune=True)
    assert report.removed == 2 and not report.failures
    with pytest.raises(ValueError, match="is empty"):
        index.search("oak")


def test_a_page_that_fails_late_leaves_out_its_file_alone(tmp_path, docs, retrievers, monkeypatch):
    write_pdf(docs / "0.pdf", [prose(number) for number in range(70)])
    render = PdfDocument.render

    def failing(self, index, size):
        if self.path.name == "a.pdf" and index == 0:
            raise ValueError(f"{self.path}: the PDF is damaged.")
        return render(self, index, size)

    monkeypatch.setattr(PdfDocument, "render", failing)
    index = Index(tmp_path / "index", retrievers["col"])
    assert index.update(docs).failures == {docs / "a.pdf": "the PDF is damaged"}
    assert contents(index) == {"0.pdf": 70, "b.PDF": 2}


def test_the_commands(command, retrievers, tmp_path, capsys):
    names = ['it\'s "x" 100%.pdf', "отчёт 報告.pdf", "line\nbreak\x1b[2J.pdf", os.fsdecode(b"caf\xe9.pdf")]
    for number, name in enumerate(names):
        write_pdf(tmp_path / "draft.pdf", [prose(number), f"word{'s' * number}x"]).rename(tmp_path / name)
    (tmp_path / "broken.png").write_text("no")
    with pytest.raises(SystemExit, match="1"):
        command("index", ".", "--index", "my index", "--model", retrievers["col"])
    output = capsys.readouterr()
    assert "4 encoded" in output.out and "index: 8" in output.out and "broken.png: the file is empty, dam" in output.err

    for number, name in enumerate(names):
        [hit] = json.loads(command("search", f"word{'s' * number}x", "--index", "my index", "--json", "--mode", "text"))
        assert list(hit) == ["file", "page", "score"] and (hit["file"], hit["page"]) == (str(tmp_path / name), 2)
    lines = command("search", "oak", "--index", "my index", "--top", 8, "--heatmaps", "maps").splitlines()
    assert len(lines) == len(list(tmp_path.glob("maps/*.png"))) == 8 and all(map(str.isprintable, lines))
    for arguments, message in [
        (["search", " ", "--index", "my index"], "The query is empty"),
        (["search", "oak", "--index", "none"], "There is no index at none"),
        (["search", "oak", "--index", "my index", "--model", retrievers["bi"]], "vectors of another model"),
        (["index", "maps", "--index", "my index", "--longest-edge", 64], "holds pages at 96 px"),
        (["index", "my index", "--index", "none"], "Found no PDF or image"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(*arguments)
    assert not (tmp_path / "none").exists()


def test_a_converted_model_is_the_same_model(index, retrievers, tmp_path):
    convert(retrievers["col"], tmp_path / "copy")
    assert Index(tmp_path / "index", tmp_path / "copy", precision="float32").search("oak") == index.search("oak")


def test_candidates_come_from_the_engines_clusters(tmp_path, retrievers, monkeypatch):
    monkeypatch.setattr(store, "_PAGES_BEFORE_CLUSTERING", 20)
    monkeypatch.setattr(store, "_PARTITION_TOKENS", 128)
    index = Index(tmp_path / "index", retrievers["col"], longest_edge=64)
    (tmp_path / "docs").mkdir()
    extended, optimize = [], LanceTable.optimize

    def watched_optimize(table, **options):
        extended.append({each.name for each in table.list_indices()} - {"text_idx"})
        optimize(table, **options)

    monkeypatch.setattr(LanceTable, "optimize", watched_optimize)
    for count, name in ((30, "sketch_30"), (40, "sketch_30"), (90, "sketch_90")):
        for seed in range(count):
            models.page(48, 48, seed).save(tmp_path / "docs" / f"{seed}.png")
        index.update(tmp_path / "docs")
        assert {each.name for each in index.store.table.list_indices()} == {name, "text_idx"}
        wanted = tmp_path / "docs" / f"{count - 1}.png"
        [vectors] = index.retriever.encode_document(wanted)
        assert ranking.by_vectors(index.store, vectors, 1, candidates=8)[0].file == wanted
    # More candidates come from more clusters.
    monkeypatch.setattr(store, "_FEWEST_PROBES", 1)
    monkeypatch.setattr(store, "_CANDIDATES_A_PROBE", 10_000)
    tokens = vectors[:, None, : index.settings.sketch_width].float().numpy()
    few, many = (min(len(index.store.nearest(each, count, ["id"])) for each in tokens) for count in (10**4, 10**6))
    assert few < many == 90
    # Clusters that are about to be replaced get no more pages.
    assert extended == [set(), {"sketch_30"}, set()]
    with pytest.raises(ValueError, match="candidates is from 1"):
        index.search("oak", candidates=0)


def test_an_index_of_format_1_opens(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    for kind in ("col", "bi"):
        index = Index(stored / kind)
        assert contents(index) == {"report.pdf": 3} and index.search("harvest", mode="text")[0].page == 2
        hits = ranking.by_vectors(index.store, torch.tensor(expected[kind]["query"]), 3)
        assert [[hit.page, pytest.approx(hit.score, abs=1e-4)] for hit in hits] == expected[kind]["hits"]


def test_a_newer_format_is_refused(index, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "FORMAT", 0)
    with pytest.raises(ValueError, match="from a newer UltraVBERT"):
        len(Index(tmp_path / "index"))


def test_the_qdrant_example(docs, retrievers, tmp_path):
    example = ROOT / "examples" / "qdrant_search.py"
    output = run(
        sys.executable, example, docs / "a.pdf", "oak", "--model", retrievers["col"], "--width", 16, cwd=tmp_path
    )
    retriever = Retriever.from_pretrained(retrievers["col"])
    [scores] = retriever.similarity(
        retriever.encode_query("oak", width=16), retriever.encode_document(docs / "a.pdf", width=16)
    )
    found = {int(line.split()[-1]): float(line.split()[0]) for line in output.stdout.splitlines()}
    assert [found[page] for page in (1, 2, 3)] == pytest.approx(scores.tolist(), abs=0.01)
