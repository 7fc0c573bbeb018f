"""Inverses of one block's damped empirical Fisher matrix, ``H = X^T X / n + damping * I``.

``X`` holds the ``n`` flattened training gradients, of ``d`` values each. All three inverses have the form
``shift * I + B^T core B``, where ``B`` is ``X`` or a square root of ``X^T X``, so that nothing larger than
``min(n, d)`` squared is formed. The two terms nearly cancel, which is why the arithmetic is in float64.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShiftedLowRank:
    """``shift * I + basis^T core basis``. A one-dimensional ``core`` is a diagonal.

    ``basis`` can be as large as all the training gradients, so it waits where it is, in the type that it has.
    """

    shift: float
    basis: Tensor
    core: Tensor

    def apply(self, gradients: Tensor) -> Tensor:
        flat = gradients.flatten(1).double()
        basis = self.basis.to(flat)
        return (self.shift * flat + self._times_core(flat @ basis.T) @ basis).view(gradients.shape)

    def self_influence(self, gradients: Tensor) -> Tensor:
        flat = gradients.flatten(1).double()
        overlaps = flat @ self.basis.to(flat).T
        return self.shift * flat.square().sum(1) + (self._times_core(overlaps) * overlaps).sum(1)

    def _times_core(self, overlaps: Tensor) -> Tensor:
        return overlaps * self.core if self.core.ndim == 1 else overlaps @ self.core


@dataclass(frozen=True)
class LiSSA(ShiftedLowRank):
    """An approximate inverse ``P``, with its ``error``, ``I - H P``."""

    error: ShiftedLowRank

    def residual(self, gradients: Tensor) -> float:
        """The largest ``|g - H P g| / |g|`` among these rows."""
        errors, sizes = (rows.flatten(1).double().norm(dim=1) for rows in (self.error.apply(gradients), gradients))
        return max((errors / sizes).nan_to_num().tolist(), default=0.0)


def fit_datainf(rows: Tensor, damping: float, device: torch.device) -> ShiftedLowRank:
    """DataInf (Kwon et al., arXiv 2310.00902): the mean over rows of ``(x x^T + damping * I)^-1``."""
    squared_norms = rows.to(device, torch.float64).square().sum(1)
    return ShiftedLowRank(1 / damping, rows, -1 / (len(rows) * damping * (damping + squared_norms)))


def fit_exact(rows: Tensor, damping: float, device: torch.device) -> ShiftedLowRank:
    """``H^-1``, by the Woodbury identity (Koh and Liang, arXiv 1703.04730, for its use)."""
    basis, gram = _smallest_root(rows, device)
    gram.diagonal().add_(len(rows) * damping)
    return ShiftedLowRank(1 / damping, basis, -torch.cholesky_inverse(torch.linalg.cholesky(gram)) / damping)


def fit_lissa(rows: Tensor, damping: float, device: torch.device, max_steps: int, tolerance: float) -> LiSSA:
    """LiSSA (Agarwal et al., arXiv 1602.03943): ``h <- q + h - H h / c`` from ``h = 0``, giving ``h / c``.

    With ``A = I - H / c``, ``t`` steps give ``S_t q``, where ``S_t = I + A + ... + A^(t-1)``. Convergence takes about
    ``c / damping`` steps, often a million, so they are taken by doubling: ``S_2t = S_t + A^t S_t``. The result is
    that of the plain recursion, for about ``log t`` products.
    """
    basis, gram = _smallest_root(rows, device)
    scale = 1.1 * _largest_eigenvalue(gram) / len(rows) + damping
    # No direction converges more slowly than one that the rows do not span.
    enough = math.log(tolerance) / math.log1p(-min(damping / scale, 0.5))
    steps = min(max_steps, 2 ** math.ceil(math.log2(max(enough, 1))))

    def times(left: ShiftedLowRank, right: ShiftedLowRank, plus: ShiftedLowRank) -> ShiftedLowRank:
        core = left.shift * right.core + right.shift * left.core + left.core @ gram @ right.core
        return ShiftedLowRank(left.shift * right.shift + plus.shift, basis, core + plus.core)

    zero, one = (ShiftedLowRank(shift, basis, torch.zeros_like(gram)) for shift in (0.0, 1.0))
    identity = torch.eye(len(gram), dtype=gram.dtype, device=device)
    step = ShiftedLowRank(1 - damping / scale, basis, -identity / (len(rows) * scale))
    series, power = one, step
    for bit in f"{steps:b}"[1:]:
        series, power = times(power, series, plus=series), times(power, power, plus=zero)
        if bit == "1":
            series, power = times(step, series, plus=one), times(step, power, plus=zero)
    return LiSSA(series.shift / scale, basis, series.core / scale, error=power)


def _smallest_root(rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """``B`` of ``min(n, d)`` rows with ``B^T B = X^T X``, and ``B B^T``."""
    root = rows.to(device, torch.float64)
    if len(rows) > rows.shape[1]:
        rows = root = torch.linalg.qr(root, mode="r").R
    return rows, root @ root.T


def _largest_eigenvalue(matrix: Tensor, steps: int = 100) -> float:
    """By power iteration, for a positive semi-definite matrix that is not zero."""
    vector = torch.randn(len(matrix), generator=torch.Generator().manual_seed(0), dtype=matrix.dtype).to(matrix.device)
    for _ in range(steps):
        vector = matrix @ (vector / vector.norm())
    return float(vector.norm())
