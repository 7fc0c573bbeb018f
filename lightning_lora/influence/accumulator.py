"""Running summaries of the scores, so that the whole matrix of queries by training rows need never be in memory.

A *query* is an example that the user asks about. A training row's *score* for a query estimates how much training on
the row lowers the query's loss. A row's *harm* is the sum of its scores over the queries, signed so that a higher value
is worse. Its *cosine harm* is that sum after each score is normalised to a cosine. Its *self-influence* is its score
with itself as the query. A *group* is a row's value in ``data.group_column``, such as its topic.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.influence.result import Influence, Ranking

Normalization = Literal["none", "train", "cosine"]

MATRIX_VALUES = 2**25
"""The largest number of scores that are kept as a dense matrix."""
TOP_K = 100


def normalize_scores(
    scores: Tensor, self_influence: Tensor, query_self_influence: Tensor, normalize: Normalization
) -> Tensor:
    """Scale scores of shape ``(queries, rows)``. Where a divisor is 0, the result is 0.

    ``train`` divides by the square root of the row's self-influence, and ``cosine`` by that of the query's too.

    Example:
        >>> normalize_scores(torch.tensor([[4.0]]), torch.tensor([4.0]), torch.tensor([16.0]), "cosine")
        tensor([[0.5000]])
    """
    if normalize != "none":
        scores = scores * _inverse_sqrt(self_influence)
    if normalize == "cosine":
        scores = scores * _inverse_sqrt(query_self_influence)[:, None]
    return scores


def _inverse_sqrt(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.rsqrt(), 0)


@dataclass(frozen=True)
class ScoreOptions:
    """What is kept of the scores.

    Attributes:
        normalize: How the scores that are kept are scaled. This changes neither kind of harm.
        top_k: The number of highest-scoring and of lowest-scoring rows that are kept for each query.
        groups: The number of each training row's group, counted from 0, for the mean score by group. A row that
            belongs to none of those groups has -1.
    """

    normalize: Normalization = "cosine"
    top_k: int = TOP_K
    groups: Tensor | None = None


class ScoreAccumulator:
    """One estimator's scores, summarised as chunks of training rows arrive in any order.

    Rows that never arrive, because their gradients are not finite, are left out of the result.

    Args:
        ids: The ids of all training rows, in ascending order.
        signs: For each query, the factor 1 or -1 that turns its scores into harm.
        options: What is kept of the scores.
    """

    def __init__(self, ids: Tensor, signs: Tensor, options: ScoreOptions) -> None:
        self.ids = ids
        self._signs = signs.double()
        self._options = options
        rows = len(ids)
        queries = len(signs)

        # The six values for each row are views of one tensor, so that a single call adds them up over the ranks.
        self._per_row = torch.zeros(6, rows, dtype=torch.float64)
        self._seen, self._losses, self._targets, self.self_influence, self._harm, self._cosine_harm = self._per_row

        self._dense_queries = _choose_dense_queries(queries, rows, has_groups=options.groups is not None)
        self._scores = torch.zeros(len(self._dense_queries), rows)
        group_count = 0 if options.groups is None else int(options.groups.max()) + 1
        self._group_sums = torch.zeros(queries, group_count, dtype=torch.float64)
        # The rankings start empty. Until `influence` converts them, they refer to a row by its position in `ids`.
        self._highest = self._lowest = Ranking(torch.empty(queries, 0, dtype=torch.int64), torch.empty(queries, 0))

    def add(self, chunk: RowGradients, scores: Tensor, self_influence: Tensor, query_self_influence: Tensor) -> None:
        """Add a chunk's unnormalised scores, of shape ``(queries, rows)``. The chunk's gradients are not read."""
        options = self._options
        positions = torch.searchsorted(self.ids, chunk.rows)
        cosines = normalize_scores(scores, self_influence, query_self_influence, "cosine")
        self._seen[positions] = 1
        self._losses[positions] = chunk.losses.double()
        self._targets[positions] = chunk.targets.double()
        self.self_influence[positions] = self_influence.double()
        self._harm[positions] = self._signs @ scores
        self._cosine_harm[positions] = self._signs @ cosines

        normalized = normalize_scores(scores, self_influence, query_self_influence, options.normalize)
        if options.groups is not None:
            groups = options.groups[positions]
            self._group_sums.index_add_(1, groups[groups >= 0], normalized[:, groups >= 0])
        candidates = Ranking(positions.expand(normalized.shape), normalized.float())
        self._scores[:, positions] = candidates.scores[self._dense_queries]
        self._highest = _top_k([self._highest, candidates], options.top_k, largest=True)
        self._lowest = _top_k([self._lowest, candidates], options.top_k, largest=False)

    def all_reduce(self, ranks: DistributedContext) -> None:
        """Add in the rows that the other ranks scored. All ranks must call this once, after their last chunk."""
        if ranks.world_size == 1:
            return
        for total in (self._per_row, self._scores, self._group_sums):
            if total.numel():
                total.copy_(ranks.all_reduce(total))
        if len(self._signs):
            self._highest = _top_k([_all_gather(self._highest, ranks)], self._options.top_k, largest=True)
            self._lowest = _top_k([_all_gather(self._lowest, ranks)], self._options.top_k, largest=False)

    def rows(self) -> RowGradients:
        """Return the ids, losses and target counts of the rows that were scored, by ascending id.

        The result holds no gradients.
        """
        return RowGradients(self.ids, self._losses.float(), self._targets.long(), blocks={}).select(self._seen > 0)

    def influence(self, residual: float | None = None) -> Influence:
        """Return the result for the rows that were scored. Its rankings index those rows, and not all of ``ids``.

        ``residual`` is how far an iterative estimator was from convergence, and is only recorded in the result.
        """
        is_seen = self._seen > 0
        index_among_seen = is_seen.cumsum(0) - 1
        self_influence = self.self_influence[is_seen]
        groups = self._options.groups
        seen_groups = torch.empty(0, dtype=torch.int64) if groups is None else groups[is_seen & (groups >= 0)]
        group_sizes = seen_groups.bincount(minlength=self._group_sums.shape[1])
        return Influence(
            # Without queries there is no harm to measure, so the rows are ranked by their self-influence.
            harm=self._harm[is_seen] if len(self._signs) else self_influence,
            cosine_harm=self._cosine_harm[is_seen],
            self_influence=self_influence,
            highest=Ranking(index_among_seen[self._highest.indices], self._highest.scores),
            lowest=Ranking(index_among_seen[self._lowest.indices], self._lowest.scores),
            scores=self._scores if is_seen.all() else self._scores[:, is_seen],
            dense_queries=self._dense_queries,
            group_scores=self._group_sums / group_sizes.clamp(min=1),
            residual=residual,
        )


def _choose_dense_queries(queries: int, rows: int, has_groups: bool) -> Tensor:
    """Return the indices of the queries whose scores are kept for every row.

    These are all queries if the matrix is small enough. Otherwise some evenly spaced queries are kept if the rows have
    groups, because the metrics of groups have to rank every row.
    """
    if queries * rows <= MATRIX_VALUES:
        count = queries
    elif has_groups:
        count = MATRIX_VALUES // rows
    else:
        count = 0
    return torch.arange(count) * queries // max(count, 1)


def _top_k(rankings: list[Ranking], k: int, largest: bool) -> Ranking:
    """Merge the rankings, and keep each query's ``k`` largest or smallest scores."""
    indices = torch.cat([ranking.indices for ranking in rankings], dim=1)
    scores = torch.cat([ranking.scores for ranking in rankings], dim=1)
    best_scores, chosen = scores.topk(min(k, scores.shape[1]), largest=largest)
    return Ranking(indices.gather(1, chosen), best_scores)


def _all_gather(ranking: Ranking, ranks: DistributedContext) -> Ranking:
    """Return each query's candidates from all ranks, side by side."""
    return Ranking(ranks.concatenate(ranking.indices.T).T, ranks.concatenate(ranking.scores.T).T)
