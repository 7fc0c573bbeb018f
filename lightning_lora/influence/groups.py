"""Checking the scores against the groups that the user gave the rows, such as their topics or their sources.

A query's highest scores should go to the training rows of its own group. The *map* is the report's heat map of the mean
score for each pair of a query group and a row group. A group's *code* is its number.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_lora.influence.metrics import Cover, GroupAUC, Top1
from lightning_lora.influence.result import GroupMap, Influence

_MAX_MAPPED_GROUPS = 100
_ROW_WITHOUT_GROUP = -1
_QUERY_WITHOUT_GROUP = -2
"""This differs from the code of a row without a group, so that the two do not count as one group."""


class Groups:
    """The groups of the training rows, numbered from 0 for the largest group.

    Args:
        names: The group of each training row, or ``None`` for a row that has none.
    """

    def __init__(self, names: Iterable[str | None]) -> None:
        names = list(names)
        self._names = _by_size(names)
        self._codes: dict[str | None, int] = {name: code for code, name in enumerate(self._names)}
        self._row_codes = torch.tensor([self._codes.get(name, _ROW_WITHOUT_GROUP) for name in names])

    @property
    def mapped_codes(self) -> Tensor:
        """The number of each row's group if it is one of the 100 largest, which the map shows, and otherwise -1."""
        return self._row_codes.where(self._row_codes < _MAX_MAPPED_GROUPS, _ROW_WITHOUT_GROUP)

    def metrics(self, influence: Influence, is_scored: Tensor, query_groups: Sequence[str | None]) -> dict[str, float]:
        """Return ``top1``, ``cover`` and ``auc``, or nothing if no query is in a group that training rows have.

        Each says how well the scores find the training rows of a query's own group. ``cover`` is the share of that
        group's ``n`` rows that are among the query's ``n`` highest-scoring rows.

        Args:
            influence: The scores.
            is_scored: A mask over all training rows, which is true for those that ``influence`` covers.
            query_groups: The group of each query.
        """
        codes = torch.tensor([self._codes.get(name, _QUERY_WITHOUT_GROUP) for name in query_groups], dtype=torch.int64)
        values = {}
        for name, metric_class in (("top1", Top1), ("cover", Cover), ("auc", GroupAUC)):
            metric = metric_class(sync_on_compute=False)
            # If there are many queries, `scores` covers only those at the indices `dense_queries`.
            metric.update(influence.scores, codes[influence.dense_queries], self._row_codes[is_scored])
            if metric.queries > 0:
                values[name] = float(metric.compute())
        return values

    def group_map(self, influence: Influence, query_groups: Sequence[str | None]) -> GroupMap | None:
        """Return the mean score for each pair of a query group and a row group, or ``None`` if either has no groups."""
        query_names = sorted(_by_size(query_groups)[:_MAX_MAPPED_GROUPS])
        row_names = sorted(self._names[:_MAX_MAPPED_GROUPS])
        if not query_names or not row_names:
            return None
        means = []
        for name in query_names:
            is_in_group = torch.tensor([group == name for group in query_groups])
            means.append(influence.group_scores[is_in_group].mean(0))
        columns = [self._codes[name] for name in row_names]
        return GroupMap(query_names, row_names, torch.stack(means)[:, columns].float())


def _by_size(groups: Iterable[str | None]) -> list[str]:
    """Return the distinct names of the groups, the most frequent first."""
    return [name for name, _ in Counter(filter(None, groups)).most_common()]
