"""One estimator's scores joined to the rows that they are about: what the files, the report and the summary show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_lora.core.rows import RowText

SIGN = "A positive score means that training on the row lowers the query's loss."

QueryRole = Literal["trusted", "unwanted", "corrected", "own"]
"""A right answer; one that the model should not give; such an answer less its correction; or the model's own answer."""


@dataclass(frozen=True)
class ScoredRows:
    """Training rows or queries, by ascending id. Everything else refers to a row by its index here.

    Attributes:
        describe: A row's id -> its text, which is read when it is asked for.
        non_finite: The ids that were left out for a non-finite loss or gradient.
    """

    ids: Tensor
    losses: Tensor
    targets: Tensor
    describe: Callable[[int], RowText]
    non_finite: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def text(self, index: int) -> RowText:
        return self.describe(int(self.ids[index]))

    @cached_property
    def has_several_files(self) -> bool:
        return len(self) > 0 and self.text(0).file != self.text(-1).file

    def line(self, text: RowText) -> str:
        """With its file in front, where there are several."""
        parts = [text.file if self.has_several_files else None, text.line]
        return ":".join(str(part) for part in parts if part is not None)

    def place(self, index: int) -> str:
        line = self.line(self.text(index))
        return f"row {int(self.ids[index])}" + (f" ({'line ' * line.isdigit()}{line})" if line else "")


@dataclass(frozen=True)
class Queries:
    """What was asked, and how the model does on it. The text of a corrected query has a field ``correction``.

    Attributes:
        roles: Each query's role.
        base_losses: Each query's loss with the adapter off, or ``None`` if there is no such model.
        answers: The model's own answer to some queries, by their index.
    """

    rows: ScoredRows
    roles: Sequence[QueryRole]
    base_losses: Tensor | None = None
    answers: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def signs(self) -> Tensor:
        """What turns a query's scores into harm: -1 for a trusted answer, and 1 for the others."""
        return torch.tensor([-1.0 if role == "trusted" else 1.0 for role in self.roles])

    def worst_first(self) -> list[int]:
        """Unwanted answers from the lowest loss up, and then trusted ones from the highest loss down."""
        order = (self.rows.losses.cpu() * self.signs).argsort(stable=True)
        return order[self.signs[order].argsort(descending=True, stable=True)].tolist()


class Ranking(NamedTuple):
    """For each query, some training rows' indices and their normalised scores, both ``(queries, k)``."""

    indices: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Influence:
    """One estimator's result, on the CPU. Its size does not grow with queries times rows beyond a fixed limit.

    Attributes:
        harm: For each row, the sum over queries of its unnormalised score times the query's sign. With no queries,
            its self-influence.
        cosine_harm: The same sum, of cosines. 0 with no queries.
        self_influence: ``x^T P x`` of each row.
        highest: Each query's best-scored rows, the best first.
        lowest: Its worst-scored rows, the worst first.
        scores: The normalised scores of all rows for the queries ``whole_queries``: all queries, unless too many.
        group_scores: ``(queries, groups)``: each query's mean normalised score over the rows of each group.
        residual: LiSSA's largest relative residual over queries and blocks; ``None`` for the other estimators.
    """

    harm: Tensor
    cosine_harm: Tensor
    self_influence: Tensor
    highest: Ranking
    lowest: Ranking
    scores: Tensor
    whole_queries: Tensor
    group_scores: Tensor
    residual: float | None = None


class GroupMap(NamedTuple):
    """``scores`` is the mean normalised score of each group of queries (down) for each group of rows (across)."""

    query_groups: Sequence[str]
    row_groups: Sequence[str]
    scores: Tensor


class Flags(NamedTuple):
    """Which rows are flagged, and a sentence that says by what rule."""

    is_flagged: Tensor
    rule: str


class Stretch(NamedTuple):
    """A turn of a row, such as ``prompt`` or ``reply 2``: its tokens' texts, and the score that each carries."""

    name: str
    tokens: Sequence[str]
    scores: Sequence[float]


class Attribution(NamedTuple):
    """A row's normalised score for a query, token by token. ``rest`` is the part that belongs to no token."""

    stretches: Sequence[Stretch]
    rest: float


@dataclass(frozen=True)
class InfluenceResult:
    """All that a run has to tell about one estimator.

    Attributes:
        attributions: For some pairs of a query's index and a row's.
        metrics: Some of ``top1``, ``cover``, ``auc`` and ``residual``; and of the floor, ``lexical/top1`` and so on.
        doubts: Sentences on why this run's scores may mislead.
        settings: What made the result.
    """

    influence: Influence
    train: ScoredRows
    queries: Queries
    flags: Flags
    settings: Mapping[str, Any]
    group_map: GroupMap | None = None
    attributions: Mapping[tuple[int, int], Attribution] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    doubts: Sequence[str] = ()

    @property
    def harm_meaning(self) -> str:
        if len(self.queries) == 0:
            return "There were no queries, so harm is self-influence: it finds unusual rows, not a consistent fault."
        effects = {
            "raises the loss of the trusted" if role == "trusted" else "lowers the loss of the unwanted"
            for role in self.queries.roles
        }
        effect = " answers and ".join(sorted(effects))
        return f"Harm is how much training on a row {effect} answers, by the unnormalised scores."

    def most_harmful(self, most: int) -> list[int]:
        """Of the rows that do harm at all."""
        harm = self.influence.harm
        top = harm.argsort(descending=True, stable=True)[:most]
        return top[harm[top] > 0].tolist()

    def blamed(self, query: int) -> Ranking:
        """The rows that work most against a trusted query, or most for any other, as a ranking of one dimension."""
        return blamed(self.influence, self.queries, query)


def blamed(influence: Influence, queries: Queries, query: int) -> Ranking:
    indices, scores = (part[query] for part in (influence.lowest if queries.signs[query] < 0 else influence.highest))
    is_blamed = scores * queries.signs[query] > 0
    return Ranking(indices[is_blamed], scores[is_blamed])
