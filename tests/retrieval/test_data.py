import json
import sys

import datasets
import mteb
import pytest
from mteb.abstasks import AbsTaskRetrieval

from tests.support import models
from tests.support.documents import prose, write_pdf
from tests.support.processes import hub_variables, run
from tests.support.training import png
from ultravbert import Retriever
from ultravbert.retrieval.collection import Collection
from ultravbert.retrieval.data import load_collection
from ultravbert.retrieval.evaluation import evaluate
from ultravbert.retrieval.mteb_model import MtebModel

CLEAN = 'query,file,page\n"café, prices",docs/a.pdf,2\nharvest,docs/a.pdf,3\nharvest,b.png,\n'
ANSWERS = {"café, prices": {1: 1}, "harvest": {2: 1, 3: 1}}


@pytest.fixture
def folder(tmp_path):
    write_pdf(tmp_path / "docs" / "a.pdf", [f"The common heading of every page\n{prose(seed)}" for seed in range(3)])
    models.page().save(tmp_path / "b.png")
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r").replace("docs/", "docs\\").encode(),
        "sep=;\nMy queries\n\n Page ;FILE;Query;Note\n"
        "2,0;docs/a.pdf;café, prices\n;;;\n3;docs/a.pdf;harvest;x\n1;b.png;harvest".encode(),
        "query\tfile\tpage\ncafé, prices\tdocs/a.pdf\t2.0\nharvest \tdocs/a.pdf\t3\nharvest\tb.png\t1\n\n".encode(),
    ],
)
def test_a_table_as_spreadsheets_save_it(folder, content):
    (folder / "q.CSV").write_bytes(content)
    collection = load_collection(folder / "q.CSV")
    assert collection.answers == ANSWERS and len(collection.pages) == 4


def test_jsonl_and_parquet(folder):
    rows = [("café, prices", "docs/a.pdf", 2), ("harvest", "docs/a.pdf", 3), ("harvest", "b.png", None)]
    rows = [dict(zip(("query", "file", "page"), row, strict=True)) for row in rows]
    (folder / "q.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    datasets.Dataset.from_list(rows).to_parquet(folder / "q.parquet")
    assert load_collection(folder / "q.jsonl").answers == load_collection(folder / "q.parquet").answers == ANSWERS


def test_bad_rows_are_named_by_line_before_any_model_is_loaded(folder, command):
    (folder / "q.csv").write_text(
        'title\nquery,file,page\n"two\nlines",b.png,1\n\nx,gone.pdf,1\ny,docs/a.pdf,4\n,b.png,1'
    )
    message = "line 6: gone.pdf: No such file or directory; line 7: docs/a.pdf has no page 4.*; line 8: it has no query"
    with pytest.raises(SystemExit, match=message):
        command("finetune", "q.csv", "--model", "unreachable", "--output", "out")
    assert not list(folder.glob("out*"))


def test_text_layer_queries_have_one_answer(folder):
    collection = load_collection(folder / "docs", queries_per_page=20)
    assert len(collection.answers) > 40
    for query, answers in collection.answers.items():
        assert [index for index, page in enumerate(collection.pages) if query in page.text()] == list(answers)


def images(count):
    return [png(models.page(seed=seed)) for seed in range(count)]


def write(path, columns):
    rows = datasets.Dataset.from_dict(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    (rows.cast_column("image", datasets.Image()) if "image" in columns else rows).to_parquet(path)


def test_the_beir_layout(tmp_path, retrievers, command):
    write(tmp_path / "v" / "corpus" / "test-0.parquet", {"corpus-id": [7, 5, 9], "image": images(3)})
    write(tmp_path / "v" / "queries" / "test-0.parquet", {"query-id": [1, 2, 3], "query": ["a", "b", "c"]})
    grades = {"query-id": [1, 1, 2, 3], "corpus-id": [9, 7, 5, 5], "score": [2.0, 1.0, 1.0, 0.0]}
    write(tmp_path / "v" / "qrels" / "test-0.parquet", grades)
    assert load_collection(tmp_path / "v").answers == {"a": {2: 2, 0: 1}, "b": {1: 1}}
    report = json.loads(command("evaluate", "v", "--model", retrievers["col"], "--json", "--width", 16))
    assert list(report["results"]) == ["model"] and report["results"]["model"]["Recall@5"] == 1
    assert {"pages": 3, "queries": 2, "width": 16, "longest_edge": 96}.items() <= report["settings"].items()


def test_rows_that_repeat_an_image_share_a_page(tmp_path):
    first, second, third = images(3)
    columns = {"query": ["a", "b", "c", None], "image": [first, second, first, third]}
    write(tmp_path / "set" / "data" / "train-0.parquet", columns)
    collection = load_collection(tmp_path / "set")
    assert collection.answers == {"a": {0: 1}, "b": {1: 1}, "c": {0: 1}}
    assert collection.pages[2].render(None).tobytes() == models.page(seed=2).tobytes()


def test_bm25_is_a_row_of_the_report(folder, retrievers, command):
    assert "bm25        1.000" in command("evaluate", "docs", "--model", retrievers["bi"])


@pytest.mark.parametrize("kind", ["col", "bi"])
def test_mteb_agrees(retrievers, kind):
    pages, queries = [models.page(seed=seed) for seed in range(8)], ["harvest", "Total", "six weeks"]

    class Local(AbsTaskRetrieval):
        metadata = mteb.get_task("VidoreArxivQARetrieval").metadata.model_copy(update={"name": "Local"})

        def load_data(self, **_):
            split = {
                "corpus": datasets.Dataset.from_dict({"id": list("abcdefgh"), "image": pages}),
                "queries": datasets.Dataset.from_dict({"id": list("xyz"), "text": queries}),
                "relevant_docs": {"x": {"a": 1}, "y": {"b": 1}, "z": {"c": 1}},
                "top_ranked": None,
            }
            self.dataset, self.data_loaded = {"default": {"test": split}}, True

    retriever = Retriever.from_pretrained(retrievers[kind])
    [result] = mteb.evaluate(MtebModel(retriever, "tests/tiny"), Local(), cache=None, co2_tracker=False).task_results
    stored = [type("Held", (), {"render": lambda *_, page=page: page, "text": lambda _: ""})() for page in pages]
    ours = evaluate(retriever, Collection(stored, {query: {index: 1} for index, query in enumerate(queries)}))
    assert result.scores["test"][0]["ndcg_at_10"] == pytest.approx(ours["model"]["nDCG@10"], abs=1e-4)


def test_a_pushed_retriever_is_whole(retrievers, hub, tmp_path):
    code = f"import ultravbert; ultravbert.Retriever.from_pretrained({str(retrievers['col'])!r}).push_to_hub('me/col')"
    run(sys.executable, "-c", code, cwd=tmp_path, **hub_variables(hub, tmp_path))
    assert {"modules.json", "1_Dense/model.safetensors", "modeling_ultravbert.py"} <= hub.repos["me/col"].keys()
    assert b'MultiVectorEncoder("me/col"' in hub.repos["me/col"]["README.md"]
