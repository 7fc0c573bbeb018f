"""Estimators that invert each block's damped empirical Fisher matrix, ``H = X^T X / n + damping * I``.

``X`` holds the ``n`` flattened training gradients, of ``d`` values each. All three inverses have the form
``shift * I + B^T core B``, where ``B`` is ``X`` or a square root of ``X^T X``, so that nothing larger than
``min(n, d)`` squared is formed. The two terms nearly cancel, which is why the arithmetic is in float64.

A *block* is the part of a gradient that belongs to one trained matrix. Arguments called ``rows`` are the matrix ``X``,
with one row for each training example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.devices.capabilities import CPU
from lightning_lora.devices.transfers import move_together
from lightning_lora.errors import warn
from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.projection import Shape
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.influence.estimator import Estimator
from lightning_lora.influence.preconditioner import Preconditioner


@dataclass(frozen=True)
class ShiftedLowRank:
    """The matrix ``shift * I + basis^T core basis``. A one-dimensional ``core`` stands for a diagonal matrix.

    ``basis`` can be as large as all the training gradients, so it keeps its own device and type between uses.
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
class ApproximateInverse(ShiftedLowRank):
    """An approximate inverse ``P`` of ``H``, together with its ``error``, the matrix ``I - H P``."""

    error: ShiftedLowRank

    def residual(self, gradients: Tensor) -> float:
        """Return the largest relative residual ``|g - H P g| / |g|`` among these rows."""
        errors = self.error.apply(gradients).flatten(1).double().norm(dim=1)
        sizes = gradients.flatten(1).double().norm(dim=1)
        return max((errors / sizes).nan_to_num().tolist(), default=0.0)


def fit_datainf(rows: Tensor, damping: float, device: torch.device) -> ShiftedLowRank:
    """Return DataInf's approximation of ``H^-1``, the mean over the rows ``x`` of ``(x x^T + damping * I)^-1``."""
    squared_norms = rows.to(device, torch.float64).square().sum(1)
    return ShiftedLowRank(1 / damping, rows, -1 / (len(rows) * damping * (damping + squared_norms)))


def fit_exact(rows: Tensor, damping: float, device: torch.device) -> ShiftedLowRank:
    """Return ``H^-1`` for rows of shape ``(n, d)``, by the Woodbury identity."""
    basis, gram = _smallest_root(rows, device)
    gram.diagonal().add_(len(rows) * damping)
    return ShiftedLowRank(1 / damping, basis, -torch.cholesky_inverse(torch.linalg.cholesky(gram)) / damping)


def fit_lissa(
    rows: Tensor, damping: float, device: torch.device, max_steps: int, tolerance: float
) -> ApproximateInverse:
    """Return the approximation of ``H^-1`` that LiSSA's recursion reaches for rows of shape ``(n, d)``.

    The recursion is ``h <- q + h - H h / c`` from ``h = 0``, and ``h / c`` tends to ``H^-1 q``. With ``A = I - H / c``,
    ``t`` steps give ``S_t q``, where ``S_t = I + A + ... + A^(t-1)``. Convergence takes about ``c / damping`` steps,
    often a million, so they are taken by doubling: ``S_2t = S_t + A^t S_t``. The result is that of the plain
    recursion, for about ``log t`` matrix products.
    """
    basis, gram = _smallest_root(rows, device)
    # `scale` is the `c` above. It must exceed the largest eigenvalue of H, which power iteration underestimates.
    scale = 1.1 * _largest_eigenvalue(gram) / len(rows) + damping
    # The slowest directions to converge are those that the rows do not span, where the curvature is just the damping.
    # Their error shrinks by the factor `1 - damping / scale` in each step. The cap of 0.5 keeps the logarithm finite.
    needed_steps = math.log(tolerance) / math.log1p(-min(damping / scale, 0.5))
    steps = min(max_steps, 2 ** math.ceil(math.log2(max(needed_steps, 1))))

    def multiply(left: ShiftedLowRank, right: ShiftedLowRank, plus: ShiftedLowRank) -> ShiftedLowRank:
        """Return ``left @ right + plus``, for matrices that all have the same ``basis``."""
        core = left.shift * right.core + right.shift * left.core + left.core @ gram @ right.core
        return ShiftedLowRank(left.shift * right.shift + plus.shift, basis, core + plus.core)

    zero = ShiftedLowRank(0.0, basis, torch.zeros_like(gram))
    one = ShiftedLowRank(1.0, basis, torch.zeros_like(gram))
    identity = torch.eye(len(gram), dtype=gram.dtype, device=device)
    step = ShiftedLowRank(1 - damping / scale, basis, -identity / (len(rows) * scale))

    # These are S_t and A^t, from t = 1. Each binary digit of `steps` doubles t, and a digit 1 then adds one step.
    series = one
    power = step
    for digit in f"{steps:b}"[1:]:
        series = multiply(power, series, plus=series)
        power = multiply(power, power, plus=zero)
        if digit == "1":
            series = multiply(step, series, plus=one)
            power = multiply(step, power, plus=zero)
    return ApproximateInverse(series.shift / scale, basis, series.core / scale, error=power)


def _smallest_root(rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a matrix ``B`` of ``min(n, d)`` rows with ``B^T B = X^T X``, and its Gram matrix ``B B^T``."""
    root = rows.to(device, torch.float64)
    if len(rows) <= rows.shape[1]:
        return rows, root @ root.T
    root = torch.linalg.qr(root, mode="r").R
    return root, root @ root.T


def _largest_eigenvalue(matrix: Tensor, steps: int = 100) -> float:
    """Return the largest eigenvalue of a non-zero positive semi-definite matrix, by power iteration."""
    vector = torch.randn(len(matrix), generator=torch.Generator().manual_seed(0), dtype=matrix.dtype).to(matrix.device)
    for _ in range(steps):
        vector = matrix @ (vector / vector.norm())
    return float(vector.norm())


class FisherEstimator(Estimator, ABC):
    """An estimator that gathers the sampled rows' gradients ``X`` in every process, and inverts ``H`` block by block.

    Attributes:
        square_matrices: The number of matrices of ``min(n, d)`` squared values that each block's inverse keeps.
    """

    has_curvature = True
    bytes_per_query_value = 8  # The inverses are applied in float64.
    square_matrices: ClassVar[int]

    @abstractmethod
    def invert(self, rows: Tensor, damping: float, device: torch.device) -> Preconditioner:
        """Return the inverse of ``H`` for one block's gradients of shape ``(n, d)``, with this absolute damping."""

    def fit(
        self, train: GradientSource, queries: Blocks, ranks: DistributedContext, progress: Progress
    ) -> dict[str, Preconditioner]:
        # The sample may be larger than an accelerator's memory, so it is kept on the host.
        chunks = train.sample("whole", "Reading the sample")
        sample = [chunk.blocks if ranks.device == CPU else move_together(chunk.blocks, CPU) for chunk in chunks]
        fitted = {}
        for name in progress(list(queries), f"Fitting {self.name}"):
            no_rows = queries[name][:0].cpu()  # This gives the shape on a rank that has none of the sample.
            rows = ranks.concatenate(torch.cat([no_rows, *(blocks[name] for blocks in sample)]).flatten(1))
            # The mean eigenvalue of X^T X / n is the mean of the squared values of X.
            squared_norm = float(torch.linalg.vector_norm(rows, dtype=torch.float64)) ** 2
            damping = self.options.damping * squared_norm / rows.numel()
            if damping != 0:  # A block whose gradients are all 0 has no inverse, and adds nothing to the scores.
                fitted[name] = self.invert(rows, damping, ranks.device)
        return fitted

    def curvature_bytes(self, shapes: Sequence[Shape], sample_rows: int) -> tuple[int, int]:
        """Estimate the bytes that ``fit`` takes on the device and on the host, at 8 bytes for each value."""
        sizes = [outputs * inputs for outputs, inputs in shapes]
        inverses = 8 * self.square_matrices * sum(min(sample_rows, size) ** 2 for size in sizes)
        block_being_fitted = 2 * 8 * sample_rows * max(sizes)  # This allows for two float64 copies.
        return inverses + block_being_fitted, 8 * sample_rows * sum(sizes)

    def multiplications(self, shapes: Sequence[Shape], sample_rows: int) -> int:
        return sum(2 * outputs * inputs * sample_rows for outputs, inputs in shapes)


class DataInf(FisherEstimator):
    """DataInf (Kwon et al., arXiv 2310.00902), which inverts each row's term of ``H`` and averages the inverses."""

    square_matrices = 0

    def invert(self, rows: Tensor, damping: float, device: torch.device) -> Preconditioner:
        return fit_datainf(rows, damping, device)


class ExactFisher(FisherEstimator):
    """Influence functions (Koh and Liang, arXiv 1703.04730) with the exact inverse of ``H``."""

    square_matrices = 1

    def invert(self, rows: Tensor, damping: float, device: torch.device) -> Preconditioner:
        return fit_exact(rows, damping, device)


class LiSSA(FisherEstimator):
    """LiSSA (Agarwal et al., arXiv 1602.03943), which approaches the inverse of ``H`` by iteration."""

    square_matrices = 2

    def settings(self) -> dict[str, str | float]:
        own = {"lissa_steps": self.options.lissa_steps, "lissa_tolerance": self.options.lissa_tolerance}
        return {**super().settings(), **own}

    def invert(self, rows: Tensor, damping: float, device: torch.device) -> Preconditioner:
        return fit_lissa(rows, damping, device, self.options.lissa_steps, self.options.lissa_tolerance)

    def residual(
        self, fitted: Mapping[str, Preconditioner], queries: Blocks, ranks: DistributedContext
    ) -> float | None:
        """Return the largest relative residual over queries and blocks, and warn if it is above the tolerance."""
        residuals = []
        for name, inverse in fitted.items():
            if isinstance(inverse, ApproximateInverse):
                # With no queries, the result is the training rows' self-influence, so their residual is what matters.
                gradients = queries[name] if len(queries[name]) else inverse.basis
                residuals.append(inverse.residual(gradients.to(ranks.device)))
        residual = max(residuals, default=None)
        options = self.options
        if residual is not None and residual > 2 * options.lissa_tolerance:
            warn(
                f"LiSSA has not converged in {options.lissa_steps:,} steps: its relative residual is {residual:.2g}. "
                f"Raise {options.prefix}lissa_steps or {options.prefix}damping, or use the estimator 'exact'.",
                on_every_rank=ranks.world_size == 1,  # A process that scores alone has a residual of its own.
            )
        return residual
