"""Making a run's repairs in a DataFrame, as the command ``repair`` makes them in a file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_lora.datamodules.formatting.label_cells import LabelColumn
from lightning_lora.datamodules.io import Table, column_key
from lightning_lora.errors import InputError
from lightning_lora.results.flags import FlaggedRows
from lightning_lora.results.matching import find_label_column
from lightning_lora.results.repairs import RunLabels, plan_repairs


def repair_frame(
    frame: pd.DataFrame, table: Table, flags: FlaggedRows, reviews: Sequence[str], deduplicate: bool
) -> pd.DataFrame:
    """Return a copy of ``frame`` with rows relabelled, swapped or dropped. ``table`` has the same rows."""
    labels = RunLabels(flags, table)
    label_column = flags.manifest.get("label_column")
    if not flags.manifest.get("source") and flags.manifest.get("task") in ("classes", "multi_label", "scores"):
        label_column = find_label_column(table, flags)
        labels.column = LabelColumn(table, label_column, labels.reader)
    changes = plan_repairs(flags, labels, reviews, deduplicate)
    new_labels = {row: change.label for row, change in changes.items() if change.label is not None}

    repaired = frame.copy()
    if new_labels and label_column is not None:
        name = _column_name(frame, label_column)
        repaired[name] = _relabelled(frame[name], labels, new_labels)
    is_swapped = np.isin(np.arange(len(frame)), list(new_labels))
    for keys in labels.swapped_columns:
        first, second = (_column_name(frame, key) for key in keys)
        repaired[first] = _mixed(frame[first], frame[second], is_swapped)
        repaired[second] = _mixed(frame[second], frame[first], is_swapped)
    return repaired.iloc[[row for row in range(len(frame)) if row not in changes or row in new_labels]]


def _mixed(own: pd.Series, other: pd.Series, takes_other: np.ndarray) -> pd.Series:
    """Return a column with some rows' cells from another, in a type that holds both."""
    positions = np.arange(len(own)) + len(own) * takes_other
    return pd.concat([own, other]).iloc[positions]


def _relabelled(cells: pd.Series, labels: RunLabels, new_labels: Mapping[int, str]) -> Any:
    """Return a column's values with the new labels. Those are copied from other rows, which keeps the column's type."""
    assert labels.column is not None
    row_with_label = {labels.label(row): row for row in reversed(range(len(cells)))}
    sources = [row_with_label.get(new_labels[row], row) if row in new_labels else row for row in range(len(cells))]
    unseen = {row: label for row, label in new_labels.items() if label not in row_with_label}
    if not unseen:
        return cells.array.take(sources)
    values = cells.iloc[sources].tolist()
    is_numeric = pd.api.types.is_numeric_dtype(cells)
    for row, label in unseen.items():
        values[row] = float(label) if is_numeric else labels.column.cell(row, label)
    return values


def _column_name(frame: pd.DataFrame, key: str) -> Any:
    for name in frame.columns:
        if column_key(str(name)) == key:
            return name
    raise InputError(f"The column {key!r} has to be repaired, and is the frame's index. Call reset_index first.")
