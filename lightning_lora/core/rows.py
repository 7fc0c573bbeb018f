"""The types through which datamodules, modules and methods refer to rows.

A row's id is its position in the user's input, counted from 0 before any drop, split, shuffle or shard. Its
*targets* are what the model is trained to predict: the tokens of its response, or its label. Its *group* is its class
or source, from the column that ``data.group_column`` names.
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
    """Return whether two values of ``Rows.content_sample`` agree. ``None`` agrees with any value."""
    return first is None or second is None or first == second


class RowLosses(NamedTuple):
    """Each row's loss, summed over its targets, and its number of targets. Both have shape ``(rows,)``."""

    loss: Tensor
    targets: Tensor


class RowFeatures(NamedTuple):
    """A model's hidden states and uncertainty for each row.

    ``entropy``, ``confidence`` and ``margin`` are means over the row's targets, and have the shape ``(rows,)``.
    """

    hidden: Tensor
    """The last hidden state at the position that predicts the first target, with shape ``(rows, width)``."""
    pooled: Tensor
    """The mean of the last hidden state over the row's tokens, with shape ``(rows, width)``."""
    entropy: Tensor
    """The entropy of the predicted distribution, in nats."""
    confidence: Tensor
    """The highest probability."""
    margin: Tensor
    """The highest probability minus the second highest."""
    residual: Tensor
    """The probabilities minus the one-hot vector of the likeliest class, with shape ``(rows, classes)``.

    A vocabulary of more than 1,024 classes is projected down to 1,024.
    """


class RowLogits(NamedTuple):
    """The logits ``(targets, classes)`` at the true entries of ``mask``, which is ``(rows, positions)``."""

    logits: Tensor
    mask: Tensor


@dataclass(frozen=True)
class RowText:
    """A row as the user knows it: its file, its line, its group and its text.

    ``fields`` holds ``prompt`` and ``response`` for a conversation, and ``text`` for plain text. For a classifier it
    holds ``text``, ``label`` and perhaps ``text_pair``. A pair holds ``prompt``, ``chosen`` and ``rejected``.
    """

    file: str | None = None
    line: int | None = None
    group: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)

    @property
    def answer_field(self) -> str | None:
        """The name of the field that a model has to predict, if the row has one."""
        return next((name for name in ("response", "label") if name in self.fields), None)

    @property
    def is_pair(self) -> bool:
        """Whether the row has a chosen and a rejected reply."""
        return self.fields.keys() >= {"chosen", "rejected"}

    @property
    def input_fields(self) -> list[str]:
        """The texts other than the row's answer, or than its two replies."""
        answers = ("chosen", "rejected") if self.is_pair else (self.answer_field,)
        return [text for name, text in self.fields.items() if name not in answers]


class Rows(ABC):
    """The usable rows of one split.

    Attributes:
        ids: The rows' ids, ascending. Dropped rows leave gaps.
        lengths: Each row's number of tokens, in the order of ``ids``; ``None`` where that is not known.
        fingerprint: A digest that changes when the rows do.
        span: The number of rows in the input, including dropped ones. Every id is below it.
        has_groups: Whether the user has named a column that holds each row's group.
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
        """A digest that changes with any row's content. Unlike ``fingerprint``, it may take a pass over the rows."""
        return self.fingerprint

    @property
    def content_sample(self) -> str | None:
        """A digest of some of the rows, if their content is fixed and ``fingerprint`` does not cover it."""
        return None

    @property
    def input_fingerprint(self) -> str:
        """A digest of the input that the ids point into. It does not depend on the tokenizer or the model."""
        return self.checksum

    def subset(self, ids: Sequence[int]) -> Self:
        """Return a copy that has only the rows with these ids. Unknown ids are ignored."""
        part = copy.copy(self)
        part.ids, part.lengths = self.ids_and_lengths(ids)
        part.fingerprint = fingerprint(self.fingerprint, torch.tensor(part.ids))
        return part

    def ids_and_lengths(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int] | None]:
        """Return those of ``ids`` that these rows have, in ascending order, and their lengths if those are known."""
        is_in = np.isin(self.ids, ids)
        lengths = None if self.lengths is None else np.asarray(self.lengths)[is_in].tolist()
        return np.asarray(self.ids)[is_in].tolist(), lengths

    @abstractmethod
    def batch(self, ids: Sequence[int]) -> Any:
        """Collate these rows. An empty list gives a batch with no target, which keeps a process in step with others."""

    def describe(self, row: int) -> RowText:
        """Return a row's file, line and text, as far as they are known."""
        return RowText()

    @property
    def has_references(self) -> bool:
        """Whether the rows have responses that generated answers can be compared with."""
        return "response" in self.describe(self.ids[0]).fields

    def references(self, row: int) -> Sequence[str]:
        """Return the answers that count as right for a row."""
        return [self.describe(row).fields["response"]]

    def record(self, row: int) -> dict[str, Any]:
        """Return the row as the user gave it, as far as JSON can hold that."""
        return {"row": row, **self.describe(row).fields}
