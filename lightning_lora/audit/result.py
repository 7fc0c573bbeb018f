"""What an audit found, together with the rows that it is about. The files and the report are made from this."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_lora.audit.findings import Finding
from lightning_lora.core.pairs import LengthBias
from lightning_lora.core.rows import RowText

FLAGGING_THRESHOLD = 0.5
"""A row is flagged if its suspicion is above this."""

Task = Literal["classes", "multi_label", "scores", "replies", "pairs", "unlabeled"]
"""What the rows' answers are. ``unlabeled`` stands for plain texts, and for a user's batches with no known labels."""


class RowFinding(NamedTuple):
    """What was noticed about one row, and a sentence for the user that gives the reason."""

    kind: Finding
    reason: str


class Suggestion(NamedTuple):
    """The likeliest label for a row, if its own is wrong.

    Attributes:
        label: A class name, a JSON list of class names for a multi-label row, a number, or ``swap`` for a pair.
        is_sure: Whether the label is likely enough to be written into the data without a review.
    """

    label: str
    is_sure: bool


class Confusion(NamedTuple):
    """A class of which a large share has the label of another. ``rows`` is the number of flagged rows that do."""

    true_class: str
    label: str
    rows: int


class Leak(NamedTuple):
    """A validation or test row that has nearly the same input as a training row.

    Attributes:
        split: ``validation`` or ``test``.
        row: The row's id in the source of its split.
        text: The row's place and text.
        duplicate_of: The id of the first training row with that input.
    """

    split: str
    row: int
    text: RowText
    duplicate_of: int


@dataclass(frozen=True)
class AuditResult:
    """Everything that an audit reports. Rows are referred to by their ids, and every row of the source has one.

    Attributes:
        task: What the rows' answers are.
        suspicion: The probability that each row is wrong, indexed by id. It is NaN for a row that was not audited.
        describe: Reads the text and the origin of a row.
        fingerprint: A digest of the source that the ids point into.
        findings: What was noticed, for the rows about which anything was.
        suggestions: The likeliest other label of each row that is flagged or is among ``to_review``, if one is known.
        duplicate_of: For a row that repeats or nearly repeats the input of others, the id of the first of them.
        redundant: The training rows that deduplication drops: those that repeat an earlier row with its answer, and
            those that leak into the validation or test rows.
        classes: The names of the classes, if the task has classes.
        confusions: The pairs of classes that are confused as a whole.
        length_bias: The side of the pairs that is usually the longer, if one is.
        leaks: The validation and test rows that are also among the training rows.
        held_out: The rows that were split off the training file for validation.
        trusted: The rows that a person has checked. Their suspicion is 0 or 1.
        to_review: Up to 100 rows, flagged or not, whose checking would most improve the next audit. They are in the
            order in which to ask about them, and any start of the list is a useful sample.
        evidence: Phrases that name what the audit went by, such as "the embeddings of the frozen model".
        uses_harm: Whether the rows' influence on trusted queries is among that evidence.
        caveats: Sentences that tell the user what this audit could not judge, or why it may mislead.
    """

    task: Task
    suspicion: NDArray[np.float64]
    describe: Callable[[int], RowText]
    fingerprint: str
    findings: Mapping[int, RowFinding] = field(default_factory=dict)
    suggestions: Mapping[int, Suggestion] = field(default_factory=dict)
    duplicate_of: Mapping[int, int] = field(default_factory=dict)
    redundant: Set[int] = frozenset()
    classes: Sequence[str] = ()
    confusions: Sequence[Confusion] = ()
    length_bias: LengthBias | None = None
    leaks: Sequence[Leak] = ()
    held_out: Set[int] = frozenset()
    trusted: Set[int] = frozenset()
    to_review: Sequence[int] = ()
    evidence: Sequence[str] = ()
    uses_harm: bool = False
    caveats: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.suspicion)

    @property
    def is_flagged(self) -> NDArray[np.bool_]:
        """Whether each row is more likely wrong than right, indexed by id."""
        return self.suspicion > FLAGGING_THRESHOLD

    def flagged_rows(self) -> list[int]:
        """Return the ids of the flagged rows, the most suspect first."""
        rows = np.flatnonzero(self.is_flagged)
        return rows[np.argsort(-self.suspicion[rows], kind="stable")].tolist()


@dataclass(frozen=True)
class AuditedRun:
    """The run that made an audit, from which the commands that act on the audit are put together.

    Attributes:
        folder: The run's folder.
        config: The path of the run's ``config.yaml``, or ``None`` if the run was started from Python.
        source: The manifest entry that names the training files, with the keys ``train``, ``text_unit`` and
            ``fingerprint``. It is ``None``, or its ``train`` is, if the rows came from Python.
        label_column: The key of the column that has the labels, if there is one.
        swapped_columns: For pairs, the keys of the columns that exchange their cells when a pair is swapped.
        trusted: The files that were given as ``audit.trusted``.
        has_evaluation_rows: Whether the run has validation or test rows, on which ``retrain`` can measure models.
        can_retrain: Whether ``retrain`` can repeat the training, given a ``config``. It cannot after rounds, or for
            a model that was trained elsewhere.
    """

    folder: str
    config: str | None = None
    source: Mapping[str, Any] | None = None
    label_column: str | None = None
    swapped_columns: Sequence[tuple[str, str]] = ()
    trusted: Sequence[str] = ()
    has_evaluation_rows: bool = False
    can_retrain: bool = True
