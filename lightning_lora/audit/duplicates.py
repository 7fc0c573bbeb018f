"""Finding texts that repeat others, exactly or nearly, in time that grows linearly with their number.

Two texts are *the same* if they differ only in case and spacing. They are *similar* if they share at least 80% of their
*shingles*, which are the runs of four characters that remain once punctuation is taken out.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile

import regex
from rensa import RMinHash, RMinHashLSH

_SHINGLE_LENGTH = 4
_MIN_JACCARD = 0.8
# With these, MinHash proposes 99% of the pairs whose Jaccard similarity is 0.8.
_HASHES = 96
_BANDS = 16
_MAX_CANDIDATES = 20
_MIN_TEXTS_WITH_TEMPLATE = 10
_NOT_A_WORD = regex.compile(r"\W+")  # Unlike `re`, this counts the vowel signs of scripts such as Hindi as letters.


def canonical(text: str) -> str:
    """Return the form that a text has in common with all texts that are the same.

    Example:
        >>> canonical(" Where is  my CARD?")
        'where is my card?'
    """
    return " ".join(text.casefold().split())


def first_equal(keys: Iterable[Hashable]) -> list[int]:
    """Return, for each key, the index of the first key that equals it.

    Example:
        >>> first_equal("abab")
        [0, 1, 0, 1]
    """
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, index) for index, key in enumerate(keys)]


def first_similar(texts: Sequence[str]) -> list[int]:
    """Return, for each text, the index of the first text of its group of similar texts.

    A text joins the earliest group whose first text is similar to it. A start that all texts share is ignored.

    Example:
        >>> first_similar(["Where is my new card?", "Hello", "where is my new card", "Where is my new card now?"])
        [0, 1, 0, 0]
    """
    start = shared_start_length(texts) if len(texts) >= _MIN_TEXTS_WITH_TEMPLATE else 0
    words = [_NOT_A_WORD.sub(" ", text[start:].casefold()).strip() or text for text in texts]
    groups = first_equal(words)
    first_texts = RMinHashLSH(_MIN_JACCARD, _HASHES, _BANDS)
    for index, text in enumerate(words):
        if groups[index] != index:
            groups[index] = groups[groups[index]]
            continue
        shingles = _shingles(text)
        signature = RMinHash(_HASHES, seed=0)
        signature.update(list(shingles))
        candidates = sorted(first_texts.query(signature))[:_MAX_CANDIDATES]
        matches = (other for other in candidates if _jaccard(shingles, _shingles(words[other])) >= _MIN_JACCARD)
        groups[index] = next(matches, index)
        if groups[index] == index:
            first_texts.insert(index, signature)
    return groups


def shared_start_length(sequences: Sequence[Sequence[Hashable]]) -> int:
    """Return the length of the start that all these texts, or lists of tokens, have in common.

    Example:
        >>> shared_start_length(["Q: one", "Q: other"])
        4
    """
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _shingles(text: str) -> set[str]:
    return {text[start : start + _SHINGLE_LENGTH] for start in range(max(1, len(text) - _SHINGLE_LENGTH + 1))}


def _jaccard(first: set[str], second: set[str]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)
