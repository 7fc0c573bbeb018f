"""The common form into which every reader puts its rows.

A record maps column keys to cells. A cell is a string, a ``bool``, ``None``, or a list or dict as JSON has them.
A number that fills a whole cell becomes a string, so that ``007`` and ``1.50`` stay as they were typed.
"""

import math
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Self

import numpy as np

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Record

_MISSING_IN_PANDAS = {"NAType", "NaTType"}
_LARGEST_EXACT_INTEGER = 2**53


class NumberText(str):
    """The text of a cell that the file stores as a number."""

    __slots__ = ()


class DisplayedText(str):
    """The text to use for a spreadsheet's cell, where that differs from what the file stores.

    Attributes:
        stored: The cell as the file stores it, or ``Ellipsis`` if the file has no cell at that place, as in the
            later cells of a merged range.
        number: The cell's number with all its digits, if it is a number. The text may be rounded, or have a unit.
    """

    stored: Any
    number: str | None

    def __new__(cls, text: str, stored: Any, number: str | None = None) -> Self:
        displayed = super().__new__(cls, text)
        displayed.stored = stored
        displayed.number = number
        return displayed


class NormalizedKey(str):
    """A column key that differs from the column's name in the file.

    Attributes:
        original: The name as the file has it.
    """

    original: str


def stored_value(cell: Any) -> Any:
    """Return a cell as the file stores it, without a spreadsheet's formatting."""
    return cell.stored if isinstance(cell, DisplayedText) else cell


@lru_cache(maxsize=limits.COLUMNS, typed=True)
def column_key(name: str) -> str:
    """Return the key by which a column is matched, which ignores case and surrounding spaces.

    Example:
        >>> column_key(" Prompt ")
        'prompt'
    """
    key = NormalizedKey(name.strip().casefold())
    if key == name:
        return name
    key.original = name
    return key


def make_record(cells: Iterable[tuple[str, Any]], line: int | None = None) -> Record:
    """Build a record from pairs of a column name and a cell.

    Raises:
        ContentError: If a column occurs twice, with two different values that are not blank.
    """
    record: Record = {}
    for name, value in cells:
        key = column_key(name)
        if record.get(key) in (None, ""):
            record[key] = value
        elif value not in (None, "", record[key]):
            raise ContentError(f"has two different values for {name!r}. Keep one.", line)
    return record


def records_from_mappings(rows: Iterable[Any]) -> NumberedRecords:
    """Yield a record for each mapping of column names to Python or NumPy values, with ``None`` as its line number."""
    for row, values in enumerate(rows):
        if not isinstance(values, Mapping):
            raise ContentError(f"is {repr(values)[:40]}, not a dict. Give each row as a dict of its columns.", row=row)
        try:
            yield None, make_record((str(name), to_cell(value)) for name, value in values.items())
        except ContentError as error:
            raise ContentError(error.problem, row=row) from error


def to_cell(value: Any) -> Any:
    """Convert a Python or NumPy value to a cell.

    A whole float loses its decimal point, since one missing value makes pandas turn a column of integers into floats.

    Example:
        >>> to_cell(3.0), to_cell(float("nan")), to_cell([1.5])
        ('3', None, [1.5])
    """
    if type(value) is str:
        return value
    value = _to_json_types(value, depth=1)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_INTEGER:
        value = int(value)
    return NumberText(value) if type(value) in (int, float) else value


def _to_json_types(value: Any, depth: int, drop_nulls: bool = False) -> Any:
    """Convert a value to JSON's types.

    A value without a JSON form becomes a placeholder and raises no error, since its column may be unused.
    ``depth`` is 1 for a whole cell, and grows inside lists and dicts. With ``drop_nulls``, a dict loses its entries
    that are ``None``.
    """
    if depth > limits.NESTING:
        raise limits.too_deep_error()
    match value:
        case _ if type(value).__name__ in _MISSING_IN_PANDAS:
            return None
        case Enum():
            return _to_json_types(value.value, depth)
        case None | bool() | int() | str():
            return value
        case float() | np.floating():
            # Converting through text keeps a float32's 0.1 from becoming 0.10000000149.
            return None if math.isnan(value) else float(str(value))
        case Mapping():
            kept = ((key, item) for key, item in value.items() if item is not None or not drop_nulls)
            return {str(key): _to_json_types(item, depth + 1, drop_nulls) for key, item in kept}
        case list() | tuple():
            return [_to_json_types(item, depth + 1, drop_nulls) for item in value]
        case set() | frozenset():
            return _to_json_types(sorted(value, key=str), depth, drop_nulls)
        case np.ndarray() if value.dtype == object and value.ndim:
            # Arrow hands a list to pandas as such an array. It gives all dicts in the list the same keys by adding
            # nulls, which are dropped again here.
            return [_to_json_types(item, depth + 1, drop_nulls=True) for item in value]
        case bytes() | bytearray() | memoryview():
            return {"bytes": len(value)}  # This is a placeholder, like the two dicts with a "type" below.
        case Decimal() if value.is_nan():
            return None
        case Decimal():  # A whole cell keeps its digits as text. Inside a list or a dict, it is a number.
            return format(value, "f") if depth == 1 else float(value)
        case np.datetime64():
            return _to_json_types(value.astype("datetime64[us]").item(), depth)
        case datetime() if value.tzinfo is None and value.time() == time.min:  # Midnight stands for a date.
            return value.date().isoformat()
        case date() | time():
            return value.isoformat()
        case _ if hasattr(value, "tolist"):
            return _to_json_types(value.tolist(), depth)
        case _ if type(value).__module__.startswith("PIL."):
            return {"type": "image"}
        case _ if not _defines_str(type(value)):
            return {"type": type(value).__name__}
        case _:
            return str(value)


def _defines_str(cls: type) -> bool:
    """Return whether a class has a ``__str__`` other than ``object``'s, as UUIDs, paths and durations do."""
    return any("__str__" in vars(base) for base in cls.__mro__[:-1])
