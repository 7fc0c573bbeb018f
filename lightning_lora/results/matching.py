"""Checking that a DataFrame has the rows that a run read, so that the run's row ids point to the right ones."""

import math
import warnings

import pandas as pd

from lightning_lora.core.class_names import LABEL_KEYS
from lightning_lora.core.text import listing
from lightning_lora.datamodules.formatting.label_cells import LabelColumn
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.results.flags import FlaggedRows
from lightning_lora.results.repairs import RunLabels

_WHOLE_TEXTS = ("text", "text_pair", "response", "chosen", "rejected")
"""The texts of a run's table that are one cell of the data. A prompt may be joined from several."""


def read_same_rows(frame: pd.DataFrame, flags: FlaggedRows) -> Table:
    """Return the rows of a frame, or raise ``InputError`` unless they are those of the run, in the same order."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"data is a {type(frame).__name__}. Give a DataFrame.")
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The run has issued these.
        table = read_table(frame, "data.train")
    if not _has_same_rows(table, flags):
        raise InputError(
            "data is not the frame that the run read, or has been changed or sorted since, so the results may point "
            "to other rows. Give that frame as it was."
        )
    return table


def find_label_column(table: Table, flags: FlaggedRows) -> str:
    """Return the column that has the labels which the run saw in the batches of a user's own data set."""
    matches = _label_columns(table, flags)
    if not matches:
        raise InputError(
            "No column of data has the labels that the run audited. Spell them as in the column label of its rows."
        )
    matches = [name for name in matches if name in LABEL_KEYS] or matches
    if len(matches) > 1:
        raise InputError(
            f"The columns {listing(map(repr, matches))} of data all have the labels that the run audited. Rename the "
            "one to repair, and no other, to label."
        )
    return matches[0]


def _has_same_rows(table: Table, flags: FlaggedRows) -> bool:
    """Compare the texts and the labels. Other columns may have been added, or parsed in another way."""
    source = flags.manifest.get("source")
    if source and table.fingerprint == source["fingerprint"]:
        return True
    if len(table) != flags.manifest.get("rows", len(table)) or max(flags.table.positions) >= len(table):
        return False
    texts = [_has_texts(table, flags.table.cells(name)) for name in _WHOLE_TEXTS if name in flags.table.columns]
    has_labels = "label" in flags.table.columns
    if not source:  # The texts of a user's own data set may be decoded tokens, which no column has.
        return not has_labels or any(texts) or bool(_label_columns(table, flags))
    if not (texts and all(texts)):
        return False
    if (label_column := flags.manifest.get("label_column")) is not None:
        return label_column in _label_columns(table, flags)
    return {name for pair in flags.manifest.get("swapped_columns") or () for name in pair} <= set(table.columns)


def _has_texts(table: Table, texts: dict[int, str]) -> bool:
    """Return whether one of the table's columns has each of these texts in the row with its id."""
    columns = set(table.columns)
    for row, record in enumerate(table.records()):
        if text := texts.get(row):
            columns = {name for name in columns if str(record.get(name)).strip() == text}
    return bool(columns)


def _label_columns(table: Table, flags: FlaggedRows) -> list[str]:
    """Return the columns that have the label which the run lists, for every row that it lists one for."""
    labels = RunLabels(flags, None)
    reader = labels.reader

    def is_same(first: str, second: str) -> bool:
        if first == second:
            return True
        one, other = reader.read(first), reader.read(second)
        if one is None or other is None:
            return False
        # A batch holds its scores in float32.
        return one == other if reader.classes.names else math.isclose(float(one), float(other), rel_tol=1e-6)

    def has_labels(column: str) -> bool:
        cells = LabelColumn(table, column, reader).texts
        return all(is_same(cells[row], label) for row, label in labels.listed.items() if label)

    return list(filter(has_labels, table.columns))
