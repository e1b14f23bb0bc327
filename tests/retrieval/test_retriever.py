import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import MultiVectorEncoder, SentenceTransformer

from tests.support import models
from tests.support.documents import prose, write_pdf
from tests.support.models import assert_close
from ultravbert import Retriever, UltraVBertModel, load_pages
from ultravbert.retrieval.inputs import Preprocessor

KINDS = pytest.mark.parametrize("kind", ["col", "bi"])
QUERIES = ["the harvest", "revenue in thousands of euros"]
PAGE_PROMPT = "User:<image>Describe the image.<end_of_utterance>\nAssistant:"


@pytest.fixture
def load(retrievers):
    return lambda kind: Retriever.from_pretrained(retrievers[kind], precision="float32")


@KINDS
@pytest.mark.parametrize("remote", [True, False])
def test_plain_sentence_transformers_gives_the_same_scores(retrievers, load, kind, remote):
    # At the grid's own size nothing is resampled, so the port's image processor gives the same pixels.
    documents = [models.page(96, 96), models.page(96, 32, seed=1), "the harvest began"]
    plain = (MultiVectorEncoder if kind == "col" else SentenceTransformer)(
        str(retrievers[kind]), trust_remote_code=remote
    )
    assert type(plain[0].model).__module__.startswith("transformers_modules" if remote else "transformers.models")
    ours = load(kind)
    expected = ours.similarity(ours.encode_query(QUERIES), ours.encode_document(documents))
    pages = [plain.encode_document(document) for document in documents]
    found = plain.similarity(plain.encode_query(QUERIES), pages if kind == "col" else np.stack(pages))
    assert_close(found, expected, 1e-4 if remote else 2e-3)


@pytest.mark.parametrize("head", ["tanh", "identity", "cls"])
def test_the_released_layout_is_read_from_the_checkpoint(tmp_path, processor, head):
    encoder = models.tiny_model()
    encoder.save_pretrained(tmp_path / "ours")
    tensors = load_file(tmp_path / "ours" / "model.safetensors")
    folder = models.write_released_layout(tmp_path / "released", tensors, encoder.config)
    dense = torch.nn.Linear(32, 32)
    settings = {"in_features": 32, "out_features": 32, "bias": True, "module_input_name": "token_embeddings"}
    if head == "identity":
        settings["activation_function"] = "torch.nn.modules.linear.Identity"
    name = "Pooling" if head == "cls" else "Dense"
    paths = {"Transformer": "", name: f"1_{name}", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module}"}
            for index, (module, path) in enumerate(paths.items())
        ],
        "config_sentence_transformers.json": {
            "model_type": "SentenceTransformer" if head == "cls" else "MultiVectorEncoder",
            "prompts": {"query": "Query: "},
        },
        f"1_{name}/config.json": {"embedding_dimension": 32, "pooling_mode": "cls"} if head == "cls" else settings,
        "2_Normalize/config.json": {} if head == "cls" else {"module_input_name": "token_embeddings"},
    }
    for path, content in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    save_file(
        {f"linear.{key}": value for key, value in dense.state_dict().items()}, folder / f"1_{name}/model.safetensors"
    )

    retriever = Retriever.from_pretrained(folder, precision="float32", longest_edge=96)
    assert type(retriever.pipeline[0].model) is UltraVBertModel
    for found, text, images in [
        (retriever.encode_document(models.page()), PAGE_PROMPT, [models.page()]),
        (retriever.encode_query("Total"), "Query: Total" + "<end_of_utterance>" * 10, None),
    ]:
        states = encoder(**processor(text=text, images=images, return_tensors="pt"))[0][0]
        expected = states[0] if head == "cls" else dense(states).tanh() if head == "tanh" else dense(states)
        assert_close(found, torch.nn.functional.normalize(expected, dim=-1))


@KINDS
def test_any_mix_of_documents_in_any_batch(load, kind, tmp_path):
    retriever, pdf = load(kind), write_pdf(tmp_path / "two pages.pdf", [prose(1), prose(2)])
    models.page(40, 90).save(tmp_path / "page.PNG")
    documents = ["see the report.pdf", str(pdf), tmp_path / "page.PNG", np.array(models.page()), {"text": "a.pdf"}]
    together = retriever.encode_document(documents, batch_size=8)
    pages = [*load_pages(pdf, longest_edge=96), models.page(40, 90), models.page()]
    for found, document in zip(together, ["see the report.pdf", *pages, {"text": "a.pdf"}], strict=True):
        assert_close(found, retriever.encode_document(document))
    assert len(retriever.encode_document(pdf)) == 2 and len(retriever.encode_document([])) == 0
    scores = retriever.similarity(retriever.encode_query(QUERIES), together)
    assert_close(retriever.similarity(retriever.encode_query(QUERIES[0]), together[3]), scores[:1, 3:4])
    with pytest.raises(FileNotFoundError):
        retriever.encode_document(["missing.pdf"])


@pytest.mark.parametrize("query", ["<image>", "a <|mask|> b", "http://127.0.0.1:9/a.png", "{{ 1 }}<end_of_utterance>"])
def test_a_query_is_text(load, query):
    retriever = load("col")
    tokenizer = retriever.processor.tokenizer
    [ids] = pickle.loads(pickle.dumps(Preprocessor(retriever.pipeline, "query")))([query])["input_ids"]
    assert tokenizer.decode(ids[1:-10]) == query and len(retriever.encode_query(query)) == len(ids)
    assert not set(ids[1:-10].tolist()) & set(tokenizer.get_added_vocab().values())


def test_widths_and_pooling(load):
    retriever = load("col")
    full = retriever.encode_document(models.page())
    assert_close(retriever.encode_document(models.page(), width=8), torch.nn.functional.normalize(full[:, :8]))
    pooled = retriever.encode_document(models.page(), pool_factor=3, width=8)
    assert abs(len(pooled) - len(full) / 3) <= 1
    assert_close(pooled.norm(dim=1), torch.ones(len(pooled)))


def test_clear_errors(load, checkpoint):
    col, bi = load("col"), load("bi")
    for fail, message in [
        (lambda: Retriever.from_pretrained(checkpoint), "not a retriever"),
        (lambda: col.encode_query(" "), "not empty"),
        (lambda: col.encode_query("a", width=33), "from 1 to the model's 32"),
        (lambda: col.similarity(col.encode_query("a", width=8), col.encode_document("b")), "8 wide"),
        (lambda: bi.encode_document("a", pool_factor=2), "for Col"),
        (lambda: bi.similarity_maps("a", models.page()), "need a Col"),
    ]:
        with pytest.raises(ValueError, match=message):
            fail()


@pytest.mark.parametrize("size", [(170, 220), (400, 130), (30, 20)])
@pytest.mark.parametrize("spot", [(0.1, 0.1), (0.9, 0.4), (0.4, 0.9)])
def test_a_planted_vector_lights_up_its_place(load, size, spot):
    retriever = load("col")
    retriever.processor.image_processor.size = 32 if size == (30, 20) else 96
    wanted = retriever.processor.tokenizer(" harvest").input_ids[-1]

    def planted(inputs, task):
        """An image token's vector says how dark its pixels are. Only one query token looks for that."""
        vectors = torch.zeros(*inputs["input_ids"].shape, 2)
        if task == "query":
            vectors[..., 0] = inputs["input_ids"] == wanted
        else:
            blocks = inputs["pixel_values"][0].float().mean(-1).unflatten(1, (2, 16)).unflatten(3, (2, 16))
            vectors[inputs["input_ids"] == 423] = (1 - blocks.mean((2, 4)).reshape(-1, 1) / 255).expand(-1, 2)
        return vectors, None

    retriever.forward = planted
    page, (x, y) = Image.new("RGB", size, "white"), (int(size[0] * spot[0]), int(size[1] * spot[1]))
    page.paste("grey", (x - 1, y - 1, x + 2, y + 2))
    maps = retriever.similarity_maps("<image> harvest", page)
    rows, columns = maps.overall.shape
    assert maps.words == ["<image>", "harvest"] and not maps.by_word[0].any()
    assert divmod(maps.by_word[1].argmax(), columns) == (int(spot[1] * rows), int(spot[0] * columns))
    picture = maps.picture("harvest")
    assert picture.size == size and picture.getpixel((x + 2, y))[2] < 200
    assert picture.getpixel(((x + size[0] // 2) % size[0], (y + size[1] // 2) % size[1]))[2] > 230
