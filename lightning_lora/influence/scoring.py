"""Influence in three steps: fit the curvature, precondition the queries, and stream the training rows past them.

The score is ``q^T P x``, where ``q`` is the gradient of a *query* (an example that the user asks about) and ``x`` is
that of a training row. It is summed over *blocks*, one for each trained matrix. To *precondition* a query is to
multiply it by ``P``, the inverse of the curvature. A row's *self-influence* is ``x^T P x``.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import get_args

import torch
from torch import Tensor

from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext, float64_device
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import Blocks, finite_rows, row_count
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.sources import GradientSource, InMemorySource
from lightning_lora.influence.accumulator import Normalization, ScoreAccumulator, normalize_scores
from lightning_lora.influence.estimator import DAMPING, LISSA_STEPS, LISSA_TOLERANCE, Estimator, EstimatorOptions
from lightning_lora.influence.registry import gradient_estimators, make_estimator

_COLLECTED_VALUES = 2**20


class Scorer:
    """An estimator that has been fitted and applied to the queries, and is ready to score chunks of training rows.

    All ranks must create it together, each with its own share of the training rows and with all the queries.

    Attributes:
        directions: ``P q`` for each block that has curvature, of shape ``(queries, out, in)``.
        query_self_influence: ``q^T P q`` summed over the blocks, of shape ``(queries,)``.
        residual: How far an iterative estimator is from convergence, or ``None`` for the other estimators.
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
        self.estimator = estimator
        self._device = ranks.device
        self._preconditioners = estimator.fit(train, queries, ranks, progress)
        self.directions: dict[str, Tensor] = {}
        self.query_self_influence = torch.zeros(row_count(queries), dtype=torch.float64)
        for name, preconditioner in self._preconditioners.items():
            block = queries[name].to(ranks.device)
            self.directions[name] = preconditioner.apply(block).contiguous()
            self.query_self_influence += (self.directions[name] * block).sum((1, 2)).cpu()
        self.residual = estimator.residual(self._preconditioners, queries, ranks)

    @torch.no_grad()
    def __call__(self, blocks: Blocks, rows: int, with_self_influence: bool = True) -> Tensor:
        """Score the features of some training rows, which have to be on the device already.

        Returns:
            A float64 tensor of shape ``(queries + 1, rows)``, on the device. It holds the unnormalised scores, and
            last the rows' self-influence, which is 0 if it is not asked for.
        """
        scores = torch.zeros(rows, len(self.query_self_influence), dtype=torch.float64, device=self._device)
        self_influence = scores.new_zeros(rows)
        for name, preconditioner in self._preconditioners.items():
            block = blocks[name]
            directions = self.directions[name]
            scores += block.flatten(1).to(directions.dtype) @ directions.flatten(1).T
            if with_self_influence:
                self_influence += preconditioner.self_influence(block)
        return torch.cat([scores.T, self_influence[None]])


def stream_scores(
    train: GradientSource,
    scorers: Sequence[Scorer],
    accumulators: Sequence[ScoreAccumulator],
    ranks: DistributedContext = SINGLE_PROCESS,
) -> None:
    """Read the training rows once, and add each scorer's scores to its accumulator. All ranks must call this.

    The rows' self-influence does not depend on the queries, so it is saved beside any stored gradients for later runs.
    """
    names = [f"self_influence_{fingerprint(json.dumps(scorer.estimator.settings()))}" for scorer in scorers]
    saved_self_influence = [train.load(name) for name in names]
    chunks = train.chunks(f"Scoring with {', '.join(scorer.estimator.name for scorer in scorers)}")
    needs_self_influence = [saved is None for saved in saved_self_influence]
    for chunk, results in _score_chunks(chunks, scorers, needs_self_influence, ranks.device):
        for scorer, accumulator, saved, result in zip(
            scorers, accumulators, saved_self_influence, results, strict=True
        ):
            # The saved values are in the order of the ascending row ids, so a binary search finds the chunk's.
            known = None if saved is None else saved["values"][torch.searchsorted(saved["rows"], chunk.rows)]
            accumulator.add(chunk, result[:-1], result[-1] if known is None else known, scorer.query_self_influence)
    for name, accumulator, saved in zip(names, accumulators, saved_self_influence, strict=True):
        accumulator.all_reduce(ranks)
        if saved is None:
            train.save(name, {"rows": accumulator.ids, "values": accumulator.self_influence})


def _score_chunks(
    chunks: Iterable[RowGradients], scorers: Sequence[Scorer], with_self_influence: Sequence[bool], device: torch.device
) -> Iterator[tuple[RowGradients, Sequence[Tensor]]]:
    """Yield rows without their features, together with each scorer's result for them on the CPU.

    An accelerator's results are collected over several chunks, because reading them makes the host wait.
    """
    most_values = 0 if device.type == "cpu" else _COLLECTED_VALUES
    heights = [len(scorer.query_self_influence) + 1 for scorer in scorers]
    scored: list[RowGradients] = []
    results: list[Tensor] = []

    def collect() -> tuple[RowGradients, Sequence[Tensor]]:
        collected = RowGradients.concatenate(scored), torch.cat(results, 1).cpu().split(heights)
        scored.clear()
        results.clear()
        return collected

    for chunk in chunks:
        blocks = chunk.blocks_on(device)
        wanted = zip(scorers, with_self_influence, strict=True)
        results.append(torch.cat([scorer(blocks, len(chunk), is_wanted) for scorer, is_wanted in wanted]))
        scored.append(replace(chunk, blocks={}))
        del chunk, blocks  # Otherwise they would stay in memory while the next chunk is computed.
        if sum(heights) * sum(map(len, scored)) > most_values:
            yield collect()
    if scored:
        yield collect()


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

    The score of a row with the gradient ``x`` for a query with the gradient ``q`` is ``q^T P x``, where ``P`` is the
    estimator's inverse of the curvature. A positive score means that training on the row lowers the query's loss.
    Given gradients alone, ``ekfac`` takes its eigenbases from ``sum G G^T`` and ``sum G^T G`` over the rows'
    gradient matrices ``G``.

    Args:
        train: The training rows' gradients by parameter name, each of shape ``(rows, out, in)``.
        queries: The queries' gradients of the same parameters, each of shape ``(queries, out, in)``.
        estimator: The name of the estimator: ``ekfac``, ``dot``, ``datainf``, ``exact`` or ``lissa``.
        normalize: How scores are scaled. ``none`` leaves them as they are, ``train`` divides by ``sqrt(x^T P x)``,
            and ``cosine`` also divides by ``sqrt(q^T P q)``.
        damping: The value added to the diagonal of each parameter's curvature, as a fraction of its mean eigenvalue.
        lissa_steps: The largest number of iterations that the estimator ``lissa`` may take.
        lissa_tolerance: The relative residual at which the estimator ``lissa`` has converged.

    Returns:
        The scores, of shape ``(queries, rows)``, on the gradients' device. They are in float64 if any gradient is,
        and otherwise in float32. A row or query with a non-finite gradient is left out with a warning, and its scores
        are NaN.

    Example:
        >>> train = {"layer": torch.tensor([[[1.0, 0.0]], [[0.0, 2.0]]])}
        >>> score(train, {"layer": torch.tensor([[[3.0, -1.0]]])}, "dot", normalize="none")
        tensor([[ 3., -2.]])
    """
    require_choice("estimator", estimator, gradient_estimators())
    options = EstimatorOptions(damping=damping, lissa_steps=lissa_steps, lissa_tolerance=lissa_tolerance)
    require_choice("normalize", normalize, get_args(Normalization))
    _require_matching_blocks(train, queries)
    device = next(iter(train.values())).device
    dtype = reduce(torch.promote_types, (block.dtype for block in (*train.values(), *queries.values())), torch.float32)
    train, is_finite_row = _drop_non_finite(train, dtype, "train")
    queries, is_finite_query = _drop_non_finite(queries, dtype, "queries")
    if not is_finite_row.any():
        raise InputError("train has no row with finite gradients; give at least one.")

    source = InMemorySource(train)
    ranks = DistributedContext(device=float64_device(device))
    scorer = Scorer(make_estimator(estimator, options), source, queries, ranks)
    chunk_scores = []
    for chunk in source.chunks(description=""):
        result = scorer(chunk.blocks, len(chunk)).cpu()
        chunk_scores.append(normalize_scores(result[:-1], result[-1], scorer.query_self_influence, normalize))
    scores = torch.full((len(is_finite_query), len(is_finite_row)), torch.nan, dtype=dtype)
    is_scored = is_finite_query[:, None] & is_finite_row
    scores[is_scored] = torch.cat(chunk_scores, 1).flatten().to(dtype)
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


def _drop_non_finite(blocks: Blocks, dtype: torch.dtype, argument: str) -> tuple[Blocks, Tensor]:
    """Return the finite rows in ``dtype``, on a device that has float64, and the mask that selected them."""
    is_finite = finite_rows(blocks)
    if not is_finite.all():
        rows = listing(torch.where(~is_finite)[0].tolist())
        warn(f"Rows of {argument} with non-finite gradients are left out: row {rows}.", on_every_rank=True)
        blocks = {name: block[is_finite] for name, block in blocks.items()}
    return {name: block.to(float64_device(block.device), dtype) for name, block in blocks.items()}, is_finite.cpu()
