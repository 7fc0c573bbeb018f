"""Influence in three steps: fit the curvature, precondition the queries, stream the training rows past them."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import get_args

import torch
from torch import Tensor

from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext, with_float64
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.blocks import Blocks, finite_rows, row_count
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.sources import GradientSource, InMemory
from lightning_lora.influence.accumulator import Normalization, ScoreAccumulator, normalized
from lightning_lora.influence.estimators import DAMPING, LISSA_STEPS, LISSA_TOLERANCE, OF_GRADIENTS, Estimator
from lightning_lora.influence.fisher import LiSSA


class Scorer:
    """One estimator's curvature and preconditioned queries. Every rank passes its own rows, and all the queries.

    Attributes:
        directions: ``P q`` for each block that has curvature, ``(queries, out, in)``.
        query_self_influence: ``q^T P q`` of each query.
        residual: LiSSA's largest relative residual over queries and blocks; ``None`` for the other estimators.
    """

    @torch.no_grad()
    def __init__(
        self,
        estimator: Estimator,
        train: GradientSource,
        queries: Blocks,
        ranks: DistributedContext = SINGLE_PROCESS,
        progress: Progress = silent,
    ) -> None:
        self.estimator, self._device = estimator, ranks.device
        self._curvature = estimator.fit(train, queries, ranks, progress)
        self.directions: dict[str, Tensor] = {}
        self.query_self_influence, residuals = torch.zeros(row_count(queries), dtype=torch.float64), []
        for name, preconditioner in self._curvature.items():
            block = queries[name].to(ranks.device)
            self.directions[name] = preconditioner.apply(block).contiguous()
            self.query_self_influence += (self.directions[name] * block).sum((1, 2)).cpu()
            if isinstance(preconditioner, LiSSA):
                # With no queries, the training rows are what the result rests on.
                residuals.append(
                    preconditioner.residual(block if len(block) else preconditioner.basis.to(ranks.device))
                )
        self.residual = max(residuals, default=None)
        if self.residual is not None and self.residual > 2 * estimator.lissa_tolerance and ranks.rank == 0:
            warnings.warn(
                f"LiSSA has not converged in {estimator.lissa_steps:,} steps: its relative residual is "
                f"{self.residual:.2g}. Raise influence.lissa_steps or influence.damping, or use the estimator 'exact'.",
                InputWarning,
                stacklevel=3,
            )

    @torch.no_grad()
    def __call__(self, chunk: RowGradients, self_influence: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The unnormalised scores, ``(queries, rows)``, and the rows' self-influence unless it is known. In float64."""
        scores = torch.zeros(len(chunk), len(self.query_self_influence), dtype=torch.float64, device=self._device)
        own = scores.new_zeros(len(chunk))
        for name, preconditioner in self._curvature.items():
            block, directions = chunk.blocks[name].to(self._device), self.directions[name]
            scores += block.flatten(1).to(directions.dtype) @ directions.flatten(1).T
            if self_influence is None:
                own += preconditioner.self_influence(block)
        return scores.T.cpu(), own.cpu() if self_influence is None else self_influence


def stream_scores(
    train: GradientSource,
    scorers: Sequence[Scorer],
    tallies: Sequence[ScoreAccumulator],
    ranks: DistributedContext = SINGLE_PROCESS,
) -> None:
    """One pass over the training rows, for any number of estimators. Self-influence is worked out once for a store."""
    names = [f"self_influence_{fingerprint(json.dumps(scorer.estimator.settings()))}" for scorer in scorers]
    kept = [train.recall(name) for name in names]
    for chunk in train.chunks(f"Scoring with {', '.join(scorer.estimator.name for scorer in scorers)}"):
        for scorer, tally, known in zip(scorers, tallies, kept, strict=True):
            own = None if known is None else known["values"][torch.searchsorted(known["rows"], chunk.rows)]
            tally.add(chunk, *scorer(chunk, own), scorer.query_self_influence)
    for name, tally, known in zip(names, tallies, kept, strict=True):
        tally.gather(ranks)
        if known is None:
            train.keep(name, {"rows": tally.ids, "values": tally.self_influence})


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
    require_choice("estimator", estimator, OF_GRADIENTS)
    settings = Estimator(estimator, damping, lissa_steps, lissa_tolerance)
    require_choice("normalize", normalize, get_args(Normalization))
    _require_matching_blocks(train, queries)
    device = next(iter(train.values())).device
    dtype = reduce(torch.promote_types, (block.dtype for block in (*train.values(), *queries.values())), torch.float32)
    train, kept_rows = _finite_part(train, dtype, "train")
    queries, kept_queries = _finite_part(queries, dtype, "queries")
    if not kept_rows.any():
        raise InputError("train has no row with finite gradients; give at least one.")

    source = InMemory(train)
    scorer = Scorer(settings, source, queries, DistributedContext(device=with_float64(device)))
    found = [normalized(*scorer(chunk), scorer.query_self_influence, normalize) for chunk in source.chunks("")]
    scores = torch.full((len(kept_queries), len(kept_rows)), torch.nan, dtype=dtype)
    scores[kept_queries[:, None] & kept_rows] = torch.cat(found, 1).flatten().to(dtype)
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
