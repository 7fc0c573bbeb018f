"""The rows that an audit is given.

A row's *answer* is its label, its reply or its two replies, and its *input* is all its other texts. A row's *index* is
its position among the audited rows, and differs from its id if the source has rows that are not trained on.
"""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lightning_lora.audit.duplicates import canonical
from lightning_lora.audit.result import Task
from lightning_lora.core.rows import RowText


@dataclass(frozen=True)
class FullRowText(RowText):
    """A row whose ``fields`` are for showing it, and are not all that the model gets of it.

    Attributes:
        inputs: The texts by which the row is compared with others, such as its prompt, and its system prompt and tools.
            There are none if the model's input is not known as text.
        reply: The whole of its last reply, with any reasoning and tool calls. For a pair, that of the chosen reply.
        rejected: The whole of a pair's rejected reply.
    """

    inputs: Sequence[str] = ()
    reply: str = ""
    rejected: str = ""


@dataclass(frozen=True)
class AuditedRows:
    """The rows of one source, and those of them that are audited.

    Attributes:
        task: What the rows' answers are.
        texts: The place and the text of every row of the source, by id.
        ids: The ids of the audited rows, ascending.
        fingerprint: A digest of the source.
        labels: The audited rows' labels, if the task has any. These are class indices or scores of shape ``(rows,)``,
            or for a multi-label task zeros and ones of shape ``(rows, classes)``.
        classes: The names of the classes, if the task has any.
        held_out: The ids of the audited rows that were split off for validation.
        evaluation: For ``validation`` and ``test``, the texts by id of any such rows that have a source of their own.
        may_lack_answers: Whether rows without an answer are expected, as in a pool that is still to be labelled.
    """

    task: Task
    texts: Sequence[RowText]
    ids: Sequence[int]
    fingerprint: str
    labels: Tensor = field(default_factory=lambda: torch.zeros(0))
    classes: Sequence[str] = ()
    held_out: Set[int] = frozenset()
    evaluation: Mapping[str, Mapping[int, RowText]] = field(default_factory=dict)
    may_lack_answers: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def indices(self) -> dict[int, int]:
        """The index of each audited row, by id."""
        return {row: index for index, row in enumerate(self.ids)}

    def column(self, name: str) -> list[str]:
        """Return one of the texts, such as ``prompt``, of each audited row."""
        return [self.texts[row].fields.get(name, "") for row in self.ids]

    def answer(self, index: int) -> str:
        """Return a row's answer in a form that is equal for rows with the same answer."""
        if len(self.labels):
            return self.label_text(self.labels[index])
        return reply_key(self.texts[self.ids[index]])

    def label_text(self, label: Tensor) -> str:
        """Return one row's label as a class name, a JSON list of class names, or a number."""
        if self.task == "classes":
            return self.classes[int(label)]
        if self.task == "multi_label":
            names = [name for name, is_on in zip(self.classes, label.tolist(), strict=True) if is_on]
            return json.dumps(names, ensure_ascii=False)
        return f"{float(label):.7g}"

    def place(self, row: int) -> str:
        """Return where the row with this id is, for a sentence, such as ``line 12`` or ``row 11``."""
        text = self.texts[row]
        has_own_line = text.line is not None and self._has_distinct_lines
        return f"line {text.line}" if has_own_line else f"row {row}"

    @cached_property
    def _has_distinct_lines(self) -> bool:
        return len({text.line for text in self.texts}) == len(self.texts)


def input_texts(text: RowText) -> list[str]:
    """Return the texts of a row other than its answer."""
    if isinstance(text, FullRowText):
        return list(text.inputs)
    return text.input_fields


def input_key(text: RowText) -> tuple[str, ...]:
    """Return a key that is equal for rows whose inputs are the same. It is empty if the row has no text."""
    return tuple(map(canonical, input_texts(text)))


def reply_key(text: RowText) -> str:
    """Return a key that is equal for rows whose replies are the same. It is empty if the row has no reply."""
    if text.is_pair:
        return json.dumps(pair_replies(text))
    return canonical(text.reply if isinstance(text, FullRowText) else text.fields.get("response", ""))


def pair_replies(text: RowText) -> tuple[str, str]:
    """Return a pair's chosen and rejected reply. Case and spacing are kept, since they may be all that differs."""
    replies = (
        (text.reply, text.rejected) if isinstance(text, FullRowText) else map(text.fields.get, ("chosen", "rejected"))
    )
    chosen, rejected = ((reply or "").strip() for reply in replies)
    return chosen, rejected
