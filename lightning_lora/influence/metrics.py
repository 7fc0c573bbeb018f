"""Metrics of how well scores find the training rows of a query's own group.

Tied scores count as their expectation under a random order, so sorting a file by group does not raise a metric.

A *query* is an example that the user asks about, and a *group* is a known class of rows and queries, such as a topic.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_lora.errors import InputError

_STAND_IN_FOR_INFINITY = 1e300


def precision_at(scores: Tensor, relevant: Tensor, k: int) -> Tensor:
    """Return the fraction of the ``k`` highest-scoring rows that are ``relevant``. Both tensors have shape ``(rows,)``.

    Example:
        >>> precision_at(torch.tensor([0.9, 0.5, 0.5]), torch.tensor([True, True, False]), k=2)
        tensor(0.7500)
    """
    threshold = scores.topk(k).values[-1]
    above = scores > threshold
    tied = scores == threshold
    # The places that the rows above the threshold leave free are filled from the tied rows, at random.
    return (relevant[above].sum() + (k - above.sum()) * relevant[tied].float().mean()) / k


def roc_auc(scores: Tensor, relevant: Tensor) -> Tensor:
    """Return the probability that a ``relevant`` row scores higher than one that is not. Both kinds must occur."""
    # scikit-learn takes a second to import, and most runs have no use for it.
    from sklearn.metrics import roc_auc_score

    # scikit-learn refuses values that are not finite. NaN ranks highest, as it does in `topk`.
    limit = _STAND_IN_FOR_INFINITY
    finite = scores.detach().cpu().double().nan_to_num(nan=2 * limit, posinf=limit, neginf=-limit)
    return torch.tensor(roc_auc_score(relevant.cpu().numpy(), finite.numpy()))


class _MeanOverQueries(Metric, ABC):
    """A metric that is computed for each query and then averaged."""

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
    def _compute_for_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        """Return the metric for one query, where ``relevant`` marks the training rows of the query's group."""

    def update(self, scores: Tensor, query_groups: Tensor, train_groups: Tensor) -> None:
        """Add the scores of some queries to the metric.

        A query is skipped if no training row is in its group, or if all of them are.

        Args:
            scores: The score of each training row for each query, of shape ``(queries, train)``.
            query_groups: The group of each query as an integer, of shape ``(queries,)``.
            train_groups: The group of each training row as an integer, of shape ``(train,)``.
        """
        if scores.shape != (len(query_groups), len(train_groups)):
            raise InputError(
                f"scores has shape {tuple(scores.shape)}; give (queries, train), which by the groups is "
                f"({len(query_groups)}, {len(train_groups)})."
            )
        for query_scores, group in zip(scores, query_groups, strict=True):
            relevant = train_groups == group
            if relevant.any() and not relevant.all():
                self.total += self._compute_for_query(query_scores, relevant).to(self.total)
                self.queries += 1

    def compute(self) -> Tensor:
        return self.total / self.queries


class Top1(_MeanOverQueries):
    """The fraction of queries whose highest-scoring training row is in the query's own group.

    Example:
        >>> Top1()(torch.tensor([[0.9, 0.1], [0.8, 0.3]]), torch.tensor([0, 1]), torch.tensor([0, 1]))
        tensor(0.5000)
    """

    def _compute_for_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return precision_at(scores, relevant, 1)


class Cover(_MeanOverQueries):
    """The fraction of a query's ``k`` highest-scoring training rows that are in its own group, averaged over queries.

    ``k`` is the number of training rows in that group. This metric is also known as R-precision.
    """

    def _compute_for_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return precision_at(scores, relevant, int(relevant.sum()))


class GroupAUC(_MeanOverQueries):
    """The ROC AUC of a query's scores for telling the rows of its own group from the others, averaged over queries."""

    def _compute_for_query(self, scores: Tensor, relevant: Tensor) -> Tensor:
        return roc_auc(scores, relevant)
