"""Taking the positions of a batch that a mask marks, and adding up values at those positions for each row."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Positions(NamedTuple):
    """The true entries of a mask. Unlike indexing with the mask itself, using these never makes the host wait.

    Attributes:
        mask: The mask, of shape ``(rows, tokens)``.
        indices: The index of each true entry in the flattened mask, in ascending order.
    """

    mask: Tensor
    indices: Tensor

    @classmethod
    def of(cls, mask: Tensor, count: int) -> Self:
        """Return the positions of a mask that is known to have ``count`` true entries.

        Example:
            >>> Positions.of(torch.tensor([[False, True], [True, True]]), 3).rows.tolist()
            [0, 1, 1]
        """
        true_entries_first = (~mask).flatten().to(torch.uint8).argsort(stable=True)
        return cls(mask, true_entries_first[:count])

    @property
    def rows(self) -> Tensor:
        """The row that each position belongs to."""
        return self.indices // self.mask.shape[1]

    @property
    def counts(self) -> Tensor:
        """The number of positions in each row."""
        return self.mask.sum(1)

    def select(self, values: Tensor) -> Tensor:
        """Return ``values[mask]``, for values of shape ``(rows, tokens, ...)``."""
        return values.flatten(0, 1).index_select(0, self.indices)

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Sum ``values``, one for each position, over each row, in an order that never varies."""
        spread = values.new_zeros(self.mask.numel(), *values.shape[1:]).index_copy_(0, self.indices, values)
        return spread.unflatten(0, self.mask.shape).sum(1)
