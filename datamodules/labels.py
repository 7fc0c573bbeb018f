"""Finding a classifier's classes, or that its labels are numbers to predict."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from lightning_lora.cache import writing
from lightning_lora.datamodules.example import cell_text, fault_in
from lightning_lora.datamodules.readers import Table
from lightning_lora.errors import InputError, listing
from lightning_lora.files import write_json

MOST_CLASSES = 100_000

_VERSION = 1
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+")
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_LARGEST_FLOAT32 = 3.4e38


def number_in(label: str) -> float | None:
    return float(label) if _NUMBER.fullmatch(label) and abs(float(label)) < _LARGEST_FLOAT32 else None


def class_name(label: str) -> str:
    """A column of whole numbers that has a gap is often saved as 0.0, 1.0, and so on."""
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(label)) else label.strip()


def find_classes(columns: Sequence[tuple[Table, str]], regression: bool | None, of_head: list[str]) -> list[str] | None:
    """The classes of these columns, in order; or ``None`` for regression, which is recognised unless it is given.

    The classes of the base's own head are kept if the tables have no others.
    """
    if regression:
        return None
    table, column = columns[0]
    classes = table.class_names.get(column)
    if classes is None:
        found = {label for pair in columns for label in _distinct_labels(*pair)}
        numbers = {label: number for label in found if (number := number_in(label)) is not None}
        are_numbers = len(numbers) == len(found)
        is_fractional = are_numbers and not all(number.is_integer() for number in numbers.values())
        # Scores with a stray N/A, or with decimal commas, are still no classes. Those rows are refused by line.
        is_mostly_fractional = 2 * sum(bool(_FRACTION.fullmatch(label)) for label in found) > len(found)
        if regression is None and (is_fractional or is_mostly_fractional or (are_numbers and len(of_head) == 1)):
            return None
        classes = sorted(found, key=lambda label: (numbers[label] if are_numbers else 0, label))
    if len(of_head) > 1 and set(classes) <= set(of_head):
        return of_head
    if not 2 <= len(classes) <= MOST_CLASSES:
        count = "fewer than 2" if len(classes) < 2 else f"more than {MOST_CLASSES:,}"
        raise InputError(
            f"{table.name} has {count} classes in the column {column!r}: {listing(map(repr, classes)) or 'none'}. "
            "Name another data.label_column, or all the classes in model.labels, or set data.regression for numbers."
        )
    return list(classes)


def _distinct_labels(table: Table, column: str) -> list[str]:
    """At most one more than ``MOST_CLASSES``. They are cached, to spare a second start the pass over the rows."""
    path = table.cache_entry("labels", str(_VERSION), column, suffix=".json").path
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads(path.read_text(encoding="utf-8"))["labels"])
    labels: set[str] = set()
    for row, record in enumerate(table.records()):
        try:
            label = cell_text(record, column).strip()
        except InputError as error:
            raise fault_in(table, row, error) from error
        if label:
            labels.add(class_name(label))
        if len(labels) > MOST_CLASSES:
            break
    with writing(path):
        write_json(path, {"labels": sorted(labels)})
    return sorted(labels)
