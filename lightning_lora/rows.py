"""What data, models and methods say to each other about rows.

A row's id is its position in the user's input, counted from 0 before any drop, split, shuffle or shard.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

IGNORED = -100
"""The label of a position that carries no loss."""


class RowLosses(NamedTuple):
    """Each row's loss, summed over its targets, and its number of targets. Both have shape ``(rows,)``."""

    loss: Tensor
    targets: Tensor


class RowFeatures(NamedTuple):
    """How a model sees each row. The uncertainties are means over the row's targets, of shape ``(rows,)``."""

    hidden: Tensor
    """``(rows, width)``: the last hidden state at the position that predicts the first target."""
    pooled: Tensor
    """``(rows, width)``: the mean of the last hidden state over the row's tokens."""
    entropy: Tensor
    """Of the predicted distribution, in nats."""
    confidence: Tensor
    """The highest probability."""
    margin: Tensor
    """The highest probability less the second highest."""


@dataclass(frozen=True)
class RowText:
    """A row as its owner knows it.

    ``fields`` holds ``prompt`` and ``response``; or ``text``; or ``text``, perhaps ``text_pair``, and ``label``.
    """

    file: str | None = None
    line: int | None = None
    group: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)

    @property
    def answer_field(self) -> str | None:
        """The field that a model is asked for, if there is one."""
        return next((name for name in ("response", "label") if name in self.fields), None)


class Rows(ABC):
    """The usable rows of one split.

    Attributes:
        ids: The rows' ids, ascending. Dropped rows leave gaps.
        lengths: Each row's number of tokens, in the order of ``ids``; ``None`` where that is not known.
        fingerprint: Changes when the rows do.
        has_groups: Whether the user has said where each row's group is.
    """

    ids: Sequence[int]
    lengths: Sequence[int] | None
    fingerprint: str
    has_groups = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def checksum(self) -> str:
        """Changes when any row's content does, also where finding that out takes a pass over the rows."""
        return self.fingerprint

    def among(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int] | None]:
        """Those of ``ids`` that are here, ascending, and their lengths."""
        is_in = np.isin(self.ids, ids)
        lengths = None if self.lengths is None else np.asarray(self.lengths)[is_in].tolist()
        return np.asarray(self.ids)[is_in].tolist(), lengths

    @abstractmethod
    def batch(self, ids: Sequence[int]) -> Any:
        """Collate these rows. No ids give an idle batch, which keeps a process in step with the others."""

    def describe(self, row: int) -> RowText:
        return RowText()
