"""The order in which a CAT's training batches take its chunk sizes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

ChunkOrder = Literal["mostly_smallest", "cycle", "random"]

_OPENING_SHARE = 0.25


def chunk_size_at(index: int, batches: int, sizes: Sequence[int], order: ChunkOrder) -> int:
    """Return the chunk size of the batch with this index, in a run of this number of batches. ``sizes`` ascend.

    The result depends only on the arguments, so all ranks and resumed runs agree on it.

    ``mostly_smallest`` takes the smallest size for the first quarter of the run. A large chunk is easiest to summarise
    as a bag of tokens, and a model that learns this first is very slow to learn the order within a small chunk. After
    that, every second batch takes the smallest size, whose loss is the highest, and the others take the rest in turn.

    >>> [chunk_size_at(index, 8, [4, 8, 16], "mostly_smallest") for index in range(8)]
    [4, 4, 4, 16, 4, 8, 4, 16]
    """
    if order == "random":
        return sizes[int(np.random.default_rng(index).integers(len(sizes)))]
    if order == "cycle":
        return sizes[index % len(sizes)]
    smallest, *others = sizes
    if index < _OPENING_SHARE * batches or index % 2 == 0 or not others:
        return smallest
    return others[index // 2 % len(others)]
