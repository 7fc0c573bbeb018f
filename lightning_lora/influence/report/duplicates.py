"""Rows that say nearly the same."""

import re
from collections.abc import Mapping, Sequence

# Thai, Lao, Japanese and Chinese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")


def group_near_duplicates(rows: Sequence[Mapping[str, str]], threshold: float = 0.6) -> list[list[int]]:
    """Group the positions of ``rows``, keeping their order. A row with no text stays alone.

    A row joins the first group whose first row is like it in every field: the Jaccard similarity of their words is at
    least ``threshold``. So neither a stock reply nor a shared prompt is enough to join two rows.
    """
    words = [{name: frozenset(_WORD.findall(text.casefold())) for name, text in row.items()} for row in rows]
    groups: list[list[int]] = []
    for position, row in enumerate(words):
        for group in groups if any(row.values()) else ():
            first = words[group[0]]
            if first.keys() == row.keys() and all(_is_alike(first[name], row[name], threshold) for name in row):
                group.append(position)
                break
        else:
            groups.append([position])
    return groups


def _is_alike(one: frozenset[str], other: frozenset[str], threshold: float) -> bool:
    shared = len(one & other)
    return shared >= threshold * (len(one) + len(other) - shared)
