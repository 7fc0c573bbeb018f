"""From the training rows' features and some queries to each estimator's findings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lora.core.rows import Rows, RowText
from lightning_lora.errors import InputError
from lightning_lora.gradients.capture import token_shares
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.collection import Features, Gradients
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions, normalized
from lightning_lora.influence.caveats import doubts
from lightning_lora.influence.estimators import SIMILARITIES, Estimator
from lightning_lora.influence.flagging import flag_rows
from lightning_lora.influence.groups import Groups
from lightning_lora.influence.lexical import tally_lexical
from lightning_lora.influence.result import Attribution, InfluenceResult, Queries, QueryRole, ScoredRows
from lightning_lora.influence.scoring import Scorer, stream_scores

EXPLAINED_QUERIES = 6
_EXPLAINED_ROWS = 3
_TEXTS_AT_HAND = 2**16

Explain = Callable[[Any, Mapping[int, Tensor], float], Attribution]
"""A batch of one row, its shares by length of sequence, and its score -> that score by token."""


@dataclass(frozen=True)
class QuerySet:
    """The queries, of which there may be none. The mappings go by id.

    Attributes:
        corrections: Some of the same ids, each with its correction as its answer.
        answers: What the model itself says.
        base_losses: With the adapter off, in the order of the ids.
    """

    rows: Rows | None = None
    roles: Mapping[int, QueryRole] = field(default_factory=dict)
    corrections: Rows | None = None
    answers: Mapping[int, str] = field(default_factory=dict)
    base_losses: Tensor | None = None

    def features(self, features: Features) -> RowGradients:
        """Of the finite ones. A correction's are taken off its query's."""
        if self.rows is None:
            return RowGradients.empty(features.shapes)
        found = features.query_features(self.rows)
        if self.corrections is not None and len(self.corrections) and features.sees_answers:
            right = features.query_features(self.corrections)
            found = found.among(
                torch.from_numpy(np.union1d(np.setdiff1d(found.rows, self.corrections.ids), right.rows))
            )
            right = right.among(found.rows)
            for name, block in found.blocks.items():
                block[torch.searchsorted(found.rows, right.rows)] -= right.blocks[name]
        if not len(found):
            raise InputError("None of the queries has a finite loss and gradient. Lower model.learning_rate.")
        return found

    def scored(self, found: RowGradients) -> Queries:
        ids, rows = found.rows.tolist(), _scored(found, self.rows, self.rows.describe if self.rows else _no_text)
        base_losses = self.base_losses
        if self.rows is not None and base_losses is not None:
            base_losses = base_losses[torch.isin(torch.tensor(self.rows.ids), found.rows)]
        answers = {index: self.answers[row] for index, row in enumerate(ids) if row in self.answers}
        return Queries(rows, [self.roles[row] for row in ids], base_losses, answers)


class _Result(NamedTuple):
    tally: ScoreAccumulator
    queries: Queries
    scorer: Scorer | None = None


class InfluenceAnalyzer:
    """Scores the ``train`` rows for what was ``asked``. All ranks must make the same calls.

    Args:
        count: How many rows to flag, in place of the rule.
        explain: Lays a score over a row's tokens, where that can be done.
    """

    def __init__(
        self, train: Rows, asked: QuerySet, keeping: ScoreOptions, count: int | None, explain: Explain | None = None
    ) -> None:
        self._train, self._asked, self._count, self._explain = train, asked, count, explain
        self._ids, self._describe = torch.tensor(train.ids), lru_cache(_TEXTS_AT_HAND)(train.describe)
        self._groups = Groups(self._describe(row).group for row in train.ids) if train.has_groups else None
        self._keeping = replace(keeping, groups=self._groups.mapped if self._groups else None)
        self._first: _Result | None = None

    def findings(
        self, estimators: Sequence[Estimator], features: Features, source: GradientSource, settings: Mapping[str, Any]
    ) -> Iterator[InfluenceResult]:
        """Of estimators that compare the same features, from one pass over ``source``."""
        ranks, found = features.runner.ranks, self._asked.features(features)
        queries = self._asked.scored(found)
        scorers = [Scorer(estimator, source, found.blocks, ranks, features.runner.progress) for estimator in estimators]
        del found
        tallies = [ScoreAccumulator(self._ids, queries.signs, self._keeping) for _ in scorers]
        stream_scores(source, scorers, tallies, ranks)
        if not len(tallies[0].rows()):
            raise InputError("None of the training rows has a finite loss and gradient. Lower model.learning_rate.")
        self._first = self._first or _Result(tallies[0], queries)
        for scorer, tally in zip(scorers, tallies, strict=True):
            findings = self._findings(_Result(tally, queries, scorer), scorer.estimator.settings() | dict(settings))
            if isinstance(features, Gradients) and scorer is scorers[0]:
                findings = replace(findings, attributions=self._attributions(findings, scorer, features))
            yield findings

    def lexical_findings(self, settings: Mapping[str, Any]) -> InfluenceResult:
        """The rows' losses are those of an earlier call of :meth:`findings`."""
        return self._findings(self._lexical, {"estimator": "lexical", **settings})

    @cached_property
    def _lexical(self) -> _Result:
        if self._first is None:
            raise RuntimeError("The rows have no losses yet.")
        train, queries = self._first.tally.rows(), self._first.queries
        tally, texts = (
            ScoreAccumulator(self._ids, queries.signs, self._keeping),
            map(self._describe, train.rows.tolist()),
        )
        tally_lexical(train, texts, [queries.rows.text(index) for index in range(len(queries))], tally)
        return _Result(tally, queries)

    @cached_property
    def _floor(self) -> dict[str, float]:
        return {f"lexical/{name}": value for name, value in self._metrics(self._lexical).items()}

    def _metrics(self, result: _Result) -> dict[str, float]:
        if self._groups is None:
            return {}
        is_scored = torch.isin(self._ids, result.tally.rows().rows)
        return self._groups.metrics(result.tally.influence(), is_scored, _groups_of(result.queries))

    def _findings(self, result: _Result, settings: Mapping[str, Any]) -> InfluenceResult:
        tally, queries, scorer = result
        influence, metrics = tally.influence(scorer.residual if scorer else None), self._metrics(result)
        if metrics and scorer is not None:
            metrics |= self._floor
        if influence.residual is not None:
            metrics["residual"] = influence.residual
        flags = flag_rows(influence, len(queries), self._count, tells_harm=settings["estimator"] not in SIMILARITIES)
        group_map = self._groups.map(influence, _groups_of(queries)) if self._groups else None
        train = _scored(tally.rows(), self._train, self._describe)
        findings = InfluenceResult(influence, train, queries, flags, settings, group_map, metrics=metrics)
        return replace(findings, doubts=list(doubts(findings)))

    def _attributions(
        self, findings: InfluenceResult, scorer: Scorer, gradients: Gradients
    ) -> dict[tuple[int, int], Attribution]:
        if self._explain is None:
            return {}
        runner, ranks, own = gradients.runner, gradients.runner.ranks, findings.influence.self_influence
        pairs = [
            (query, row, score)
            for query in findings.queries.worst_first()[:EXPLAINED_QUERIES]
            for row, score in zip(*(part[:_EXPLAINED_ROWS].tolist() for part in findings.blamed(query)), strict=True)
        ]
        # Ranks may have broken ties apart, so they share out the first one's pairs: as many each, as sharding needs.
        pairs, found = ranks.all_gather_object(pairs)[0], {}
        turns = [pairs[(start + ranks.rank) % len(pairs)] for start in range(0, len(pairs), ranks.world_size)]
        for query, row, score in runner.progress(turns, "Scoring tokens"):
            batch = runner.load(self._train, [int(findings.train.ids[row])])
            directions = {name: block[query, None] for name, block in scorer.directions.items()}
            shares = token_shares(gradients.method, partial(runner.losses, batch), directions, gradients.projection)
            norms = own[row, None], scorer.query_self_influence[query, None]
            scale = float(normalized(torch.ones(1, 1), *norms, self._keeping.normalize))
            found[query, row] = self._explain(batch, {length: scale * part for length, part in shares.items()}, score)
        return {pair: attribution for part in ranks.all_gather_object(found) for pair, attribution in part.items()}


def _scored(found: RowGradients, rows: Rows | None, describe: Callable[[int], RowText]) -> ScoredRows:
    non_finite = [] if rows is None else np.setdiff1d(rows.ids, found.rows).tolist()
    return ScoredRows(found.rows, found.losses, found.targets, describe, non_finite)


def _groups_of(queries: Queries) -> list[str | None]:
    return [queries.rows.text(index).group for index in range(len(queries))]


def _no_text(row: int) -> RowText:
    return RowText()
