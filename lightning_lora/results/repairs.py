"""Deciding which rows to relabel or swap and which to drop, from a run's flags, from reviews, and from its duplicates.

``repair`` writes these changes into the data, and ``retrain`` trains with them. This module does not import torch.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from lightning_lora.audit.review import read_review
from lightning_lora.core.pairs import SWAP
from lightning_lora.core.text import counted, listing, suggestion
from lightning_lora.datamodules.formatting.label_cells import LabelColumn, LabelReader
from lightning_lora.datamodules.formatting.labels import parse_number
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError, warn
from lightning_lora.results.flags import Audit, FlaggedRows
from lightning_lora.results.row_table import FALSE_WORDS, TRUE_WORDS


class Change(NamedTuple):
    """What happens to one row.

    Attributes:
        label: The row's new label, ``SWAP`` for a pair that is turned round, or ``None`` if the row is dropped.
        decided_by: Whether the change is the audit's own, or comes from the table as it is now, or from a review.
    """

    label: str | None
    decided_by: Literal["audit", "table", "review"]


class RunLabels:
    """The labels that a run's rows have, and those that they can be given.

    Args:
        flags: The run's flags.
        data: The run's training data, if it came from files.

    Attributes:
        reader: The reader of the run's labels.
        column: The data's column of labels. It is ``None`` if the rows cannot be relabelled.
        swapped_columns: For pairs, the columns that exchange their cells when a pair is swapped.
        listed: The text of each row's label or reply in the run's table, by the row's id.
    """

    def __init__(self, flags: FlaggedRows, data: Table | None) -> None:
        manifest = flags.manifest
        if flags.audit is None:
            self.reader = LabelReader(manifest.get("labels") or [], bool(manifest.get("multi_label")))
        else:
            self.reader = LabelReader(manifest.get("classes") or [], manifest.get("task") == "multi_label")
        name = manifest.get("label_column")
        self.column = None if data is None or name is None else LabelColumn(data, name, self.reader)
        self.swapped_columns: list[list[str]] = manifest.get("swapped_columns") or []
        self._table = flags.table
        self._read = cache(self.reader.read)

    @cached_property
    def listed(self) -> dict[int, str]:
        column = next((name for name in ("label", "response", "chosen") if name in self._table.columns), None)
        return {} if column is None else self._table.cells(column)

    def text(self, row: int) -> str:
        """Return a row's label or reply as the data has it."""
        return self.listed.get(row, "") if self.column is None else self.column.texts[row]

    def label(self, row: int) -> str | None:
        """Return a row's label, or ``None`` if it has none."""
        return None if self.swapped_columns else self._read(self.text(row))

    def parse(self, text: str, subject: str, original: str | None = None) -> str:
        """Return the label that a person's text stands for, or raise ``InputError``.

        Args:
            text: A label as it was typed, and perhaps respelled by a spreadsheet.
            subject: The start of an error's sentence, which says where the text is.
            original: The label that the audit wrote in that place, if any.
        """
        if self.swapped_columns:
            if text.casefold() != SWAP:
                raise InputError(
                    f"{subject}, and a pair can only be turned round. Write {SWAP}, or nothing to drop it."
                )
            return SWAP
        if self.column is None:
            raise InputError(f"{subject}, and these rows have no column of labels to change. Keep or drop the row.")
        names = self.reader.classes.names
        # A spreadsheet reads 007, 1.10 or 50% as a number, and saves it in a spelling of its own.
        number = parse_number(text.removeprefix("'"))
        equal = [name for name in names if number is not None and parse_number(name) == number]
        if len(equal) > 1 and original in equal and text != original:
            raise InputError(
                f"{subject}, where the audit wrote {original!r}. A spreadsheet may have changed that, since the "
                f"classes {listing(map(repr, equal))} are the same number. Decide this row in the report's review."
            )
        spellings = [text, text.removeprefix("'"), *(equal if len(equal) == 1 else ())]
        if names and text.casefold() in TRUE_WORDS | FALSE_WORDS:
            spellings.append(str(text.casefold() in TRUE_WORDS))
        for spelling in spellings:
            if (label := self._read(spelling)) is not None:
                return label
        if not names:
            raise InputError(f"{subject}, which is not a number. Write the score as in 1234.5.")
        expected = "a list of the classes" if self.reader.multi_label else "one of the classes"
        raise InputError(f"{subject}, which is not {expected}: {listing(map(repr, names))}.{suggestion(text, names)}")


def plan_repairs(flags: FlaggedRows, labels: RunLabels, reviews: Sequence[str], deduplicate: bool) -> dict[int, Change]:
    """Return the change to each row that has one, in the order of the ids.

    Args:
        flags: The run's flags. A flagged row gets its suggested label, or else is dropped.
        labels: The run's labels.
        reviews: Files of decisions, which win over the flags. A later file wins over an earlier one.
        deduplicate: Whether to drop the rows that the audit found to be redundant, too.
    """
    if deduplicate and flags.audit is None:
        raise InputError("--deduplicate is set, and this run has no audit to find the duplicates. Run audit first.")
    reviewed = _reviewed_changes(flags, labels, reviews)
    decided = _table_changes(flags, labels, skipped=set(reviewed)) | reviewed
    # A row that is kept, or that is given the label which it has already, does not change.
    changes = {
        row: change
        for row, change in decided.items()
        if change is not None and (change.label is None or change.label != labels.label(row))
    }
    if deduplicate and flags.audit is not None:
        changes |= dict.fromkeys(_redundant_rows(flags.audit, labels, changes), Change(None, "audit"))
    _check_classes(flags, labels, changes)
    return dict(sorted(changes.items()))


def _reviewed_changes(flags: FlaggedRows, labels: RunLabels, reviews: Sequence[str]) -> dict[int, Change | None]:
    """Return the change to each row that a review mentions, which is ``None`` for a row that it keeps."""
    if reviews and flags.audit is None:
        raise InputError("--review is set, and this run has no audit. Give the run whose report the review is from.")
    changes: dict[int, Change | None] = {}
    for name in reviews:
        decisions = read_review(
            Path(name).expanduser(), "--review", flags.manifest["fingerprint"], flags.manifest["rows"]
        )
        for row, (action, text) in decisions.items():
            label = None if text is None else labels.parse(text.strip(), f"{name} gives row {row} the label {text!r}")
            changes[row] = None if action == "keep" else Change(label, "review")
    return changes


def _table_changes(flags: FlaggedRows, labels: RunLabels, skipped: set[int]) -> dict[int, Change]:
    """Return the changes that the table asks for, except to the ``skipped`` rows."""
    rows = [row for row in flags.ids if row not in skipped]
    if flags.audit is None or flags.ranked_by is not None:
        return dict.fromkeys(rows, Change(None, "table"))
    table = flags.table
    original = flags.audit.flagged
    suggested = table.cells("suggested_label")
    changes = {}
    for row in rows:
        label = None
        if text := suggested.get(row):
            subject = f"{table.location(row)} has {text!r} in the column suggested_label"
            label = labels.parse(text, subject, original.get(row))
        audits_label = original.get(row)
        if audits_label and not labels.swapped_columns:
            audits_label = labels.reader.read(audits_label)
        changes[row] = Change(label, "audit" if row in original and label == audits_label else "table")

    unchanged = suggested.keys() - changes.keys() - skipped
    if typed := sorted(row for row in unchanged if suggested[row] and not original.get(row)):
        warn(
            f"{table.name} has a suggested_label for {counted(len(typed), 'row')} without a flag, where it is not "
            f"used: row {listing(typed)}. To relabel a row, also put 1 in its column flagged."
        )
    if edited := _rows_with_edited_labels(labels, skipped):
        warn(
            f"The column label of {table.name} differs from the data in {counted(len(edited), 'row')}, and is not "
            f"used: row {listing(edited)}. To relabel a row, fill in its suggested_label and flag it."
        )
    return changes


def _rows_with_edited_labels(labels: RunLabels, skipped: set[int]) -> list[int]:
    """Return the rows to which the table's column ``label`` gives other classes than the data does."""
    if labels.column is None or not labels.reader.classes.names:  # A spreadsheet may have rounded a score.
        return []
    respelled = (row for row, text in labels.listed.items() if text != labels.text(row) and row not in skipped)
    return sorted(row for row in respelled if labels.reader.read(labels.listed[row]) not in (None, labels.label(row)))


def _redundant_rows(audit: Audit, labels: RunLabels, changes: dict[int, Change]) -> set[int]:
    """Return the rows that deduplication drops, once the other ``changes`` are made.

    The audit counted on the first copy of a repeated row to stay. If that copy is now dropped, the next one takes its
    place. A copy also stays if it has been given a label that no other remaining copy has.
    """
    dropped = {row for row, change in changes.items() if change.label is None}
    redundant = set(audit.redundant - dropped)
    copies = defaultdict[tuple[int, str], list[int]](list)
    for row in sorted({*audit.duplicate_of, *audit.duplicate_of.values()}):
        copies[audit.duplicate_of.get(row, row), labels.label(row) or labels.text(row)].append(row)

    def new_label(row: int) -> str | None:
        return changes[row].label if row in changes else None

    spared = []
    for rows in copies.values():
        if audit.redundant.issuperset(rows):  # They leak into the validation or test rows, so none is meant to stay.
            continue
        remaining = {new_label(row) for row in rows if row not in audit.redundant and row not in dropped}
        for row in rows:
            if row in redundant and (not remaining or new_label(row) not in {None, *remaining}):
                spared.append(row)
                remaining.add(new_label(row))
    if spared:
        warn(
            f"Kept {counted(len(spared), 'repeated row')}, since no other copy with the same answer remains: "
            f"row {listing(sorted(spared))}. To drop such a row as well, flag it."
        )
    return redundant.difference(spared)


def _check_classes(flags: FlaggedRows, labels: RunLabels, changes: dict[int, Change]) -> None:
    """Refuse changes that leave a class with no row. If a person's own decisions do that, only warn."""
    if not labels.reader.classes.names:
        return
    rows = labels.listed if labels.column is None else range(len(labels.column.texts))
    after = Counter[str]()
    removers = defaultdict[str, set[str]](set)
    for row in rows:
        old = labels.reader.names(labels.text(row)) or []
        new = (labels.reader.names(changes[row].label or "") or []) if row in changes else old
        after.update(new)
        for name in set(old).difference(new):
            removers[name].add(changes[row].decided_by)
    emptied = [name for name in removers if not after[name]]
    # Without an audit, nothing tells the flags that a person has set from those of the run.
    if by_run := [name for name in emptied if flags.audit is None or removers[name] == {"audit"}]:
        raise InputError(
            f"The repair would leave no row of the class {listing(map(repr, by_run))}. Keep one, by putting 0 in its "
            f"column flagged of {flags.table.name} or by leaving out --deduplicate. If the class is meant to go, "
            "decide its rows in a review, or drop them with filter."
        )
    if emptied:
        warn(
            f"Your decisions leave no row of the class {listing(map(repr, emptied))}. A model that is trained on the "
            "repaired rows will never predict it."
        )
