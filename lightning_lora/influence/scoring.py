"""Influence in three steps: fit the curvature, precondition the queries, stream the training rows past them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_lora.errors import InputError, InputWarning, listing, require_choice
from lightning_lora.gradients.blocks import Blocks, Factors, GradientStream, finite_rows, in_chunks, row_count
from lightning_lora.influence.estimators import DAMPING, LISSA_STEPS, LISSA_TOLERANCE, Estimator
from lightning_lora.influence.fisher import LiSSA
from lightning_lora.progress import Progress, silent
from lightning_lora.ranks import ALONE, Ranks, with_float64

Normalization = Literal["none", "train", "cosine"]
QueryKind = Literal["trusted", "unwanted"]


@dataclass(frozen=True)
class Influence:
    """One estimator's result, in float64 on the CPU.

    Attributes:
        scores: ``(queries, train)``, preconditioned and not normalised.
        self_influence: ``x^T P x`` of each training row.
        query_self_influence: ``q^T P q`` of each query.
        residual: LiSSA's largest relative residual over queries and blocks; ``None`` for the other estimators.
    """

    scores: Tensor
    self_influence: Tensor
    query_self_influence: Tensor
    residual: float | None

    def normalized(self, normalize: Normalization) -> Tensor:
        """The scores, over the root of the row's self-influence (``train``) and of the query's too (``cosine``)."""
        scores = self.scores
        if normalize != "none":
            scores = scores * _inverse_root(self.self_influence)
        if normalize == "cosine":
            scores = scores * _inverse_root(self.query_self_influence)[:, None]
        return scores

    def harm(self, query_kind: QueryKind) -> Tensor:
        """How suspect each row is: it raises the loss of trusted answers, or lowers that of unwanted ones.

        With no queries, self-influence stands in.
        """
        if len(self.scores) == 0:
            return self.self_influence
        return self.scores.sum(0) * (-1 if query_kind == "trusted" else 1)

    def reordered(self, order: Tensor) -> "Influence":
        """The same result with the training rows taken in this order."""
        return Influence(self.scores[:, order], self.self_influence[order], self.query_self_influence, self.residual)


def _inverse_root(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.rsqrt(), 0)


@torch.no_grad()
def compute_influence(
    train: GradientStream,
    queries: Blocks,
    estimator: Estimator,
    factors: Mapping[str, Factors],
    ranks: Ranks = ALONE,
    progress: Progress = silent,
) -> Influence:
    """Score all ranks' training rows, in rank order. Each rank passes its own rows, and all the queries."""
    curvature = estimator.fit(train, factors, ranks, progress)

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=ranks.device)

    directions, residuals, query_self_influence = {}, [], zeros(row_count(queries))
    for name, preconditioner in curvature.items():
        block = queries[name].to(ranks.device)
        directions[name] = preconditioner.apply(block).flatten(1)
        query_self_influence += (directions[name] * block.flatten(1)).sum(1)
        if isinstance(preconditioner, LiSSA):
            # With no queries, the training rows are what the result rests on.
            residuals.append(preconditioner.residual(block if len(block) else next(iter(train))[name].to(block.device)))

    scores, self_influence = [], []
    for chunk in progress(train, f"Scoring with {estimator.name}"):
        chunk_scores, chunk_self_influence = zeros(row_count(chunk), row_count(queries)), zeros(row_count(chunk))
        for name, preconditioner in curvature.items():
            block = chunk[name].to(ranks.device)
            chunk_scores += block.flatten(1).to(directions[name].dtype) @ directions[name].T
            chunk_self_influence += preconditioner.self_influence(block)
        scores.append(chunk_scores.cpu())
        self_influence.append(chunk_self_influence.cpu())

    residual = max(residuals, default=None)
    if residual is not None and residual > 2 * estimator.lissa_tolerance and ranks.index == 0:
        warnings.warn(
            f"LiSSA has not converged in {estimator.lissa_steps:,} steps: its relative residual is {residual:.2g}. "
            "Raise influence.lissa_steps or influence.damping, or use the estimator 'exact'.",
            InputWarning,
            stacklevel=2,
        )
    return Influence(
        ranks.concatenate(torch.cat(scores)).T,
        ranks.concatenate(torch.cat(self_influence)),
        query_self_influence.cpu(),
        residual,
    )


def score(
    train: Mapping[str, Tensor],
    queries: Mapping[str, Tensor],
    estimator: str = "ekfac",
    normalize: Normalization = "cosine",
    *,
    damping: float = DAMPING,
    lissa_steps: int = LISSA_STEPS,
    lissa_tolerance: float = LISSA_TOLERANCE,
) -> Tensor:
    """Score every training row for every query, from their gradients.

    A positive score means that training on the row lowers the query's loss. Given gradients alone, ``ekfac`` takes
    its eigenbases from ``sum G G^T`` and ``sum G^T G``.

    Args:
        train: A block's name -> the training rows' gradients, ``(rows, out, in)``.
        queries: The same blocks, for the queries.
        estimator: ``ekfac``, ``dot``, ``datainf``, ``exact`` or ``lissa``.
        normalize: ``none``; ``train`` divides by the root of the training row's self-influence; ``cosine`` also
            divides by the root of the query's.
        damping: Added to each block's curvature, as a share of its mean eigenvalue.
        lissa_steps: The most steps that LiSSA takes.
        lissa_tolerance: The relative residual at which LiSSA has converged.

    Returns:
        ``(queries, train)``, on the gradients' device: float64 if any of them is, else float32. A row or query with
        a non-finite gradient is left out with a warning, and its scores are NaN.

    Example:
        >>> train = {"layer": torch.tensor([[[1.0, 0.0]], [[0.0, 2.0]]])}
        >>> score(train, {"layer": torch.tensor([[[3.0, -1.0]]])}, "dot", normalize="none")
        tensor([[ 3., -2.]])
    """
    settings = Estimator(estimator, damping, lissa_steps, lissa_tolerance)
    require_choice("normalize", normalize, get_args(Normalization))
    _require_matching_blocks(train, queries)
    device = next(iter(train.values())).device
    dtype = reduce(torch.promote_types, (block.dtype for block in (*train.values(), *queries.values())), torch.float32)
    train, kept_rows = _finite_part(train, dtype, "train")
    queries, kept_queries = _finite_part(queries, dtype, "queries")
    if not kept_rows.any():
        raise InputError("train has no row with finite gradients; give at least one.")

    influence = compute_influence(in_chunks(train), queries, settings, {}, Ranks(device=with_float64(device)))
    scores = torch.full((len(kept_queries), len(kept_rows)), torch.nan, dtype=dtype)
    scores[kept_queries[:, None] & kept_rows] = influence.normalized(normalize).flatten().to(dtype)
    return scores.to(device)


def _require_matching_blocks(train: Blocks, queries: Blocks) -> None:
    if not train or train.keys() != queries.keys():
        raise InputError(
            f"train has the blocks [{listing(train)}] and queries has [{listing(queries)}]; "
            "give both the same blocks, at least one."
        )
    for argument, blocks in (("train", train), ("queries", queries)):
        for name, block in blocks.items():
            if block.ndim != 3 or block.shape != (row_count(blocks), *train[name].shape[1:]):
                raise InputError(
                    f"{argument}[{name!r}] has shape {tuple(block.shape)}; give (rows, out, in), with the same rows "
                    "in every block, and the same out and in for train and queries."
                )


def _finite_part(blocks: Blocks, dtype: torch.dtype, argument: str) -> tuple[Blocks, Tensor]:
    finite = finite_rows(blocks)
    if not finite.all():
        rows = listing(torch.where(~finite)[0].tolist())
        warnings.warn(f"Left out of {argument}, for non-finite gradients: row {rows}.", InputWarning, stacklevel=3)
        blocks = {name: block[finite] for name, block in blocks.items()}
    return {name: block.to(with_float64(block.device), dtype) for name, block in blocks.items()}, finite.cpu()
