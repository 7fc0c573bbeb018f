"""Putting rows into the form in which a page embeds them: a dictionary with a list for each column."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.core.rows import RowText

MAX_ROWS = 100_000
"""The most rows of the training data that a page holds."""
CHARACTERS_OF_ALL_ROWS = 24_000_000


def choose_rows(priority: NDArray[np.float64]) -> list[int]:
    """Return the ids of the ``MAX_ROWS`` rows of highest priority, in ascending order.

    ``priority`` is indexed by id. It is NaN for an id whose row cannot be read.
    """
    ids = np.flatnonzero(~np.isnan(priority))
    return np.sort(ids[np.argsort(-priority[ids], kind="stable")[:MAX_ROWS]]).tolist()


def text_columns(ids: list[int], texts: Iterable[RowText]) -> dict[str, Any]:
    """Return the columns with the ids, places and texts of some rows. ``names`` has the headings of their ``texts``."""
    files, lines, groups, names, values = [], [], [], [], []
    for text in texts:
        files.append(text.file)
        lines.append(text.line)
        groups.append(text.group)
        names.append(tuple(text.fields))
        values.append(tuple(text.fields.values()))
    return {
        "id": ids,
        "file": dictionary_encode(files),
        "line": lines,
        "group": dictionary_encode(groups),
        "names": dictionary_encode(names),
        "texts": values,
    }


def dictionary_encode(column: Iterable[object]) -> dict[str, Any]:
    """Return a column as its distinct ``values`` and, under ``codes``, each entry's index among them.

    Example:
        >>> dictionary_encode("abba")
        {'values': ['a', 'b'], 'codes': [0, 1, 1, 0]}
    """
    values: dict[object, int] = {}
    codes = [values.setdefault(value, len(values)) for value in column]
    return {"values": list(values), "codes": codes}
