"""What every estimator comes down to: a symmetric matrix ``P`` per block, so that a score is ``q^T P x``."""

from typing import Protocol

import torch
from torch import Tensor


class Preconditioner(Protocol):
    """One block's ``P``. Gradients have shape ``(rows, out, in)``."""

    def apply(self, gradients: Tensor) -> Tensor:
        """``P g`` for each row, in the precision that products with it need."""

    def self_influence(self, gradients: Tensor) -> Tensor:
        """``g^T P g`` for each row."""


class Identity:
    """``P = I``, the ``dot`` estimator."""

    def apply(self, gradients: Tensor) -> Tensor:
        return gradients

    def self_influence(self, gradients: Tensor) -> Tensor:
        return torch.linalg.vector_norm(gradients, dim=(1, 2)).square()
