"""Sums that each rank adds to during an update, and that are reduced over the ranks when the update ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.rows import RowLosses


class DistributedSum:
    """A running sum of the given shape, on the CPU.

    Attributes:
        total: The sum over all ranks, up to the last call of :meth:`reduce`.
        pending: What this rank has added since then.
    """

    def __init__(self, *shape: int) -> None:
        self.total = torch.zeros(shape)
        self.pending = torch.zeros(shape)

    def clear_pending(self) -> None:
        """Reset the pending sum to zero.

        The tensor is replaced and not zeroed, because spawned processes inherit the old one in shared memory.
        """
        self.pending = torch.zeros_like(self.pending)

    def reduce(self, ranks: DistributedContext) -> None:
        """Move what is pending on all ranks into the total. All ranks must call this."""
        self.total = self.total + ranks.all_reduce(self.pending)
        self.clear_pending()


class AuxiliaryLoss:
    """A second loss term, which is averaged over other tokens than the main loss.

    The number of those tokens is known only when the update ends, so the term's gradient is kept apart until then. It
    is the gradient of a sum over the tokens, which is large enough for float16 without a loss scale.
    """

    def __init__(self) -> None:
        self._totals: Tensor | None = None  # The summed loss, and the number of targets.
        self._gradients: list[Tensor] = []

    def add(self, losses: RowLosses, parameters: Sequence[Tensor]) -> None:
        """Differentiate a batch's summed loss, and accumulate the gradients, the loss and the number of targets."""
        with torch.autocast(losses.loss.device.type, enabled=False):
            gradients = torch.autograd.grad(losses.loss.sum(), parameters, materialize_grads=True)
        totals = torch.stack([losses.loss.detach().sum(), losses.targets.sum()])
        if self._totals is None:
            self._totals = totals
            self._gradients = list(gradients)
        else:
            self._totals = self._totals + totals
            self._gradients = list(map(torch.add, self._gradients, gradients))

    def apply(self, parameters: Sequence[Tensor], weight: float, ranks: DistributedContext) -> Tensor | None:
        """Add ``weight`` times the gradient of the mean loss to each ``grad``, and return that mean if there is one."""
        if self._totals is None:
            return None
        loss, targets = ranks.all_reduce(self._totals)
        self._totals = None
        for parameter in reversed(parameters):  # Popping frees each gradient as soon as it has been added.
            gradient = ranks.all_reduce(self._gradients.pop()) * (weight / targets.clamp(min=1))
            # The gradient scaler has not seen these gradients, so it cannot skip an update in which they overflow.
            gradient.nan_to_num_(nan=0, posinf=0, neginf=0)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return loss / targets.clamp(min=1)
