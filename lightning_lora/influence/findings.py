"""One estimator's scores joined to the rows that they are about: what the files, the report and the summary show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_lora.influence.metrics import Cover, GroupAUC, Top1
from lightning_lora.influence.scoring import Influence, Normalization, QueryKind
from lightning_lora.rows import RowText

SIGN = "A positive score means that training on the row lowers the query's loss."


@dataclass(frozen=True)
class ScoredRows:
    """Training rows or queries, by ascending id, and the ids left out for a non-finite loss or gradient."""

    ids: Tensor
    losses: Tensor
    targets: Tensor
    texts: Sequence[RowText]
    non_finite: Sequence[int]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def files(self) -> list[str]:
        return list(dict.fromkeys(text.file for text in self.texts if text.file))

    def line(self, index: int) -> str:
        """With its file in front, where there are several."""
        text = self.texts[index]
        parts = [text.file if len(self.files) > 1 else None, text.line]
        return ":".join(str(part) for part in parts if part is not None)

    def place(self, index: int) -> str:
        line = self.line(index)
        return f"row {int(self.ids[index])}" + (f" ({'line ' * line.isdigit()}{line})" if line else "")


def notable_queries(losses: Tensor, kind: QueryKind, most: int = 5) -> list[int]:
    """The queries that went worst: trusted answers with the highest loss, or unwanted ones with the lowest."""
    return losses.argsort(descending=kind == "trusted", stable=True)[:most].tolist()


@dataclass(frozen=True)
class Findings:
    """``answers`` has the model's own answer to some queries, by their index. ``settings`` made the result."""

    influence: Influence
    train: ScoredRows
    queries: ScoredRows
    answers: Mapping[int, str]
    normalize: Normalization
    query_kind: QueryKind
    settings: Mapping[str, Any]

    @cached_property
    def scores(self) -> Tensor:
        return self.influence.normalized(self.normalize).float()

    @cached_property
    def harm(self) -> Tensor:
        return self.influence.harm(self.query_kind)

    @property
    def harm_meaning(self) -> str:
        if len(self.queries) == 0:
            return "There were no queries, so harm is self-influence: it finds unusual rows, not a consistent fault."
        effect = "raises the loss of the trusted" if self.query_kind == "trusted" else "lowers the loss of the unwanted"
        return f"Harm is how much training on a row {effect} answers, by the unnormalised scores."

    def most_harmful(self, most: int) -> list[int]:
        """Of the rows that do harm at all."""
        top = self.harm.argsort(descending=True, stable=True)[:most]
        return top[self.harm[top] > 0].tolist()

    @cached_property
    def metrics(self) -> dict[str, float]:
        """``top1``, ``cover`` and ``auc`` where rows and queries have groups, and LiSSA's residual."""
        metrics = {} if self.influence.residual is None else {"residual": self.influence.residual}
        codes: dict[str, int] = {}
        # A row with no group is in no query's group, and a query with none is passed over.
        train, queries = (
            torch.tensor([codes.setdefault(text.group, len(codes)) if text.group else missing for text in rows.texts])
            for rows, missing in ((self.train, -1), (self.queries, -2))
        )
        for name, kind in (("top1", Top1), ("cover", Cover), ("auc", GroupAUC)):
            metric = kind(sync_on_compute=False)
            metric.update(self.scores, queries, train)
            if metric.queries:
                metrics[name] = float(metric.compute())
        return metrics
