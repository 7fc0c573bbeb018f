"""Matrices that are held as the product of two thin ones, and never multiplied out."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 128


class LowRank(NamedTuple):
    """``left @ right``, of shapes ``(out, rank)`` and ``(rank, in)``. The rank may be 0."""

    left: Tensor
    right: Tensor

    @property
    def rank(self) -> int:
        return len(self.right)

    def scaled(self, factor: float | Tensor) -> "LowRank":
        """By a number, or by one for each row."""
        return LowRank(self.left * (factor[:, None] if isinstance(factor, Tensor) else factor), self.right)

    def first(self, rank: int) -> "LowRank":
        return LowRank(self.left[:, :rank].contiguous(), self.right[:rank].clone())

    def row_scores(self) -> Tensor:
        """Each row's squared norm."""
        return ((self.left @ (self.right @ self.right.T)) * self.left).sum(1)

    def squared_norm(self) -> float:
        """In float64, since it may be that of a small difference."""
        left, right = self.left.double(), self.right.double()
        if self.rank * (len(left) + right.shape[1]) < len(left) * right.shape[1]:
            return max(0.0, float(inner(LowRank(left, right), LowRank(left, right))))
        return sum(float((rows @ right).square().sum()) for rows in left.split(_ROWS_AT_ONCE))


def inner(first: LowRank, second: LowRank) -> Tensor:
    return ((first.left.T @ second.left) * (first.right @ second.right.T)).sum()


def stacked(terms: Iterable[LowRank]) -> LowRank:
    """The sum, whose rank is the sum of the ranks."""
    lefts, rights = zip(*terms, strict=True)
    return LowRank(torch.cat(lefts, 1), torch.cat(rights))


def summed(terms: Iterable[LowRank]) -> LowRank:
    """The exact sum, of at most twice the layer's full rank: a wider stack is folded as the terms come."""
    parts: list[LowRank] = []
    for term in terms:
        parts.append(term)
        if sum(part.rank for part in parts) > 2 * min(len(term.left), term.right.shape[1]):
            parts = [truncated(stacked(parts))[0]]
    return stacked(parts)


def truncated(matrix: LowRank, rank: int | None = None) -> tuple[LowRank, Tensor]:
    """The best approximation of at most this rank, as ``(U S, V^T)``; and all the singular values.

    Directions that are only rounding are left out, and the largest entry of each row of ``V^T`` is positive.
    """
    left, right = matrix
    if not matrix.rank:
        return matrix, left.new_zeros(0)
    # With left = Q1 T1 and right^T = Q2 T2, the SVD is that of T1 T2^T. Neither Q is formed.
    reflectors, scales = torch.geqrf(right.T)
    core = torch.linalg.qr(left, mode="r").R @ reflectors[: len(scales)].triu().T
    _, values, directions = torch.linalg.svd(core, full_matrices=False)
    directions = directions[values > 16 * torch.finfo(values.dtype).eps * values[0]][:rank]
    padded = torch.nn.functional.pad(directions, (0, right.shape[1] - len(scales)))
    basis = torch.ormqr(reflectors, scales, padded.T).T if len(padded) else padded
    basis = (basis * basis.gather(1, basis.abs().argmax(1, keepdim=True)).sign()).contiguous()
    return LowRank(left @ (right @ basis.T), basis), values
