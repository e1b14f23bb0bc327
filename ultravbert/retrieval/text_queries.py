"""Queries that need no labels: a few consecutive words from each page's text layer."""

import random
import re
from pathlib import Path

from ultravbert.documents.folders import PDF, find_documents
from ultravbert.documents.pages import list_pages, page_texts
from ultravbert.documents.text_layer import random_span

from .collection import Collection

_WORDS = range(3, 7)
_CONTENT_WORD = re.compile(r"[^\W\d_]{4}")
_TRIES = 5


def queries_from_pdfs(folder: Path, per_page: int, seed: int) -> Collection:
    """Up to ``per_page`` queries for each page. Words that are on several pages, such as a heading, make none."""
    pages = list_pages(find_documents(folder, PDF))
    texts = [text.split() for text in page_texts(pages)]
    candidates = [_candidates(words, per_page * _TRIES, random.Random(f"{seed}/{words}")) for words in texts]

    found_on: dict[tuple[str, ...], set[int]] = {_key(span): set() for spans in candidates for span in spans}
    for index, words in enumerate(texts):
        lowered = _key(words)
        for length in _WORDS:
            for start in range(len(lowered) - length + 1):
                found_on.get(lowered[start : start + length], set()).add(index)

    collection = Collection(list(pages))
    for index, spans in enumerate(candidates):
        for span in [span for span in spans if found_on[_key(span)] == {index}][:per_page]:
            collection.add(" ".join(span), index)
    if not collection.answers:
        raise ValueError(f"{folder} holds no PDF with a text layer; give a table of query, file and page.")
    return collection


def _key(words: list[str]) -> tuple[str, ...]:
    return tuple(map(str.lower, words))


def _candidates(words: list[str], count: int, rng: random.Random) -> list[list[str]]:
    places = dict.fromkeys(random_span(words, _WORDS[0], _WORDS[-1], rng) for _ in range(count))
    spans = (words[place.start : place.stop] for place in places)
    return [span for span in spans if sum(bool(_CONTENT_WORD.search(word)) for word in span) >= 2]
