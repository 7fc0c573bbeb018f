"""Empirical-Fisher EK-FAC (George et al., 2018; for influence, Grosse et al., arXiv 2308.03296).

The curvature is taken to be diagonal in the eigenbases of a block's two Kronecker factors. The factors are summed
while the gradients are captured, and the diagonal comes from the kept gradients, so the model sees each row once.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.gradients.blocks import Blocks, Factors
from lightning_lora.gradients.sources import GradientSource

_PARTS = ("outputs", "inputs", "eigenvalues")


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
    train: GradientSource, like: Blocks, damping: float, ranks: DistributedContext, progress: Progress
) -> dict[str, EKFAC]:
    """Fit every block whose gradients are not all zero. ``like`` has the blocks' shapes and type."""
    found = train.recall("ekfac")
    if found is None:
        found = _decompose(train, like, ranks, progress)
        train.keep("ekfac", found, replaces="factors")
    fitted = {}
    for name in like:
        outputs, inputs, eigenvalues = (found[f"{part}/{name}"].to(ranks.device) for part in _PARTS)
        if eigenvalues.any():
            inverse = (eigenvalues + damping * eigenvalues.mean()).reciprocal()
            fitted[name] = EKFAC(Eigenbasis(outputs, inputs), inverse.to(outputs.dtype))
    return fitted


def _decompose(train: GradientSource, like: Blocks, ranks: DistributedContext, progress: Progress) -> dict[str, Tensor]:
    """The two eigenbases of each block, and the mean of its sample's squared gradients in them."""
    dtype = next(iter(like.values())).dtype
    bases = _eigenbases(train.factors() or _gradient_factors(train, like, ranks), dtype, ranks, progress)
    sums = {name: torch.zeros(like[name].shape[1:], dtype=torch.float64, device=ranks.device) for name in like}
    rows = 0
    for chunk in train.sample("eigenvalues", "Fitting eigenvalues"):
        rows += len(chunk)
        for name, basis in bases.items():
            sums[name] += basis.rotate(chunk.blocks[name].to(ranks.device)).double().square_().sum(0)
    rows = max(1, sum(ranks.all_gather_object(rows)))
    return {
        f"{part}/{name}": tensor
        for name, basis in bases.items()
        for part, tensor in zip(_PARTS, (basis.outputs, basis.inputs, ranks.all_reduce(sums[name]) / rows), strict=True)
    }


def _gradient_factors(train: GradientSource, like: Blocks, ranks: DistributedContext) -> dict[str, Factors]:
    """``sum G G^T`` and ``sum G^T G``, which stand in where no factors were summed over tokens."""
    zeros = partial(torch.zeros, dtype=torch.float64, device=ranks.device)
    sums = {name: Factors(*(zeros(side, side) for side in like[name].shape[1:])) for name in like}
    for chunk in train.sample("bases", "Summing factors"):
        for name, (outputs, inputs) in sums.items():
            block = chunk.blocks[name].to(ranks.device, torch.float64)
            outputs += torch.einsum("noi,npi->op", block, block)
            inputs += torch.einsum("noi,noj->ij", block, block)
    return {name: Factors(*(ranks.all_reduce(side) for side in pair)) for name, pair in sums.items()}


def _eigenbases(
    factors: dict[str, Factors], dtype: torch.dtype, ranks: DistributedContext, progress: Progress
) -> dict[str, Eigenbasis]:
    """Ranks share the decompositions out. That also gives them one basis where eigenvectors are not unique.

    ``factors`` is emptied, so that each basis can take the memory of its factor.
    """
    names = list(factors)
    sides = [side for name in names for side in factors.pop(name)]
    by_size = sorted(range(len(sides)), key=lambda index: len(sides[index]))
    owners = {index: turn % ranks.world_size for turn, index in enumerate(by_size)}
    for index in progress([index for index in by_size if owners[index] == ranks.rank], "Fitting eigenbases"):
        sides[index] = torch.linalg.eigh(sides[index].to(ranks.device, torch.float64)).eigenvectors.to(dtype)
    for index, side in enumerate(sides):
        sides[index] = ranks.broadcast(side.to(ranks.device, dtype).contiguous(), owners[index])
    return {name: Eigenbasis(*sides[2 * index : 2 * index + 2]) for index, name in enumerate(names)}
