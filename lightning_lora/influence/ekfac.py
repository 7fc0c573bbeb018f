"""Empirical-Fisher EK-FAC (George et al., 2018; for influence, Grosse et al., arXiv 2308.03296).

The curvature is taken to be diagonal in the eigenbases of a block's two Kronecker factors. The factors are summed
while the gradients are captured, and the diagonal comes from the kept gradients, so the model sees each row once.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lora.gradients.blocks import Factors, GradientStream, row_count
from lightning_lora.progress import Progress
from lightning_lora.ranks import Ranks


@dataclass(frozen=True)
class Eigenbasis:
    """The eigenvectors, as columns, of a block's output and input factors."""

    outputs: Tensor
    inputs: Tensor

    def rotate(self, gradients: Tensor) -> Tensor:
        return _two_sided(self.outputs, gradients, self.inputs)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return _two_sided(self.outputs.T, rotated, self.inputs.T)


def _two_sided(left: Tensor, matrices: Tensor, right: Tensor) -> Tensor:
    """``left^T M right`` for each ``M``, as two large products rather than two per row."""
    return ((matrices @ right).mT.contiguous() @ left).mT


@dataclass(frozen=True)
class EKFAC:
    basis: Eigenbasis
    inverse_eigenvalues: Tensor

    def apply(self, gradients: Tensor) -> Tensor:
        return self.basis.rotate_back(self.basis.rotate(gradients) * self.inverse_eigenvalues)

    def self_influence(self, gradients: Tensor) -> Tensor:
        return (self.basis.rotate(gradients).square() * self.inverse_eigenvalues).sum((1, 2))


def fit_ekfac(
    train: GradientStream, factors: Mapping[str, Factors], damping: float, ranks: Ranks, progress: Progress
) -> dict[str, EKFAC]:
    """Fit every block whose gradients are not all zero. ``train`` holds this rank's rows; ``factors`` are global."""
    first = next(iter(train))
    dtype = next(iter(first.values())).dtype
    factors = {**_gradient_factors(train, [name for name in first if name not in factors], ranks), **factors}
    bases = _eigenbases({name: factors[name] for name in first}, dtype, ranks, progress)

    sums = {name: torch.zeros(first[name].shape[1:], dtype=torch.float64, device=ranks.device) for name in first}
    rows = 0
    for chunk in progress(train, "Fitting eigenvalues"):
        rows += row_count(chunk)
        for name, basis in bases.items():
            sums[name] += basis.rotate(chunk[name].to(ranks.device)).double().square_().sum(0)
    rows = sum(ranks.gather(rows))

    fitted = {}
    for name, basis in bases.items():
        eigenvalues = ranks.sum(sums[name]) / rows
        if eigenvalues.any():
            fitted[name] = EKFAC(basis, (eigenvalues + damping * eigenvalues.mean()).reciprocal().to(dtype))
    return fitted


def _gradient_factors(train: GradientStream, names: list[str], ranks: Ranks) -> dict[str, Factors]:
    """``sum G G^T`` and ``sum G^T G``, which stand in where no factors were summed over tokens."""
    sums: dict[str, Factors] = {}
    for chunk in train if names else ():
        for name in names:
            block = chunk[name].to(ranks.device, torch.float64)
            outputs, inputs = torch.einsum("noi,npi->op", block, block), torch.einsum("noi,noj->ij", block, block)
            earlier_outputs, earlier_inputs = sums.get(name, (0, 0))
            sums[name] = Factors(outputs + earlier_outputs, inputs + earlier_inputs)
    return {name: Factors(*(ranks.sum(side) for side in pair)) for name, pair in sums.items()}


def _eigenbases(
    factors: Mapping[str, Factors], dtype: torch.dtype, ranks: Ranks, progress: Progress
) -> dict[str, Eigenbasis]:
    """Ranks share the decompositions out. That also gives them one basis where eigenvectors are not unique."""
    sides = [side for pair in factors.values() for side in pair]
    by_size = sorted(range(len(sides)), key=lambda index: len(sides[index]))
    owners = {index: turn % ranks.size for turn, index in enumerate(by_size)}
    vectors = [torch.empty_like(side, dtype=dtype, device=ranks.device) for side in sides]
    for index in progress([index for index in by_size if owners[index] == ranks.index], "Fitting eigenbases"):
        vectors[index].copy_(torch.linalg.eigh(sides[index].to(ranks.device, torch.float64)).eigenvectors)
    shared = [ranks.broadcast(side, owners[index]) for index, side in enumerate(vectors)]
    return {name: Eigenbasis(*shared[2 * index : 2 * index + 2]) for index, name in enumerate(factors)}
