"""Converting and comparing the new values of cells, which the writers of all formats need."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning_lora.datamodules.io.parts import CellEdits, ContentError
from lightning_lora.datamodules.io.records import DisplayedText, stored_value

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_FLOAT32_PRECISION = 2**-22


def cell_text(cell: Any) -> str:
    """Return a cell as a format without types holds it.

    Example:
        >>> cell_text("a"), cell_text(True), cell_text(["a", 1]), cell_text(None)
        ('a', 'true', '["a", 1]', '')
    """
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def cells_of_row(edits: Iterable[CellEdits], position: int) -> dict[str, Any]:
    """Return the new cells of the row at ``position``, by column."""
    return {each.column: each.values[position] for each in edits if position in each.values}


def plain_number(cell: Any) -> float | None:
    """Return the number in a cell such as ``-2.5``, or ``None`` if the cell has anything else, such as a unit."""
    return float(cell) if isinstance(cell, str) and _PLAIN_NUMBER.fullmatch(cell) else None


def holds_value(cell: Any, value: Any) -> bool:
    """Return whether a cell that was read back has the value that it was given, in the type of its column.

    Example:
        >>> holds_value("2.5", "2.50"), holds_value("true", True), holds_value(["a"], ["b"])
        (True, True, False)
    """
    if cell == value or cell_text(cell) == cell_text(value):
        return True
    if isinstance(value, bool):
        return stored_value(cell) is value  # A workbook displays it in capitals.
    if isinstance(value, str) and isinstance(cell, bool):
        return value.lower() == cell_text(cell)
    if isinstance(value, str) and isinstance(cell, list | dict):
        with suppress(ValueError):
            return cell == json.loads(value)
    if isinstance(cell, dict) and isinstance(value, dict):  # Arrow fills the keys that a value lacks with nulls.
        return all(holds_value(cell.get(key), value.get(key)) for key in cell.keys() | value.keys())
    if isinstance(cell, list) and isinstance(value, list):
        return len(cell) == len(value) and all(map(holds_value, cell, value))
    actual = plain_number(cell.number if isinstance(cell, DisplayedText) else cell_text(cell))
    expected = plain_number(cell_text(value))
    if actual is None or expected is None:
        return False
    return math.isclose(actual, expected, rel_tol=0 if expected.is_integer() else _FLOAT32_PRECISION)


def missing_column_error(column: str) -> ContentError:
    """Return the error for a file that lacks the column in which one of its rows is to get a value."""
    return ContentError(f"has no column {column!r} to write a new value in. Add that column, or leave its rows out.")
