"""Grouping rows whose texts are nearly the same, so that the report can fold them together."""

import re
from collections.abc import Mapping, Sequence

# Thai, Lao, Japanese and Chinese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")

_WordsByField = Mapping[str, frozenset[str]]


def group_near_duplicates(rows: Sequence[Mapping[str, str]], threshold: float = 0.6) -> list[list[int]]:
    """Return the positions of ``rows`` in groups of near-duplicates, in their order. A row with no text stays alone.

    A row joins the first group whose first row is like it in every field: the Jaccard similarity of their words is at
    least ``threshold``. So neither a stock reply nor a shared prompt is enough to join two rows.

    Example:
        >>> group_near_duplicates([{"text": "where is my card"}, {"text": "hello"}, {"text": "where is my new card"}])
        [[0, 2], [1]]
    """
    words = [{name: frozenset(_WORD.findall(text.casefold())) for name, text in row.items()} for row in rows]
    groups: list[list[int]] = []
    for position, row in enumerate(words):
        has_text = any(row.values())
        similar_groups = (group for group in groups if _are_near_duplicates(words[group[0]], row, threshold))
        group = next(similar_groups, None) if has_text else None
        if group is None:
            groups.append([position])
        else:
            group.append(position)
    return groups


def _are_near_duplicates(first: _WordsByField, second: _WordsByField, threshold: float) -> bool:
    if first.keys() != second.keys():
        return False
    for name, words in first.items():
        shared = len(words & second[name])
        if shared < threshold * (len(words) + len(second[name]) - shared):
            return False
    return True
