"""Dropping and relabelling training rows in memory, as a repair says or at random."""

import random
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from lightning_lora.core.pairs import SWAP
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import listing
from lightning_lora.datamodules.formatting.example import error_in_row
from lightning_lora.datamodules.formatting.pairs import PAIRS
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError


class RowChanges(NamedTuple):
    """The ids of the rows to drop, and the new label of each row to relabel."""

    dropped: Set[int]
    labels: Mapping[int, str]

    def check(self, rows: Rows) -> None:
        """Raise ``InputError`` unless the changes are to some of these rows, and leave some to train on."""
        changed = {*self.dropped, *self.labels}
        if unknown := sorted(changed.difference(rows.ids)):
            raise InputError(
                f"Row {listing(unknown)} is flagged, and is not a training row. Give the rows that were scored."
            )
        if both := sorted(self.dropped & self.labels.keys()):
            raise InputError(f"Row {listing(both)} is to be both dropped and relabelled. Choose one.")
        if not changed or len(self.dropped) == len(rows):
            raise InputError(f"{len(changed):,} of the {len(rows):,} rows are flagged. Flag some, and not all.")

    def apply(self, rows: Rows) -> Rows:
        """Return a changed copy of the rows."""
        if self.labels:
            rows = _relabelled(_labelled_rows(rows), self.labels)
        return rows.subset([row for row in rows.ids if row not in self.dropped])


def random_controls(rows: Rows, repair: RowChanges, seeds: Iterable[int]) -> list[RowChanges]:
    """Return for each seed the changes that drop as many random rows as the repair does, and relabel as many.

    A relabelled row gets one of the other labels that the rows have, each of which is as likely. A pair is swapped.
    """
    has_pairs = isinstance(rows, TokenizedRows) and rows.layout.name == PAIRS
    label_of_row = _targets(_labelled_rows(rows)) if repair.labels and not has_pairs else {}
    example_of_label = {label: row for row, label in label_of_row.items()}
    if len(example_of_label) == 1:
        raise InputError("All training rows have one label, so the control has no other to give. Add more rows.")
    controls = []
    for seed in seeds:
        generator = random.Random(seed)
        chosen = generator.sample(rows.ids, len(repair.dropped) + len(repair.labels))
        examples = list(example_of_label.values())
        labels = {}
        for row in chosen[len(repair.dropped) :]:
            if has_pairs:
                labels[row] = SWAP
                continue
            # Of two rows with different labels, at least one differs from this row.
            other = next(other for other in generator.sample(examples, 2) if label_of_row[other] != label_of_row[row])
            labels[row] = rows.describe(other).fields["label"]
        controls.append(RowChanges(set(chosen[: len(repair.dropped)]), labels))
    return controls


def _labelled_rows(rows: Rows) -> TokenizedRows:
    if not isinstance(rows, TokenizedRows) or rows.layout.columns.keys().isdisjoint({"label", "chosen"}):
        raise InputError(
            "Only the rows of a ClassificationDataModule, and pairs, can be relabelled. Drop these rows instead."
        )
    return rows


def _targets(rows: TokenizedRows) -> dict[int, tuple[float, ...]]:
    """Return each row's label as the model gets it, which does not depend on its spelling."""
    encoded = ((row, rows.tokens[row]) for row in rows.ids)
    return {row: (tokens.label, *tokens.classes) for row, tokens in encoded}


def _relabelled(rows: TokenizedRows, labels: Mapping[int, str]) -> TokenizedRows:
    tokens = {}
    for row, label in labels.items():
        try:
            tokens[row] = rows.encode(rows.layout.example(rows.table.record(row)).with_answer(label))
        except InputError as error:
            raise error_in_row(rows.table, row, InputError(f"the new label {label!r} is refused: {error}")) from error
    return rows.with_answers(labels, tokens)
