"""A PDF's text layer as plain words, and short runs of them."""

import random
import re
import unicodedata

# PDFium leaves one of these where a word was hyphenated at the end of a line.
_JOINS = re.compile("[\x02\ufffe\N{SOFT HYPHEN}]\\s*")
# The rows of dots in a table of contents, and glyphs that stand for no character.
_NOISE = re.compile(r"(?:\s?\.){4,}|[\x00-\x1f\ue000-\uf8ff\ufffd]")


def clean_text(layer: str) -> str:
    """One line of text, with ligatures spelt out and hyphenated words whole."""
    return " ".join(_NOISE.sub(" ", _JOINS.sub("", unicodedata.normalize("NFKC", layer))).split())


def random_span(words: list[str], shortest: int, longest: int, rng: random.Random) -> range:
    """The places of some consecutive words: all of them, if there are too few."""
    length = min(len(words), rng.randint(shortest, longest))
    start = rng.randint(0, len(words) - length)
    return range(start, start + length)
