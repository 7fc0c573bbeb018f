"""Matrices that are held as the product of two thin factors, and are never multiplied out."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 128


class LowRank(NamedTuple):
    """The matrix ``left @ right``. The factors have the shapes ``(out, rank)`` and ``(rank, in)``; rank may be 0."""

    left: Tensor
    right: Tensor

    @property
    def rank(self) -> int:
        """The inner dimension of the factors."""
        return len(self.right)

    @property
    def full_rank(self) -> int:
        """The highest rank that a matrix of this shape can have."""
        return min(len(self.left), self.right.shape[1])

    def scaled(self, factor: float | Tensor) -> "LowRank":
        """Return the matrix multiplied by a number, or by a tensor with one number for each row."""
        if isinstance(factor, Tensor):
            factor = factor[:, None]
        return LowRank(self.left * factor, self.right)

    def first(self, rank: int) -> "LowRank":
        """Return the first ``rank`` columns of ``left`` and rows of ``right``. Rank 0 gives the zero matrix."""
        return LowRank(self.left[:, :rank].contiguous(), self.right[:rank].clone())

    def squared_row_norms(self) -> Tensor:
        """Return the squared norm of each row of the matrix, with shape ``(out,)``."""
        return ((self.left @ (self.right @ self.right.T)) * self.left).sum(1)

    def squared_norm(self) -> float:
        """Return the squared Frobenius norm. It is computed in float64, as the matrix may be a small difference."""
        matrix = LowRank(self.left.double(), self.right.double())
        rows = len(matrix.left)
        columns = matrix.right.shape[1]
        if self.rank * (rows + columns) < rows * columns:  # The factors are smaller than their product.
            return max(0.0, float(inner_product(matrix, matrix)))
        return sum(float((part @ matrix.right).square().sum()) for part in matrix.left.split(_ROWS_AT_ONCE))


def inner_product(first: LowRank, second: LowRank) -> Tensor:
    """Return the Frobenius inner product of two matrices."""
    return ((first.left.T @ second.left) * (first.right @ second.right.T)).sum()


def stack(terms: Iterable[LowRank]) -> LowRank:
    """Add matrices by concatenating their factors, so that the ranks add up too.

    Example:
        >>> term = LowRank(torch.ones(4, 1), torch.ones(1, 3))
        >>> stack([term, term]).rank
        2
    """
    lefts, rights = zip(*terms, strict=True)
    return LowRank(torch.cat(lefts, 1), torch.cat(rights))


def exact_sum(terms: Iterable[LowRank]) -> LowRank:
    """Add matrices without loss. Whenever the rank passes twice the full rank, an SVD brings it back down."""
    parts: list[LowRank] = []
    for term in terms:
        parts.append(term)
        if sum(part.rank for part in parts) > 2 * term.full_rank:
            total, _ = truncated_svd(stack(parts))
            parts = [total]
    return stack(parts)


def truncated_svd(matrix: LowRank, rank: int | None = None) -> tuple[LowRank, Tensor]:
    """Return the best approximation of at most ``rank``, as the factors ``(U S, V^T)``, and all singular values.

    Directions whose singular values are only rounding error are left out. The sign of each direction is fixed by
    making the largest entry of its row of ``V^T`` positive.
    """
    left, right = matrix
    if not matrix.rank:
        return matrix, left.new_zeros(0)
    # With left = Q1 T1 and right^T = Q2 T2, the singular values are those of T1 T2^T. Neither Q is formed.
    # `geqrf` holds Q2 as Householder reflectors, with T2 in their upper triangle, and `ormqr` multiplies by Q2.
    reflectors, scales = torch.geqrf(right.T)
    core = torch.linalg.qr(left, mode="r").R @ reflectors[: len(scales)].triu().T
    _, values, directions = torch.linalg.svd(core, full_matrices=False)
    rounding_error = 16 * torch.finfo(values.dtype).eps * values[0]
    directions = directions[values > rounding_error][:rank]

    # The rows of V^T are these directions times Q2^T. `ormqr` takes Q2 as square, so they are padded with zeros.
    padded = torch.nn.functional.pad(directions, (0, right.shape[1] - len(scales)))
    basis = torch.ormqr(reflectors, scales, padded.T).T if len(padded) else padded
    largest_entries = basis.gather(1, basis.abs().argmax(1, keepdim=True))
    basis = (basis * largest_entries.sign()).contiguous()
    return LowRank(left @ (right @ basis.T), basis), values
