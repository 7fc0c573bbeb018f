"""Sums that each rank adds to during an update, and that the ranks pool when it ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.rows import RowLosses


class Tally:
    """``total`` is that of all ranks up to the last update, and ``pending`` this rank's since."""

    def __init__(self, *shape: int) -> None:
        self.total, self.pending = torch.zeros(shape), torch.zeros(shape)

    def restart(self) -> None:
        """With a tensor of this process's own: spawned processes are handed one in shared memory."""
        self.pending = torch.zeros_like(self.pending)

    def pool(self, ranks: DistributedContext) -> None:
        self.total, self.pending = self.total + ranks.all_reduce(self.pending), torch.zeros_like(self.pending)


class SecondLoss:
    """A term whose gradient is kept apart until the update, since it is a mean over targets of its own.

    The gradient of a sum over targets is large enough for float16 without a loss scale.
    """

    def __init__(self) -> None:
        self._totals: Tensor | None = None
        self._gradients: list[Tensor] = []

    def add(self, losses: RowLosses, parameters: Sequence[Tensor]) -> None:
        with torch.autocast(losses.loss.device.type, enabled=False):
            found = torch.autograd.grad(losses.loss.sum(), parameters, materialize_grads=True)
        totals = torch.stack([losses.loss.detach().sum(), losses.targets.sum()])
        if self._totals is None:
            self._totals, self._gradients = totals, list(found)
        else:
            self._totals, self._gradients = self._totals + totals, list(map(torch.add, self._gradients, found))

    def apply(self, parameters: Sequence[Tensor], weight: float, ranks: DistributedContext) -> Tensor | None:
        """Add ``weight`` times the mean's gradient to the parameters', and give that mean."""
        if self._totals is None:
            return None
        (loss, targets), self._totals = ranks.all_reduce(self._totals), None
        for parameter in reversed(parameters):
            gradient = ranks.all_reduce(self._gradients.pop()) * (weight / targets.clamp(min=1))
            gradient.nan_to_num_(0, 0, 0)  # A float16 overflow, which the gradient scaler has not seen.
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return loss / targets.clamp(min=1)
