"""What data, models and methods say to each other about rows.

A row's id is its position in the user's input, counted from 0 before any drop, split, shuffle or shard.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_lora.core.fingerprints import fingerprint

IGNORE_INDEX = -100
"""The label of a position that carries no loss."""
DATA_SAMPLE = "data_sample"
"""The key under which checkpoints and manifests hold the ``content_sample`` of their training rows."""


def is_same_content(first: str | None, second: str | None) -> bool:
    """Return whether two values of ``Rows.content_sample`` agree. A missing one agrees with any."""
    return first is None or second is None or first == second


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
    residual: Tensor
    """``(rows, classes)``: the probabilities, less 1 at the highest. Over 1,024 classes are folded into as many."""


class RowLogits(NamedTuple):
    """The logits ``(targets, classes)`` at the true entries of ``mask``, which is ``(rows, positions)``."""

    logits: Tensor
    mask: Tensor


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
        span: How many rows the input has, which no id reaches.
        has_groups: Whether the user has said where each row's group is.
    """

    ids: Sequence[int]
    lengths: Sequence[int] | None
    fingerprint: str
    span: int
    has_groups = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def checksum(self) -> str:
        """Changes when any row's content does, also where finding that out takes a pass over the rows."""
        return self.fingerprint

    @property
    def content_sample(self) -> str | None:
        """A digest of some of the rows, if their content is fixed and ``fingerprint`` does not cover it."""
        return None

    @property
    def input_fingerprint(self) -> str:
        """Of what the ids point into, whatever model the rows were made for."""
        return self.checksum

    def subset(self, ids: Sequence[int]) -> Self:
        """Those of ``ids`` that are here."""
        part = copy.copy(self)
        part.ids, part.lengths = self.among(ids)
        part.fingerprint = fingerprint(self.fingerprint, torch.tensor(part.ids))
        return part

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

    @property
    def has_references(self) -> bool:
        return "response" in self.describe(self.ids[0]).fields

    def references(self, row: int) -> Sequence[str]:
        """The answers that count as right."""
        return [self.describe(row).fields["response"]]

    def record(self, row: int) -> dict[str, Any]:
        """The row as the user gave it, as far as JSON can hold that."""
        return {"row": row, **self.describe(row).fields}
