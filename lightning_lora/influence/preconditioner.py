"""What every estimator comes down to: a symmetric matrix ``P`` per block, so that a score is ``q^T P x``.

``q`` is a query's gradient and ``x`` is a training row's. A *block* is the part of a gradient that belongs to one
trained matrix.
"""

from typing import Protocol

import torch
from torch import Tensor


class Preconditioner(Protocol):
    """The matrix ``P`` of one block, usually an inverse of its curvature. Gradients have shape ``(rows, out, in)``."""

    def apply(self, gradients: Tensor) -> Tensor:
        """Return ``P g`` for each row, of shape ``(rows, out, in)``. Scores are computed in the result's type."""

    def self_influence(self, gradients: Tensor) -> Tensor:
        """Return ``g^T P g`` for each row, of shape ``(rows,)``."""


class Identity:
    """The preconditioner ``P = I``, under which a score is a plain dot product."""

    def apply(self, gradients: Tensor) -> Tensor:
        return gradients

    def self_influence(self, gradients: Tensor) -> Tensor:
        return torch.linalg.vector_norm(gradients, dim=(1, 2)).square()
