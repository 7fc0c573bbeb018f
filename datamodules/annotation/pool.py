"""The pool of active learning: the training rows from which the next rows to label are selected.

The rows either have labels, which are hidden until a row is selected, or get them from annotators later.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.messages import read_turns
from lightning_lora.datamodules.formatting.pairs import PAIRS
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids

_SOURCE_COLUMNS = ("source", "task")
_MAX_ACCIDENTALLY_UNLABELED = 0.01
"""If a larger fraction of the rows has no label, people are by default asked to give the labels."""


class PoolRows:
    """A pool of any kind of rows. They all have their labels, which are hidden until a row is chosen.

    Only the subclass :class:`TextPoolRows` can hold rows without a label.

    Attributes:
        answered: The rows that have labels in the input.
        is_annotated: Whether people are to give the missing labels.
    """

    is_annotated = False

    def __init__(self, answered: Rows) -> None:
        self.answered = answered

    @property
    def ids(self) -> Ids:
        """The ids of the rows that may be chosen, ascending."""
        return np.asarray(self.answered.ids, dtype=np.int64)

    @property
    def unlabeled_view(self) -> Rows:
        """The rows without their labels, if there is a way to take those out, and otherwise with them."""
        return self.answered

    def labeled(self, ids: Sequence[int]) -> Rows:
        """Return the rows with these ids, with their labels, for training."""
        return self.answered.subset(ids)

    def record(self, row: int) -> dict[str, Any]:
        """Return a row as the user gave it, with any label that was added."""
        return self.answered.record(row)

    def source(self, row: int) -> str | None:
        """Return the name of the source that a row comes from, if it has one."""
        return self.answered.describe(row).fields.get("source")


class TextPoolRows(PoolRows):
    """A pool of tokenised rows, of which some may lack their label.

    Args:
        answered: The training rows that have labels in the input.
        held_out: The ids of the rows of the same table that are used for validation.
        annotate: The value of ``active_learning.annotate``.

    Attributes:
        labels: Maps a row's id to the label that people gave it.
        answer_field: The field that people fill in: ``label`` or ``response``.
    """

    answered: TokenizedRows

    def __init__(self, answered: TokenizedRows, held_out: Sequence[int], annotate: bool | None) -> None:
        super().__init__(answered)
        self._held_out = held_out
        self._layout = answered.layout
        unanswered_count = answered.unanswered  # Tokenising left these rows out, and counted them.
        has_many_unanswered = unanswered_count > _MAX_ACCIDENTALLY_UNLABELED * (unanswered_count + len(answered))
        if annotate and self._layout.name == PAIRS:
            raise InputError("active_learning.annotate is set, and annotators cannot be asked for pairs. Unset it.")
        self.is_annotated = has_many_unanswered if annotate is None else annotate
        usable_count = unanswered_count if self.is_annotated else len(answered)
        if not usable_count:
            problem = "has a label in every row" if self.is_annotated else "has no labels"
            raise InputError(f"active_learning.annotate is {annotate}, and {answered.table.name} {problem}. Unset it.")
        # A classifier's layouts are `text_label` and `pair_label`.
        self.answer_field = "label" if self._layout.name.endswith("_label") else "response"
        self.labels: dict[int, str] = {}
        self._tokens: dict[int, Encoded] = {}
        # A column that names a row's source is not trained on, so the layout lists it as unused.
        self._source_column = next((name for name in _SOURCE_COLUMNS if name in self._layout.unused), None)

    @cached_property
    def ids(self) -> Ids:
        if not self.is_annotated:
            return super().ids
        return np.setdiff1d(np.union1d(super().ids, self.unlabeled_view.ids), self._held_out)

    @cached_property
    def unlabeled_view(self) -> TokenizedRows:
        # This matters only if data.max_rows is set. A labelled pool then keeps the training rows and no later ones. If
        # people are to give the labels, the pool is the first data.max_rows rows, whether they have a label or not.
        return self.answered.without_answers(stop_at_last_row=not self.is_annotated)

    def example(self, row: int) -> Example:
        """Return a row's content as the input has it."""
        return self._layout.example(self.answered.table.record(row))

    def label(self, row: int) -> str:
        """Return the label that a row has so far, which may be empty."""
        return self.labels.get(row) or self.example(row).fields[self.answer_field]

    def add_label(self, row: int, label: str) -> None:
        """Give a row its label, or raise ``InputError`` if the row could not be trained with it."""
        self._tokens[row] = self.answered.encode(self.example(row).with_answer(label))
        self.labels[row] = label

    def labeled(self, ids: Sequence[int]) -> Rows:
        return self.answered.with_answers(self.labels, self._tokens).subset(ids)

    def record(self, row: int) -> dict[str, Any]:
        return self.answered.table.in_original_form(self._record_with_label(row))

    def source(self, row: int) -> str | None:
        if self.answered.has_groups:
            return self._layout.group(self._record_with_label(row))
        if self._source_column is None:
            return None
        return str(self.answered.table.record(row).get(self._source_column) or "").strip() or None

    def _record_with_label(self, row: int) -> dict[str, Any]:
        record = self.answered.table.record(row)
        columns = self._layout.columns
        if row not in self.labels:
            return record
        if "messages" not in columns:
            return record | {columns.get(self.answer_field, self.answer_field): self.labels[row]}
        turns = read_turns(record[columns["messages"]], columns["messages"])
        prompt_turns = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        return record | {columns["messages"]: [*prompt_turns, {"role": "assistant", "content": self.labels[row]}]}


def make_pool_rows(data: RowDataModule, annotate: bool | None) -> PoolRows:
    """Return the datamodule's training rows as a pool. ``annotate`` is the value of ``active_learning.annotate``."""
    if "train" not in data.splits:
        raise InputError("data.train is not set; give the pool to select from.")
    train = data.splits["train"]
    validation = data.splits.get("validation")
    if isinstance(train, TokenizedRows):
        # If the validation rows were split off from the training file, the pool must not offer them.
        held_out_ids = validation.ids if validation is not None and train.held_out else ()
        return TextPoolRows(train, held_out_ids, annotate)
    if annotate:
        raise InputError(
            "active_learning.annotate is set, and new labels cannot be put into a custom data set. Use "
            "PromptDataModule or ClassificationDataModule."
        )
    return PoolRows(train)
