"""One estimator's scores together with the rows that they are about. The files and the reports are made from these.

A *query* is an example that the user asks about. A row's *harm* is the sum of its scores over the queries, signed so
that a higher value is worse. A *group* is a row's value in ``data.group_column``, such as its topic.

A row's *self-influence* is its score for itself. A *normalised* score is scaled as ``influence.normalize`` says: by
default it is divided by the square roots of the row's and the query's self-influence, which gives a cosine.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.core.rows import RowText

SIGN = "A positive score means that training on the row lowers the query's loss."

BASELINE_PREFIX = "lexical/"
"""What the name of a metric starts with if its value is that of the word-overlap baseline."""

QueryRole = Literal["trusted", "held_out", "unwanted", "corrected", "own"]
"""What a query's answer is.

- ``trusted``: a right answer.
- ``held_out``: the answer of a row that was split off the training file. It is scored as a right answer, but it is as
  likely to be wrong as that of any training row.
- ``unwanted``: an answer that the model should not give.
- ``corrected``: an unwanted answer with a correction, whose gradient is subtracted from the answer's.
- ``own``: the answer that the model itself gave.
"""

WANTED_ROLES = ("trusted", "held_out")
"""The roles of the answers that the model is meant to give."""


@dataclass(frozen=True)
class ScoredRows:
    """The training rows or the queries that have scores. The rest of a result refers to a row by its index here.

    Attributes:
        ids: The rows' ids in ascending order, of shape ``(rows,)``.
        losses: Each row's loss.
        targets: Each row's number of target tokens or labels.
        describe: Reads the text and the origin of the row with a given id.
        non_finite: The ids that were left out because their loss or gradient is not finite.
        span: The number of rows in the source, including those that were held out or dropped, if that is known.
    """

    ids: Tensor
    losses: Tensor
    targets: Tensor
    describe: Callable[[int], RowText]
    non_finite: Sequence[int] = ()
    span: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    def text(self, index: int) -> RowText:
        """Return the text and the origin of the row at this index."""
        return self.describe(int(self.ids[index]))

    @cached_property
    def has_several_files(self) -> bool:
        """Whether the rows come from more than one file."""
        # The ids run through the files in order, so comparing the first row with the last is enough.
        return len(self) > 0 and self.text(0).file != self.text(-1).file

    def line(self, text: RowText) -> str:
        """Return a row's line as ``12``, or as ``a.jsonl:12`` if there are several files. It is empty if unknown."""
        parts = [text.file if self.has_several_files else None, text.line]
        return ":".join(str(part) for part in parts if part is not None)

    def place(self, index: int) -> str:
        """Return where to find the row at this index, such as ``row 11 (line 12)`` or ``row 11 (a.jsonl:12)``."""
        row = f"row {int(self.ids[index])}"
        line = self.line(self.text(index))
        if line.isdigit():
            return f"{row} (line {line})"
        return f"{row} ({line})" if line else row


@dataclass(frozen=True)
class Queries:
    """The queries that were scored, and how the model does on them.

    Attributes:
        rows: The queries' ids, losses and texts. The text of a corrected query has a field ``correction``.
        roles: Each query's role.
        base_losses: Each query's loss with the adapter off, or ``None`` if the model cannot run without its adapter.
        answers: The model's own answers to some of the queries, by the query's index.
    """

    rows: ScoredRows
    roles: Sequence[QueryRole]
    base_losses: Tensor | None = None
    answers: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def signs(self) -> Tensor:
        """The factor that turns each query's scores into harm: -1 for a trusted or held-out answer, and else 1."""
        return torch.tensor([-1.0 if role in WANTED_ROLES else 1.0 for role in self.roles])

    def worst_first(self) -> list[int]:
        """Return the queries' indices, starting with the query on which the model does worst.

        Unwanted answers come first, from the lowest loss up. The others follow, from the highest loss down.
        """
        # The first sort orders the queries within each kind, and the second puts the unwanted answers in front.
        order = (self.rows.losses.cpu() * self.signs).argsort(stable=True)
        return order[self.signs[order].argsort(descending=True, stable=True)].tolist()


class Ranking(NamedTuple):
    """The indices of some training rows and their normalised scores, both of shape ``(queries, k)`` or ``(k,)``."""

    indices: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Influence:
    """One estimator's numbers, on the CPU. The dense ``scores`` have a size limit, however many queries there are.

    Attributes:
        harm: For each row, ``sum_q sign_q * score(q, row)`` over the queries, with unnormalised scores. With no
            queries, it is the row's self-influence.
        cosine_harm: The sum that gives ``harm``, with cosine-normalised scores. It is 0 with no queries.
        self_influence: Each row's unnormalised score for itself.
        highest: Each query's highest-scoring rows, the highest first.
        lowest: Each query's lowest-scoring rows, the lowest first.
        scores: The normalised scores of all rows for the ``dense_queries``, of shape ``(dense queries, rows)``.
        dense_queries: The indices of the queries in ``scores``. These are all queries, unless there are too many.
        group_scores: Each query's mean normalised score over the rows of each group, of shape ``(queries, groups)``.
        residual: How far an iterative estimator is from convergence, or ``None`` for the other estimators.
    """

    harm: Tensor
    cosine_harm: Tensor
    self_influence: Tensor
    highest: Ranking
    lowest: Ranking
    scores: Tensor
    dense_queries: Tensor
    group_scores: Tensor
    residual: float | None = None


class GroupMap(NamedTuple):
    """The mean normalised score for each pair of groups. ``scores`` has shape ``(query groups, row groups)``."""

    query_groups: Sequence[str]
    row_groups: Sequence[str]
    scores: Tensor


class Flags(NamedTuple):
    """The training rows that the user should look at.

    Attributes:
        is_flagged: A mask of shape ``(rows,)``.
        rule: A sentence for the user that says which rows are flagged.
        formulas: Sentences that say how the rule's thresholds were computed, if it has any.
    """

    is_flagged: Tensor
    rule: str
    formulas: str = ""


class TokenSpan(NamedTuple):
    """A part of a row, such as ``prompt`` or ``reply 2``, with the text of each token and its part of the score."""

    name: str
    tokens: Sequence[str]
    scores: Sequence[float]


class Attribution(NamedTuple):
    """A row's normalised score for a query, split by token.

    Attributes:
        spans: The row's prompts and replies.
        remainder: The part of the score that belongs to no word, such as that of a classifier's head or of ``[CLS]``.
    """

    spans: Sequence[TokenSpan]
    remainder: float


@dataclass(frozen=True)
class InfluenceResult:
    """Everything that a run reports for one estimator.

    Attributes:
        influence: The scores and their sums.
        train: The training rows that were scored.
        queries: The queries that were scored.
        flags: The rows that the user should look at.
        settings: The options and fingerprints that the result depends on.
        group_map: The mean scores by group, if rows and queries have groups.
        attributions: The scores by token, for some pairs of a query's index and a row's index.
        metrics: Those of ``top1``, ``cover``, ``auc`` and ``residual`` that apply. The first three say how well
            the scores find the rows of a query's own group, and the last is ``Influence.residual``. The word-overlap
            baseline's are under ``lexical/top1`` and so on.
        caveats: Sentences that tell the user why this run's scores may mislead.
        audit: The audit of the training rows, if the run made one. The reports then lead with its findings.
        run: The run that made the result, from which the reports put together the commands to run next.
    """

    influence: Influence
    train: ScoredRows
    queries: Queries
    flags: Flags
    settings: Mapping[str, Any]
    group_map: GroupMap | None = None
    attributions: Mapping[tuple[int, int], Attribution] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    caveats: Sequence[str] = ()
    audit: AuditResult | None = None
    run: AuditedRun | None = None

    @property
    def harm_meaning(self) -> str:
        """A sentence that tells the user what harm measures, which depends on the roles of the queries."""
        if len(self.queries) == 0:
            return (
                "There were no queries, so harm is self-influence: how much training on a row lowers its own loss. "
                "That finds unusual rows, and misses a fault that many rows share."
            )
        effects = []
        if any(role not in WANTED_ROLES for role in self.queries.roles):
            effects.append("lowers the loss of the unwanted answers")
        if "trusted" in self.queries.roles:
            effects.append("raises the loss of the trusted answers")
        if "held_out" in self.queries.roles:
            effects.append("raises the loss of the held-out rows")
        return f"Harm estimates how much training on a row {' and '.join(effects)}, summed over the queries."

    def most_harmful(self, count: int) -> list[int]:
        """Return the indices of up to ``count`` rows whose harm is above 0, the most harmful first."""
        harm = self.influence.harm
        top = harm.argsort(descending=True, stable=True)[:count]
        return top[harm[top] > 0].tolist()

    def top_contributors(self, query: int) -> Ranking:
        """Return the rows that do the most harm on one query, the most harmful first.

        For a trusted or held-out answer these are the rows with the most negative scores, which raise its loss. For
        any other answer they are the rows with the most positive scores, which teach it.
        """
        sign = self.queries.signs[query]
        ranking = self.influence.lowest if sign < 0 else self.influence.highest
        is_harmful = ranking.scores[query] * sign > 0
        return Ranking(ranking.indices[query][is_harmful], ranking.scores[query][is_harmful])
