"""The order in which a CAT's training batches take its chunk sizes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

ChunkOrder = Literal["cycle", "random"]


def chunk_size_at(index: int, sizes: Sequence[int], order: ChunkOrder) -> int:
    """Return the chunk size of the run's batch with this index.

    The result depends only on the arguments, so all ranks and resumed runs agree on it.

    >>> [chunk_size_at(index, [4, 8], "cycle") for index in range(3)]
    [4, 8, 4]
    """
    if order == "cycle":
        return sizes[index % len(sizes)]
    return sizes[int(np.random.default_rng(index).integers(len(sizes)))]
