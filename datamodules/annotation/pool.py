"""Training rows as a pool to select from: with their labels, with those hidden, and with labels that came later."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.messages import read_turns
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids

_SOURCES = ("source", "task")
_STRAY_SHARE = 0.01


class PoolRows:
    """Rows that all have their labels, which are hidden until a row is chosen.

    Attributes:
        answered: The rows that have labels in the input.
        is_annotated: Whether people are to give the missing labels.
    """

    is_annotated = False

    def __init__(self, answered: Rows) -> None:
        self.answered = answered

    @property
    def ids(self) -> Ids:
        return np.asarray(self.answered.ids, dtype=np.int64)

    @property
    def unlabeled_view(self) -> Rows:
        """Without labels, where there is a way to take them out."""
        return self.answered

    def labeled(self, ids: Sequence[int]) -> Rows:
        return self.answered.subset(ids)

    def record(self, row: int) -> dict[str, Any]:
        return self.answered.record(row)

    def source(self, row: int) -> str | None:
        return self.answered.describe(row).fields.get("source")


class TextPoolRows(PoolRows):
    """Rows of text, of which some may lack their label.

    Attributes:
        labels: A row's id -> the label that people gave it.
        answer_field: ``label`` or ``response``.
    """

    answered: TokenizedRows

    def __init__(self, answered: TokenizedRows, held_out: Sequence[int], annotate: bool | None) -> None:
        super().__init__(answered)
        self._held_out, self._layout = held_out, answered.layout
        lacking = answered.unanswered
        self.is_annotated = lacking > _STRAY_SHARE * (lacking + len(answered)) if annotate is None else annotate
        if not (lacking if self.is_annotated else len(answered)):
            problem = "has a label in every row" if self.is_annotated else "has no labels"
            raise InputError(f"active_learning.annotate is {annotate}, and {answered.table.name} {problem}. Unset it.")
        self.answer_field = "label" if self._layout.name.endswith("_label") else "response"
        self.labels: dict[int, str] = {}
        self._tokens: dict[int, Encoded] = {}
        self._source = next((name for name in _SOURCES if name in self._layout.unused), None)

    @cached_property
    def ids(self) -> Ids:
        if not self.is_annotated:
            return super().ids
        return np.setdiff1d(np.union1d(super().ids, self.unlabeled_view.ids), self._held_out)

    @cached_property
    def unlabeled_view(self) -> TokenizedRows:
        return self.answered.without_answers(only_as_far=not self.is_annotated)

    def example(self, row: int) -> Example:
        return self._layout.example(self.answered.table.record(row))

    def label(self, row: int) -> str:
        """The one that the row has so far, or an empty one."""
        return self.labels.get(row) or self.example(row).fields[self.answer_field]

    def add_label(self, row: int, label: str) -> None:
        """Errors go on from the place of the label."""
        self._tokens[row], self.labels[row] = self.answered.encode(self.example(row).with_answer(label)), label

    def labeled(self, ids: Sequence[int]) -> Rows:
        return self.answered.with_answers(self.labels, self._tokens).subset(ids)

    def record(self, row: int) -> dict[str, Any]:
        return self.answered.table.in_original_form(self._completed(row))

    def source(self, row: int) -> str | None:
        if self.answered.has_groups:
            return self._layout.group(self._completed(row))
        return self._source and (str(self.answered.table.record(row).get(self._source) or "").strip() or None)

    def _completed(self, row: int) -> dict[str, Any]:
        record, columns = self.answered.table.record(row), self._layout.columns
        if row not in self.labels:
            return record
        if "messages" not in columns:
            return record | {columns.get(self.answer_field, self.answer_field): self.labels[row]}
        turns = read_turns(record[columns["messages"]], columns["messages"])
        asked = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        return record | {columns["messages"]: [*asked, {"role": "assistant", "content": self.labels[row]}]}


def pool_rows(data: RowDataModule, annotate: bool | None) -> PoolRows:
    if "train" not in data.splits:
        raise InputError("data.train is not set; give the pool to select from.")
    train, validation = data.splits["train"], data.splits.get("validation")
    if isinstance(train, TokenizedRows):
        return TextPoolRows(train, validation.ids if validation is not None and train.held_out else (), annotate)
    if annotate:
        raise InputError(
            "active_learning.annotate is set, and new labels cannot be put into a data set that is not ours. Use "
            "PromptDataModule or ClassificationDataModule."
        )
    return PoolRows(train)
