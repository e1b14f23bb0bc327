"""Words and their labels, aligned to tokens for token classification."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from .heads import IGNORED
from .token_rows import NO_WORD, TokenRow


def append_words(text: str, words: Sequence[str]) -> tuple[str, list[int]]:
    """``text`` followed by the words, each after a space, and the position of each of those spaces."""
    spaced = [f" {word}" for word in words]
    return text + "".join(spaced), list(accumulate(map(len, spaced), initial=len(text)))[:-1]


def word_ids(row: TokenRow, starts: list[int]) -> list[int]:
    """The word that each token belongs to, or ``NO_WORD``."""
    # By the token's end: tokenizers differ on whether its start includes the space.
    return [bisect_left(starts, end) - 1 if end else NO_WORD for _, end in row.offsets]


def token_labels(words_of_tokens: list[int], word_labels: Sequence[int]) -> list[int]:
    """Each word's label on its first token, and ``IGNORED`` everywhere else."""
    previous = [NO_WORD, *words_of_tokens]
    return [
        IGNORED if word in (NO_WORD, before) else int(word_labels[word])
        for word, before in zip(words_of_tokens, previous, strict=False)
    ]
