"""Scoring the training rows for a set of queries, and turning each estimator's scores into a result.

A *query* is an example that the user asks about, and its *correction* is the right answer, given beside a wrong one.
*Features* are the numbers by which an estimator compares a row with a query, usually their gradients. A *group* is a
row's value in ``data.group_column``, such as its topic.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lora.core.rows import Rows, RowText
from lightning_lora.errors import InputError
from lightning_lora.gradients.capture import token_contributions
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.collection import Features, Gradients
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions, normalize_scores
from lightning_lora.influence.caveats import find_caveats
from lightning_lora.influence.estimator import Estimator, TextEstimator
from lightning_lora.influence.flagging import flag_rows
from lightning_lora.influence.groups import Groups
from lightning_lora.influence.lexical import LexicalSimilarity
from lightning_lora.influence.result import (
    BASELINE_PREFIX,
    Attribution,
    InfluenceResult,
    Queries,
    QueryRole,
    ScoredRows,
)
from lightning_lora.influence.scoring import Scorer, stream_scores

EXPLAINED_QUERIES = 6
"""The number of queries whose top rows get their scores split by token. They are the first of ``worst_first``."""
_EXPLAINED_ROWS = 3
_CACHED_TEXTS = 2**16

AttributeToTokens = Callable[[Any, Mapping[int, Tensor], float], Attribution]
"""A function that splits a score by token, given a batch of one row, the score's parts, and the score.

The parts are one tensor of per-position terms for each sequence length that the model's layers saw. An encoder and its
decoder see different lengths.
"""


@dataclass(frozen=True)
class QuerySet:
    """The queries to score the training rows for.

    Attributes:
        rows: The queries, or ``None`` if there are none.
        roles: Whether each query's answer is trusted, unwanted, corrected or the model's own, by id.
        corrections: The queries that have a correction, under the same ids, with the correction as their answer.
        answers: The model's own answers to the queries that came without one, by id.
        base_losses: Each query's loss with the adapter off, in the order of the ids.
    """

    rows: Rows | None = None
    roles: Mapping[int, QueryRole] = field(default_factory=dict)
    corrections: Rows | None = None
    answers: Mapping[int, str] = field(default_factory=dict)
    base_losses: Tensor | None = None

    def compute_features(self, features: Features) -> RowGradients:
        """Return the queries' features, leaving out any query whose loss or features are not finite.

        If a query has a correction, the correction's features are subtracted from the query's.
        """
        if self.rows is None:
            return RowGradients.empty(features.shapes)
        queries = features.query_features(self.rows)
        if self.corrections is not None and len(self.corrections) and features.depends_on_answer:
            # In a `RowGradients`, the attribute `rows` holds the row ids.
            corrections = features.query_features(self.corrections)
            uncorrected_ids = np.setdiff1d(queries.rows, self.corrections.ids)
            # A corrected query is kept only if both it and its correction are finite.
            queries = queries.select_ids(torch.from_numpy(np.union1d(uncorrected_ids, corrections.rows)))
            corrections = corrections.select_ids(queries.rows)
            positions = torch.searchsorted(queries.rows, corrections.rows)
            for name, block in queries.blocks.items():
                block[positions] -= corrections.blocks[name]
        if not len(queries):
            raise InputError("None of the queries has a finite loss and gradient. Lower the model's learning_rate.")
        return queries

    def describe(self, scored: RowGradients) -> Queries:
        """Return what a result holds about the queries that :meth:`compute_features` kept."""
        if self.rows is None:
            no_rows = ScoredRows(scored.rows, scored.losses, scored.targets, lambda _: RowText(), [])
            return Queries(no_rows, roles=[])
        ids = scored.rows.tolist()
        base_losses = self.base_losses
        if base_losses is not None:
            base_losses = base_losses[torch.isin(torch.tensor(self.rows.ids), scored.rows)]
        return Queries(
            rows=_scored_rows(scored, self.rows, self.rows.describe),
            roles=[self.roles[row] for row in ids],
            base_losses=base_losses,
            answers={index: self.answers[row] for index, row in enumerate(ids) if row in self.answers},
        )


class InfluenceAnalyzer:
    """The scoring of one set of training rows for one set of queries, by any number of estimators.

    All ranks must make the same calls.

    Args:
        train: The training rows.
        query_set: The queries.
        options: What is kept of the scores.
        flag_count: The number of rows to flag, or ``None`` to let a rule decide.
        attribute_to_tokens: Splits a row's score by token, or is ``None`` if the rows are not tokens.
    """

    def __init__(
        self,
        train: Rows,
        query_set: QuerySet,
        options: ScoreOptions,
        flag_count: int | None,
        attribute_to_tokens: AttributeToTokens | None = None,
    ) -> None:
        self._train = train
        self._query_set = query_set
        self._flag_count = flag_count
        self._attribute_to_tokens = attribute_to_tokens
        self._ids = torch.tensor(train.ids)
        self._describe = lru_cache(_CACHED_TEXTS)(train.describe)
        self._groups = Groups(self._describe(row).group for row in train.ids) if train.has_groups else None
        # The accumulators sum the scores by group for the report's map of groups, so they get each row's group number.
        self._options = replace(options, groups=self._groups.mapped_codes if self._groups else None)
        # Estimators that compare texts take the rows, the queries and their losses from the first pass of the model.
        self._first_pass: tuple[RowGradients, Queries] | None = None
        self._text_scores: dict[type[TextEstimator], ScoreAccumulator] = {}
        self._baseline_metrics: dict[str, float] | None = None

    def score_features(
        self, estimators: Sequence[Estimator], features: Features, source: GradientSource, settings: Mapping[str, Any]
    ) -> Iterator[InfluenceResult]:
        """Yield a result for each estimator, from one pass over the training rows.

        Args:
            estimators: Estimators that all compare ``features``. Only the first one's scores are split by token.
            features: Computes the features of the queries.
            source: The same features of the training rows.
            settings: Further settings for each result to record.
        """
        ranks = features.runner.ranks
        query_features = self._query_set.compute_features(features)
        queries = self._query_set.describe(query_features)
        scorers = [
            Scorer(estimator, source, query_features.blocks, ranks, features.runner.progress)
            for estimator in estimators
        ]
        del query_features  # The scorers have what they need, and the pass needs the memory.
        accumulators = [ScoreAccumulator(self._ids, queries.signs, self._options) for _ in scorers]
        stream_scores(source, scorers, accumulators, ranks)

        scored = accumulators[0].rows()
        if not len(scored):
            raise InputError(
                "None of the training rows has a finite loss and gradient. Lower the model's learning_rate."
            )
        if self._first_pass is None:
            self._first_pass = (scored, queries)
        for scorer, accumulator in zip(scorers, accumulators, strict=True):
            result = self._make_result(scorer.estimator, accumulator, queries, settings, scorer.residual)
            if isinstance(features, Gradients) and scorer is scorers[0]:
                result = replace(result, attributions=self._attribute_top_rows(result, scorer, features))
            yield result

    def score_texts(self, estimator: TextEstimator, settings: Mapping[str, Any]) -> InfluenceResult:
        """Return the result of an estimator that compares texts. :meth:`score_features` has to have run before."""
        accumulator, queries = self._accumulate_text_scores(estimator)
        return self._make_result(estimator, accumulator, queries, settings)

    def _accumulate_text_scores(self, estimator: TextEstimator) -> tuple[ScoreAccumulator, Queries]:
        """Score the texts, unless an estimator of this class has done so already."""
        if self._first_pass is None:
            raise RuntimeError("The rows have no losses yet. Call score_features first.")
        train, queries = self._first_pass
        if type(estimator) not in self._text_scores:
            accumulator = ScoreAccumulator(self._ids, queries.signs, self._options)
            train_texts = map(self._describe, train.rows.tolist())
            query_texts = [queries.rows.text(index) for index in range(len(queries))]
            start = 0
            for scores in estimator.score_texts(train_texts, query_texts):
                chunk = train.select(slice(start, start + scores.shape[1]))
                # The scores are cosines already, so every row's and query's score for itself is 1.
                accumulator.add(chunk, scores, scores.new_ones(len(chunk)), scores.new_ones(len(queries)))
                start += len(chunk)
            self._text_scores[type(estimator)] = accumulator
        return self._text_scores[type(estimator)], queries

    def _group_metrics(self, accumulator: ScoreAccumulator, queries: Queries) -> dict[str, float]:
        if self._groups is None:
            return {}
        is_scored = torch.isin(self._ids, accumulator.rows().rows)
        return self._groups.metrics(accumulator.influence(), is_scored, _query_groups(queries))

    def _make_result(
        self,
        estimator: Estimator,
        accumulator: ScoreAccumulator,
        queries: Queries,
        settings: Mapping[str, Any],
        residual: float | None = None,
    ) -> InfluenceResult:
        """Finish one estimator's result. ``residual`` is how far an iterative estimator was from convergence."""
        influence = accumulator.influence(residual)
        metrics = self._group_metrics(accumulator, queries)
        if metrics and not isinstance(estimator, LexicalSimilarity):
            if self._baseline_metrics is None:
                baseline = LexicalSimilarity("lexical", estimator.options)
                self._baseline_metrics = self._group_metrics(*self._accumulate_text_scores(baseline))
            metrics |= {BASELINE_PREFIX + name: value for name, value in self._baseline_metrics.items()}
        if residual is not None:
            metrics["residual"] = residual
        flag_option = f"{estimator.options.prefix}flag"
        train = _scored_rows(accumulator.rows(), self._train, self._describe)
        if train.text(0).file is not None:  # The report then shows the file's other rows too, such as held-out ones.
            train = replace(train, span=self._train.span)
        result = InfluenceResult(
            influence=influence,
            train=train,
            queries=queries,
            flags=flag_rows(influence, len(queries), self._flag_count, estimator.measures_harm, flag_option),
            settings={**estimator.settings(), **settings},
            group_map=self._groups.group_map(influence, _query_groups(queries)) if self._groups else None,
            metrics=metrics,
        )
        return replace(result, caveats=list(find_caveats(result, estimator)))

    def _attribute_top_rows(
        self, result: InfluenceResult, scorer: Scorer, gradients: Gradients
    ) -> dict[tuple[int, int], Attribution]:
        """Split the scores of the worst queries' top rows by token. The keys are a query's and a row's index."""
        if self._attribute_to_tokens is None:
            return {}
        runner = gradients.runner
        ranks = runner.ranks
        pairs = []
        for query in result.queries.worst_first()[:EXPLAINED_QUERIES]:
            rows, scores = result.top_contributors(query)
            for row, score in zip(rows[:_EXPLAINED_ROWS].tolist(), scores[:_EXPLAINED_ROWS].tolist(), strict=True):
                pairs.append((query, row, score))
        # Ranks may have broken ties differently, so all use rank 0's pairs. A sharded model needs the same number of
        # passes on every rank, so the list wraps around at its end.
        pairs = ranks.all_gather_object(pairs)[0]
        passes_per_rank = math.ceil(len(pairs) / ranks.world_size)
        own_positions = [ranks.rank + turn * ranks.world_size for turn in range(passes_per_rank)]
        own_pairs = [pairs[position % len(pairs)] for position in own_positions]

        attributions = {}
        for query, row, score in runner.progress(own_pairs, "Scoring tokens"):
            batch = runner.load(self._train, [int(result.train.ids[row])])
            directions = {name: block[query, None] for name, block in scorer.directions.items()}
            forward = partial(runner.losses, batch)
            contributions = token_contributions(gradients.capture_plan, forward, directions, gradients.projection)
            # Normalising a score of 1 gives the factor by which this pair's score is normalised.
            scale = normalize_scores(
                torch.ones(1, 1),
                result.influence.self_influence[row, None],
                scorer.query_self_influence[query, None],
                self._options.normalize,
            )
            normalized = {length: float(scale) * part for length, part in contributions.items()}
            attributions[query, row] = self._attribute_to_tokens(batch, normalized, score)
        return {pair: value for part in ranks.all_gather_object(attributions) for pair, value in part.items()}


def _scored_rows(scored: RowGradients, rows: Rows, describe: Callable[[int], RowText]) -> ScoredRows:
    """Return the ``scored`` rows for a result. The others among ``rows`` were left out as non-finite."""
    non_finite = np.setdiff1d(rows.ids, scored.rows).tolist()
    return ScoredRows(scored.rows, scored.losses, scored.targets, describe, non_finite)


def _query_groups(queries: Queries) -> list[str | None]:
    return [queries.rows.text(index).group for index in range(len(queries))]
