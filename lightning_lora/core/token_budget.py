"""Grouping rows into batches that stay within a number of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def batch_sizes(
    descending_lengths: Sequence[int] | NDArray[np.int64], *, max_rows: int | None = None, max_tokens: int | None = None
) -> NDArray[np.int64]:
    """Return the number of rows in each batch, when rows are taken in order from the longest to the shortest.

    Args:
        descending_lengths: The number of tokens in each row, sorted with the longest first.
        max_rows: The most rows in a batch, if there is a limit.
        max_tokens: The most tokens in a batch, padding included, if there is a limit. A longer row gets its own batch.

    >>> batch_sizes([9, 4, 3, 2, 2, 1], max_tokens=8).tolist()
    [1, 2, 3]
    """
    sizes = []
    start = 0
    while remaining := len(descending_lengths) - start:
        fitting = max(1, max_tokens // int(descending_lengths[start])) if max_tokens else remaining
        sizes.append(min(fitting, max_rows or remaining, remaining))
        start += sizes[-1]
    return np.array(sizes, dtype=np.int64)


def cheapest_batch_sizes(descending_lengths: Sequence[int], *, max_tokens: int, overhead: int) -> list[int]:
    """Return the sizes of consecutive batches that take the least time, if each costs its padded tokens and more.

    Args:
        descending_lengths: The number of tokens in each row, sorted with the longest first.
        max_tokens: The most tokens in a batch, padding included. A longer row gets its own batch.
        overhead: The fixed cost of a batch, as the number of tokens that take as long.

    >>> cheapest_batch_sizes([9, 8, 2, 2, 2], max_tokens=100, overhead=5)
    [2, 3]
    """
    rows = len(descending_lengths)
    # For the rows from each position on, these are the least cost and the size of the first batch that gives it.
    costs = np.zeros(rows + 1, dtype=np.int64)
    first_sizes = [0] * rows
    for start in reversed(range(rows)):
        width = max(1, descending_lengths[start])
        candidates = np.arange(1, min(max(1, max_tokens // width), rows - start) + 1)
        totals = overhead + width * candidates + costs[start + candidates]
        costs[start] = totals.min()
        first_sizes[start] = int(candidates[totals.argmin()])
    sizes = []
    start = 0
    while start < rows:
        sizes.append(first_sizes[start])
        start += sizes[-1]
    return sizes
