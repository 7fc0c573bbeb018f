"""How well scores find the training rows of a query's own group.

Tied scores count as their expectation under a random order, so a file that is sorted by group earns nothing.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_lora.errors import InputError


def precision_at(scores: Tensor, relevant: Tensor, k: int) -> Tensor:
    """The share of the ``k`` best-scored rows that are ``relevant``, for one query."""
    threshold = scores.topk(k).values[-1]
    above, tied = scores > threshold, scores == threshold
    return (relevant[above].sum() + (k - above.sum()) * relevant[tied].float().mean()) / k


def roc_auc(scores: Tensor, relevant: Tensor) -> Tensor:
    """The chance that a relevant row outscores one that is not. NaN without rows of both kinds."""
    others, own = scores[~relevant].sort().values, scores[relevant]
    doubled_wins = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
    return doubled_wins.sum() / (2 * len(others) * len(own))


class _MeanOverQueries(Metric, ABC):
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    total: Tensor
    queries: Tensor

    def __init__(self, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("queries", torch.tensor(0), dist_reduce_fx="sum")

    @abstractmethod
    def _of_query(self, scores: Tensor, relevant: Tensor) -> Tensor: ...

    def update(self, scores: Tensor, query_groups: Tensor, train_groups: Tensor) -> None:
        """Add some queries. One whose group has no training row, or has them all, tells nothing and is passed over.

        Args:
            scores: ``(queries, train)``.
            query_groups: ``(queries,)``, integers.
            train_groups: ``(train,)``, integers.
        """
        if scores.shape != (len(query_groups), len(train_groups)):
            raise InputError(
                f"scores has shape {tuple(scores.shape)}; give (queries, train), which by the groups is "
                f"({len(query_groups)}, {len(train_groups)})."
            )
        for query_scores, group in zip(scores, query_groups, strict=True):
            relevant = train_groups == group
            if relevant.any() and not relevant.all():
                self.total += self._of_query(query_scores, relevant).to(self.total)
                self.queries += 1

    def compute(self) -> Tensor:
        return self.total / self.queries


class Top1(_MeanOverQueries):
    """The share of queries whose best-scored row is in their group.

    Example:
        >>> Top1()(torch.tensor([[0.9, 0.1], [0.8, 0.3]]), torch.tensor([0, 1]), torch.tensor([0, 1]))
        tensor(0.5000)
    """

    def _of_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return precision_at(scores, relevant, 1)


class Cover(_MeanOverQueries):
    """The share of a query's ``k`` best-scored rows that are in its group, ``k`` being the size of that group."""

    def _of_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return precision_at(scores, relevant, int(relevant.sum()))


class GroupAUC(_MeanOverQueries):
    """The ROC AUC with which a query's scores tell its group's rows from the others, averaged over queries."""

    def _of_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return roc_auc(scores, relevant)
