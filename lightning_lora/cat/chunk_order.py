"""The order in which a CAT's training batches take its chunk sizes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

ChunkOrder = Literal["smallest_first", "cycle", "random"]

_SHARE_AT_SMALLEST = 0.25


def chunk_size_at(index: int, batches: int, sizes: Sequence[int], order: ChunkOrder) -> int:
    """Return the chunk size of the batch with this index, in a run of this number of batches.

    The result depends only on the arguments, so all ranks and resumed runs agree on it.

    ``smallest_first`` cycles only after the first quarter of the run. A large chunk is easiest to summarise as a bag of
    tokens, and a model that learns this first is very slow to learn which token of a small chunk follows which.

    >>> [chunk_size_at(index, 8, [4, 8], "smallest_first") for index in range(8)]
    [4, 4, 4, 8, 4, 8, 4, 8]
    """
    if order == "random":
        return sizes[int(np.random.default_rng(index).integers(len(sizes)))]
    if order == "smallest_first" and index < _SHARE_AT_SMALLEST * batches:
        return min(sizes)
    return sizes[index % len(sizes)]
