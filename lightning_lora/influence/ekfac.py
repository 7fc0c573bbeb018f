"""Empirical-Fisher EK-FAC (George et al., 2018; for influence, Grosse et al., arXiv 2308.03296).

The curvature is taken to be diagonal in the eigenbases of a block's two Kronecker factors. The factors are summed
while the gradients are captured, and the diagonal comes from the stored gradients, so the model sees each row once.

A *block* is the part of a gradient that belongs to one trained matrix, of shape ``(out, in)``. Its two *factors* are
the second moments of the layer's output gradients, ``(out, out)``, and of its inputs, ``(in, in)``.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.gradients.blocks import Blocks, Factors
from lightning_lora.gradients.projection import Shape
from lightning_lora.gradients.sources import FACTORS, GradientSource
from lightning_lora.influence.estimator import Estimator

_SAVED_NAME = "ekfac"
_SAVED_PARTS = ("outputs", "inputs", "eigenvalues")


@dataclass(frozen=True)
class Eigenbasis:
    """The eigenvectors, as columns, of a block's output and input factors."""

    outputs: Tensor
    inputs: Tensor

    def rotate(self, gradients: Tensor) -> Tensor:
        """Return the coordinates in this basis of gradients of shape ``(rows, out, in)``."""
        return _two_sided_product(self.outputs, gradients, self.inputs)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        """Undo :meth:`rotate`."""
        return _two_sided_product(self.outputs.T, rotated, self.inputs.T)


def _two_sided_product(left: Tensor, matrices: Tensor, right: Tensor) -> Tensor:
    """Return ``left^T M right`` for each matrix ``M``, as two large products instead of two for each matrix."""
    return ((matrices @ right).mT.contiguous() @ left).mT


@dataclass(frozen=True)
class EKFACInverse:
    """The inverse of one block's damped curvature, which is diagonal in ``basis``.

    Attributes:
        basis: The eigenvectors of the Kronecker factors.
        inverse_eigenvalues: ``1 / (eigenvalue + damping)`` for each pair of eigenvectors, of shape ``(out, in)``.
    """

    basis: Eigenbasis
    inverse_eigenvalues: Tensor

    def apply(self, gradients: Tensor) -> Tensor:
        return self.basis.rotate_back(self.basis.rotate(gradients) * self.inverse_eigenvalues)

    def self_influence(self, gradients: Tensor) -> Tensor:
        return (self.basis.rotate(gradients).square() * self.inverse_eigenvalues).sum((1, 2))


class EKFAC(Estimator):
    """Influence with the eigenvalue-corrected Kronecker-factored approximation of the curvature.

    It is fitted on a sample of the training rows. One part of the sample, ``"bases"``, gives the eigenvectors, and
    another, ``"eigenvalues"``, gives the eigenvalues.
    """

    has_curvature = True
    saved_fit_name = _SAVED_NAME

    def fit(
        self, train: GradientSource, queries: Blocks, ranks: DistributedContext, progress: Progress
    ) -> dict[str, EKFACInverse]:
        decomposition = train.load(_SAVED_NAME)
        if decomposition is None:
            decomposition = _decompose(train, queries, ranks, progress)
            train.save(_SAVED_NAME, decomposition, replaces=FACTORS)  # The larger factors are no longer needed.
        fitted = {}
        for name in queries:
            outputs, inputs, eigenvalues = (decomposition[f"{part}/{name}"].to(ranks.device) for part in _SAVED_PARTS)
            if eigenvalues.any():
                inverse = (eigenvalues + self.options.damping * eigenvalues.mean()).reciprocal()
                fitted[name] = EKFACInverse(Eigenbasis(outputs, inputs), inverse.to(outputs.dtype))
        return fitted

    def curvature_bytes(self, shapes: Sequence[Shape], sample_rows: int) -> tuple[int, int]:
        on_device = _factor_bytes(shapes)
        on_host = 0
        return on_device, on_host

    def saved_bytes(self, shapes: Sequence[Shape]) -> int:
        return _factor_bytes(shapes)

    def multiplications(self, shapes: Sequence[Shape], sample_rows: int) -> int:
        """Count the multiplications that rotate one row's blocks into the eigenbases."""
        return sum(outputs * inputs * (outputs + inputs) for outputs, inputs in shapes)


def _factor_bytes(shapes: Sequence[Shape]) -> int:
    """Return the size of the factors in float64 plus that of their eigenvectors in float32."""
    return (8 + 4) * sum(outputs**2 + inputs**2 for outputs, inputs in shapes)


def _decompose(train: GradientSource, like: Blocks, ranks: DistributedContext, progress: Progress) -> dict[str, Tensor]:
    """Return each block's two eigenbases and its eigenvalues, under the keys ``<part>/<block>``.

    An eigenvalue is the mean square of the sample's gradients along its pair of eigenvectors. ``like`` gives the
    shapes and the type of the blocks.
    """
    dtype = next(iter(like.values())).dtype
    bases = _eigenbases(train.factors() or _factors_from_gradients(train, like, ranks), dtype, ranks, progress)
    squares = {name: torch.zeros(like[name].shape[1:], dtype=torch.float64, device=ranks.device) for name in like}
    own_rows = 0
    for chunk in train.sample("eigenvalues", "Fitting eigenvalues"):
        own_rows += len(chunk)
        blocks = chunk.blocks_on(ranks.device)
        for name, basis in bases.items():
            squares[name] += basis.rotate(blocks[name]).double().square_().sum(0)
    rows = max(1, sum(ranks.all_gather_object(own_rows)))

    decomposition = {}
    for name, basis in bases.items():
        decomposition[f"outputs/{name}"] = basis.outputs
        decomposition[f"inputs/{name}"] = basis.inputs
        decomposition[f"eigenvalues/{name}"] = ranks.all_reduce(squares[name]) / rows
    return decomposition


def _factors_from_gradients(train: GradientSource, like: Blocks, ranks: DistributedContext) -> dict[str, Factors]:
    """Return ``sum G G^T`` and ``sum G^T G`` over the rows' gradient matrices ``G``.

    These sums replace the Kronecker factors if the source has only gradients, and not the layers' inputs.
    """
    sums = {name: Factors.zeros(like[name].shape[1:], ranks.device) for name in like}
    for chunk in train.sample("bases", "Summing factors"):
        blocks = chunk.blocks_on(ranks.device)
        for name, (outputs, inputs) in sums.items():
            block = blocks[name].double()
            outputs += torch.einsum("noi,npi->op", block, block)
            inputs += torch.einsum("noi,noj->ij", block, block)
    return {name: Factors(*map(ranks.all_reduce, pair)) for name, pair in sums.items()}


def _eigenbases(
    factors: dict[str, Factors], dtype: torch.dtype, ranks: DistributedContext, progress: Progress
) -> dict[str, Eigenbasis]:
    """Return the eigenvectors of the factors. ``factors`` is emptied, so that each basis can reuse its factor's memory.

    Each matrix is decomposed by one rank and sent to the others. That divides the work, and gives all ranks the same
    basis where the eigenvectors are not unique.
    """
    names = list(factors)
    matrices = [matrix for name in names for matrix in factors.pop(name)]
    by_size = sorted(range(len(matrices)), key=lambda index: len(matrices[index]))
    owners = {index: position % ranks.world_size for position, index in enumerate(by_size)}
    for index in progress([index for index in by_size if owners[index] == ranks.rank], "Fitting eigenbases"):
        matrices[index] = torch.linalg.eigh(matrices[index].to(ranks.device, torch.float64)).eigenvectors.to(dtype)
    for index, matrix in enumerate(matrices):
        matrices[index] = ranks.broadcast(matrix.to(ranks.device, dtype).contiguous(), owners[index])
    # Each block has two consecutive matrices: the basis of its outputs, and then that of its inputs.
    return {name: Eigenbasis(matrices[2 * index], matrices[2 * index + 1]) for index, name in enumerate(names)}
