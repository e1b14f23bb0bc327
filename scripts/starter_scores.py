"""Score the starter on real pages that it never saw: mask filling, retrieval, scans, and what compression costs."""

import csv
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from PIL import Image
from torch import Tensor

from ultravbert import Retriever, UltraVBertForMaskedLM
from ultravbert.checkpoints.loading import find_checkpoint, load_model, load_processor
from ultravbert.checkpoints.starter import LONGEST_EDGE
from ultravbert.documents.folders import PDF, find_documents
from ultravbert.documents.pages import Page, list_pages
from ultravbert.retrieval.evaluation import bm25_scores
from ultravbert.retrieval.inputs import PageSource
from ultravbert.retrieval.mask_filling import masked_prompt
from ultravbert.retrieval.metrics import ranking_metrics
from ultravbert.retrieval.retriever import token_pooling
from ultravbert.retrieval.scoring import maxsim, narrow
from ultravbert.retrieval.text_queries import queries_from_pdfs
from ultravbert.search.ranking import fuse
from ultravbert.search.settings import Settings
from ultravbert.search.writing import codec_of
from ultravbert.tiling import Tiling
from ultravbert.training.feature_cache import FeatureCache
from ultravbert.training.page_store import PageStore
from ultravbert.training.rendering import as_scan

PAGES = 200
SENTENCES_PER_PAGE = 2
QUESTIONS = Path(__file__).with_name("starter_questions.csv")


@dataclass(frozen=True)
class Scan:
    page: Page

    def render(self, tiling: Tiling, password: str | None = None) -> Image.Image:
        # About 200 dpi.
        return as_scan(self.page.render(Tiling(2200, split=False)), random.Random(self.page.text()))

    def text(self, password: str | None = None) -> str:
        return ""


def masked_sentences(page: Page, tokenizer: Any) -> Iterator[tuple[str, int]]:
    """Sentences of 8 to 40 words, each with one word of four letters or more hidden. A mask is one token."""
    rng = random.Random(page.text())
    sentences = [each.split() for each in re.split(r"(?<=[a-z)][.?!]) (?=[A-Z])", page.text())]
    sentences = [words for words in sentences if 8 <= len(words) <= 40]
    for words in rng.sample(sentences, min(SENTENCES_PER_PAGE, len(sentences))):
        tokens = tokenizer([f" {word}" for word in words], add_special_tokens=False).input_ids
        places = [n for n, word in enumerate(words) if n and word.isalpha() and len(word) >= 4 and len(tokens[n]) == 1]
        if places:
            place = rng.choice(places)
            yield " ".join([*words[:place], tokenizer.mask_token, *words[place + 1 :]]), tokens[place][0]


@torch.no_grad()
def fill_accuracy(name: str, pages: list[Page], cache_folder: Path, wrong: bool) -> str:
    folder = find_checkpoint(name)
    model = load_model(UltraVBertForMaskedLM, folder).requires_grad_(False)
    processor, cache = load_processor(folder, LONGEST_EDGE), FeatureCache(model.model, cache_folder, model.dtype, 20)
    right = []
    for index, page in enumerate(pages):
        shown = pages[(index + len(pages) // 2) % len(pages)] if wrong else page
        for text, token in masked_sentences(page, processor.tokenizer):
            image = shown.render(processor.image_processor.tiling())
            inputs = processor(image, masked_prompt(processor, text), return_tensors="pt")
            features, is_mask = (
                cache.image_tokens(inputs.pixel_values[0]),
                inputs.input_ids == processor.tokenizer.mask_token_id,
            )
            right.append(
                model(inputs.input_ids, image_hidden_states=features, logits_mask=is_mask).logits.argmax() == token
            )
    return f"{sum(map(bool, right)) / len(right):.1%} of {len(right)}"


def encode(retriever: Retriever, pages: Sequence[PageSource], cache_folder: Path) -> list[Tensor]:
    encoder = retriever.pipeline[0].model.requires_grad_(False)
    store = PageStore(retriever, pages, FeatureCache(encoder, cache_folder, encoder.dtype, 20))
    store.load(range(len(pages)))
    vectors = list(store.vectors(range(len(pages))))
    store.hook.remove()
    return vectors


class Trial:
    """Phrases from the pages and questions about them, with other pages added until there are enough."""

    def __init__(self, pdfs: Path, gathered: Path) -> None:
        collection = queries_from_pdfs(pdfs, per_page=4, seed=0)
        self.own = list_pages(find_documents(pdfs, PDF))
        others = [file for split in ("validation", "distractors") for file in find_documents(gathered / split, PDF)]
        others = [file for file in others if not file.parent.samefile(pdfs)]
        self.pages = [*self.own, *list_pages(others)][: max(PAGES, len(self.own))]
        places = {(page.path.name, str(page.number)): place for place, page in enumerate(self.own)}
        rows = csv.DictReader(QUESTIONS.read_text("utf-8").splitlines())
        questions = {row["query"]: {places[key]: 1} for row in rows if (key := (row["file"], row["page"])) in places}
        self.queries, self.answers = (
            [*collection.answers, *questions],
            [*collection.answers.values(), *questions.values()],
        )
        self.phrases = len(collection.answers)

    def report(self, name: str, scores: Tensor) -> None:
        parts = (slice(self.phrases), slice(self.phrases, None))
        found = [ranking_metrics(scores[part], self.answers[part])["nDCG@5"] for part in parts if self.answers[part]]
        print(f"| {name} | " + " | ".join(f"{value:.3f}" for value in found) + " |", flush=True)


def compression(trial: Trial, queries: list[Tensor], pages: list[Tensor], bm25: Tensor) -> None:
    for width in (256, 128):
        trial.report(
            f"Col, {width} wide", maxsim(*([narrow(each, width) for each in side] for side in (queries, pages)))
        )
    for factor in (2, 4):
        trial.report(f"Col, pooled by {factor}", maxsim(queries, token_pooling(factor).pool(pages)))
    settings = Settings.new("", "", "col", LONGEST_EDGE, pages[0].shape[1])
    codec, pooled = codec_of(settings), token_pooling(max_tokens=settings.max_tokens).pool(pages)
    stored = [codec.decode(codec.encode(narrow(page, settings.width))) for page in pooled]
    visual = maxsim([narrow(query, settings.width) for query in queries], stored)
    trial.report("Col, as an index stores it", visual)
    has_text = np.array([bool(page.text()) for page in trial.pages])
    fused = [fuse(row.numpy(), words.clamp(min=0).numpy(), has_text) for row, words in zip(visual, bm25, strict=True)]
    trial.report("The same, fused with BM25", torch.tensor(np.stack(fused)))


def main(
    pdfs: Path,
    parts: Annotated[list[str], typer.Argument(help="Any of fill, col, bi, scans, int8, parent.")],
    work: Path = Path("starter-work"),
    base: str = "starter-base",
    col: str = "starter-col",
    bi: str = "starter-bi",
) -> None:
    trial, cache, parent = Trial(pdfs, work / "pages"), work / "features", str(work / "parent")
    print(f"{trial.phrases} phrases and {len(trial.queries) - trial.phrases} questions, among {len(trial.pages)} pages")

    def run(name: str, model: str, **options: Any) -> tuple[Retriever, list[Tensor], list[Tensor]]:
        retriever = Retriever.from_pretrained(model, longest_edge=LONGEST_EDGE, **options)
        queries, pages = list(retriever.vectors(trial.queries, "query")), encode(retriever, trial.pages, cache)
        trial.report(name, maxsim(queries, pages))
        return retriever, queries, pages

    if "fill" in parts:
        for wrong in (False, True):
            print(
                f"fill, {'wrong' if wrong else 'right'} page: {fill_accuracy(base, trial.own, cache, wrong)}",
                flush=True,
            )
    if "bi" in parts:
        run("Bi", bi)
    if {"col", "scans", "int8"} & set(parts):
        retriever, queries, pages = run("Col", col)
        others = pages[len(trial.own) :]
        if "col" in parts:
            bm25 = bm25_scores(trial.queries, [page.text() for page in trial.pages])
            assert bm25 is not None
            trial.report("BM25 on the text layer", bm25)
            compression(trial, queries, pages, bm25)
        if "scans" in parts:
            trial.report("Col, scans", maxsim(queries, encode(retriever, list(map(Scan, trial.own)), cache) + others))
        if "int8" in parts:
            quantized = Retriever.from_pretrained(col, device="cpu", precision="int8").encode_document(trial.own)
            trial.report("Col, int8", maxsim(queries, quantized + others))
    if "parent" in parts:
        print(f"fill, the untrained parent: {fill_accuracy(parent, trial.own, cache, False)}", flush=True)
        run("The untrained parent as Col", parent, kind="col")


if __name__ == "__main__":
    typer.run(main)
