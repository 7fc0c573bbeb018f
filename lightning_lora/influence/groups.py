"""What a group for each row tells about the scores: the metrics, and the map of groups against groups."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_lora.influence.metrics import Cover, GroupAUC, Top1
from lightning_lora.influence.result import GroupMap, Influence

_MAPPED = 100


class Groups:
    """The training rows' groups as codes, from the largest group down. A row with none has -1."""

    def __init__(self, names: Iterable[str | None]) -> None:
        names = list(names)
        self._names = [name for name, _ in Counter(filter(None, names)).most_common()]
        self._codes: dict[str | None, int] = {name: code for code, name in enumerate(self._names)}
        self._train = torch.tensor([self._codes.get(name, -1) for name in names])

    @property
    def mapped(self) -> Tensor:
        """The codes of the rows whose group is among the largest, and -1 for the others."""
        return self._train.where(self._train < _MAPPED, -1)

    def metrics(self, influence: Influence, is_scored: Tensor, queries: Sequence[str | None]) -> dict[str, float]:
        """A query with no group, or with one that no row has, is passed over."""
        codes = torch.tensor([self._codes.get(name, -2) for name in queries], dtype=torch.int64)
        found = {}
        for name, kind in (("top1", Top1), ("cover", Cover), ("auc", GroupAUC)):
            metric = kind(sync_on_compute=False)
            metric.update(influence.scores, codes[influence.whole_queries], self._train[is_scored])
            if metric.queries:
                found[name] = float(metric.compute())
        return found

    def map(self, influence: Influence, queries: Sequence[str | None]) -> GroupMap | None:
        down = sorted(name for name, _ in Counter(filter(None, queries)).most_common(_MAPPED))
        across = sorted(self._names[:_MAPPED])
        if not down or not across:
            return None
        means = [influence.group_scores[torch.tensor([name == group for name in queries])].mean(0) for group in down]
        return GroupMap(down, across, torch.stack(means)[:, [self._codes[name] for name in across]].float())
