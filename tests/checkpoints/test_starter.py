"""The starter, against SmolVLM's real weights."""

import pytest
import torch
import transformers

import ultravbert
from tests.support import models
from tests.support.documents import write_pdf
from tests.support.models import assert_close
from tests.support.processes import EXAMPLE
from ultravbert.checkpoints.assemble import recast_smolvlm
from ultravbert.checkpoints.starter import ADAPTERS, PARENT, PARENT_REVISION
from ultravbert.onednn import has_int8

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def starter():
    folder = ultravbert.starter_checkpoint()
    model = ultravbert.UltraVBertForMaskedLM.from_pretrained(folder, dtype=torch.float32)
    [page] = ultravbert.load_pages(EXAMPLE)
    processor = ultravbert.UltraVBertProcessor.from_pretrained(folder)
    return model, processor(images=page.crop((0, 100, 1800, 900)), size=1024, return_tensors="pt")


@pytest.fixture(scope="module")
def parent():
    return transformers.AutoModelForImageTextToText.from_pretrained(PARENT, revision=PARENT_REVISION, dtype="float32")


@torch.no_grad()
def test_image_features_are_the_parents(starter, parent):
    model, inputs = starter
    features = model.get_image_features(inputs["pixel_values"])
    patches = parent.model.vision_model(models.for_built_in(inputs)["pixel_values"][0]).last_hidden_state
    assert_close(features.last_hidden_state, patches)
    tokens = parent.model.connector(patches).flatten(0, 1)
    assert_close(features.pooler_output[0], 5.90625 * tokens / tokens.square().mean(-1, keepdim=True).sqrt())


@torch.no_grad()
def test_untrained_and_under_a_causal_mask_the_text_stack_and_head_are_the_parents(parent):
    config, tensors, tokenizer = recast_smolvlm(PARENT, PARENT_REVISION)
    model = ultravbert.UltraVBertForMaskedLM.from_pretrained(None, config=config, state_dict=tensors, dtype="float32")
    ids = tokenizer(models.PROSE, return_tensors="pt")["input_ids"]
    original = transformers.PreTrainedTokenizerFast.from_pretrained(PARENT, revision=PARENT_REVISION)
    assert ids[0].tolist() == [1, *original(models.PROSE)["input_ids"]]
    causal = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
    assert_close(model(ids, attention_mask=causal).logits, parent(ids).logits, 0.01)


@torch.no_grad()
def test_the_port_agrees_on_real_weights(starter):
    model, inputs = starter
    folder = ultravbert.starter_checkpoint()
    exact = models.built_in(folder, dtype=torch.float32)(**models.for_built_in(inputs))[0]
    assert_close(model.model(**inputs)[0], exact)
    theirs = models.built_in(folder)(**models.for_built_in(inputs))[0]
    ours = ultravbert.UltraVBertModel.from_pretrained(folder)(**inputs)[0]
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()
    assert ultravbert.UltraVBertForMaskedLM.from_pretrained(folder, dtype="float16")(**inputs).logits.isfinite().all()


@pytest.mark.skipif(not has_int8(), reason="int8 is for x86 CPUs")
@torch.no_grad()
def test_int8_meets_its_bound_on_the_real_tower(starter):
    exact, inputs = starter
    quantized = ultravbert.UltraVBertModel.from_pretrained(ultravbert.starter_checkpoint(), precision="int8")
    tokens = [model.get_image_features(inputs["pixel_values"]).pooler_output[0].float() for model in (exact, quantized)]
    assert 0.998 <= torch.cosine_similarity(*tokens).mean() < 0.9999


# Nothing but the page tells which word stands in a gap.
SENTENCE = "The {} keeps a {} in the {} behind the old station."
FILLINGS = [
    ("doctor", "piano", "garden"),
    ("farmer", "tiger", "kitchen"),
    ("teacher", "bicycle", "tower"),
    ("captain", "mirror", "forest"),
]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    texts = [f"Notes from the village\n\n{SENTENCE.format(*words)}\nNobody knows why." for words in FILLINGS]
    pdf = write_pdf(tmp_path_factory.mktemp("pages") / "notes.pdf", texts, size=(400, 130))
    return list(ultravbert.load_pages(pdf, longest_edge=1024))


@torch.no_grad()
def test_it_fills_masks_from_the_page(starter, pages):
    model, processor = starter[0], ultravbert.UltraVBertProcessor.from_pretrained(ultravbert.starter_checkpoint())
    assert processor.image_processor.size == {"longest_edge": 1536}
    features = [
        model.get_image_features(processor(page, size=1024, return_tensors="pt").pixel_values) for page in pages
    ]

    def correct(shift):
        for index, words in enumerate(FILLINGS):
            for word in words:
                text = "<image>" + SENTENCE.format(*words).replace(word, "<|mask|>")
                ids = processor(pages[0], text, size=1024, return_tensors="pt").input_ids
                shown, is_mask = features[index - shift].pooler_output, ids == processor.tokenizer.mask_token_id
                logits = model(ids, image_hidden_states=shown, logits_mask=is_mask).logits
                yield processor.decode(logits.argmax()) == f" {word}"

    assert sum(correct(0)) >= 9 and sum(correct(1)) <= 1


@pytest.mark.parametrize(("kind", "floor"), [("col", 4), ("bi", 3)])
def test_it_finds_the_page(pages, kind, floor):
    retriever = ultravbert.Retriever.from_pretrained("starter", kind=kind, longest_edge=512)
    queries = retriever.encode_query([f"{who} keeps a {what}" for who, what, _ in FILLINGS])
    found = retriever.similarity(queries, retriever.encode_document(pages)).argmax(dim=1)
    assert (found == torch.arange(4)).sum() >= floor


def test_the_adapters_are_small():
    assert sum(file.stat().st_size for file in ADAPTERS.iterdir()) <= 20e6
