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
