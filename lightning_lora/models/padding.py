"""Padding lists of token ids into a tensor."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def pad_rows(rows: Sequence[Sequence[int]], value: int, side: str = "right") -> Tensor:
    """Return the rows as one tensor, ``(rows, longest row)``, padded with ``value`` on the left or right.

    >>> pad_rows([[1, 2], [3]], 0, "left").tolist()
    [[1, 2], [0, 3]]
    """
    tensors = [torch.from_numpy(np.array(row, dtype=np.int64)) for row in rows]  # NumPy converts lists faster.
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
