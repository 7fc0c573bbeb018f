"""What is kept of the scores as the training rows stream past, so that the whole matrix need never be held."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.influence.result import Influence, Ranking

Normalization = Literal["none", "train", "cosine"]

MATRIX_VALUES = 2**25
"""The most scores that are kept whole."""
TOP_K = 100


def normalized(
    scores: Tensor, self_influence: Tensor, query_self_influence: Tensor, normalize: Normalization
) -> Tensor:
    """``(queries, rows)``, over the root of the row's self-influence (``train``) and the query's too (``cosine``)."""
    if normalize != "none":
        scores = scores * _inverse_root(self_influence)
    return scores * _inverse_root(query_self_influence)[:, None] if normalize == "cosine" else scores


def _inverse_root(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.rsqrt(), 0)


@dataclass(frozen=True)
class ScoreOptions:
    """``groups`` has a code from 0 for each training row that has one of the groups to sum over, and else -1."""

    normalize: Normalization = "cosine"
    top_k: int = TOP_K
    groups: Tensor | None = None


class ScoreAccumulator:
    """Takes the rows in any order. Those that never come, because they are not finite, are left out of the result.

    Args:
        ids: Of all training rows, ascending.
        signs: For each query, what turns its scores into harm.
    """

    def __init__(self, ids: Tensor, signs: Tensor, keeping: ScoreOptions) -> None:
        self.ids, self._signs, self._keeping = ids, signs.double(), keeping
        rows, queries, groups = len(ids), len(signs), keeping.groups
        self._columns = torch.zeros(6, rows, dtype=torch.float64)
        self._is_seen, self._losses, self._targets, self.self_influence, *self._sums = self._columns
        # Beyond the limit, some queries are still kept whole for the metrics of groups, which rank every row.
        whole = queries if queries * rows <= MATRIX_VALUES else 0 if groups is None else MATRIX_VALUES // rows
        self._whole_queries = torch.arange(whole) * queries // max(whole, 1)
        self._scores = torch.zeros(whole, rows)
        self._group_sums = torch.zeros(queries, 0 if groups is None else int(groups.max()) + 1, dtype=torch.float64)
        self._highest = self._lowest = Ranking(torch.empty(queries, 0, dtype=torch.int64), torch.empty(queries, 0))

    def add(self, chunk: RowGradients, scores: Tensor, self_influence: Tensor, query_self_influence: Tensor) -> None:
        """``scores`` is ``(queries, rows)``, and not normalised."""
        at, keeping = torch.searchsorted(self.ids, chunk.rows), self._keeping
        cosines = normalized(scores, self_influence, query_self_influence, "cosine")
        facts = (torch.ones(len(at)), chunk.losses, chunk.targets, self_influence)
        sums = (self._signs @ scores, self._signs @ cosines)
        self._columns[:, at] = torch.stack([column.double() for column in (*facts, *sums)])

        shown = normalized(scores, self_influence, query_self_influence, keeping.normalize)
        if keeping.groups is not None:
            codes = keeping.groups[at]
            self._group_sums.index_add_(1, codes[codes >= 0], shown[:, codes >= 0])
        found = Ranking(at.expand(shown.shape), shown.float())
        self._scores[:, at] = found.scores[self._whole_queries]
        self._highest = _best(keeping.top_k, True, self._highest, found)
        self._lowest = _best(keeping.top_k, False, self._lowest, found)

    def gather(self, ranks: DistributedContext) -> None:
        """Add in what the other ranks saw. Call this once, after the last rows."""
        if ranks.world_size == 1:
            return
        for total in (self._columns, self._scores, self._group_sums):
            if total.numel():
                total.copy_(ranks.all_reduce(total))
        if len(self._signs):
            self._highest, self._lowest = (
                _best(self._keeping.top_k, largest, Ranking(*(ranks.concatenate(part.T).T for part in ranking)))
                for largest, ranking in ((True, self._highest), (False, self._lowest))
            )

    def rows(self) -> RowGradients:
        """Those that were scored, by ascending id."""
        return RowGradients(self.ids, self._losses.float(), self._targets.long(), {}).select(self._is_seen > 0)

    def influence(self, residual: float | None = None) -> Influence:
        is_seen, groups = self._is_seen > 0, self._keeping.groups
        harm, cosine_harm = (column[is_seen] for column in self._sums)
        self_influence, indices = self.self_influence[is_seen], is_seen.cumsum(0) - 1
        codes = torch.empty(0, dtype=torch.int64) if groups is None else groups[is_seen & (groups >= 0)]
        return Influence(
            harm=harm if len(self._signs) else self_influence,
            cosine_harm=cosine_harm,
            self_influence=self_influence,
            highest=Ranking(indices[self._highest.indices], self._highest.scores),
            lowest=Ranking(indices[self._lowest.indices], self._lowest.scores),
            scores=self._scores if is_seen.all() else self._scores[:, is_seen],
            whole_queries=self._whole_queries,
            group_scores=self._group_sums / codes.bincount(minlength=self._group_sums.shape[1]).clamp(min=1),
            residual=residual,
        )


def _best(k: int, largest: bool, *rankings: Ranking) -> Ranking:
    indices, scores = (torch.cat(parts, 1) for parts in zip(*rankings, strict=True))
    scores, chosen = scores.topk(min(k, scores.shape[1]), largest=largest)
    return Ranking(indices.gather(1, chosen), scores)
