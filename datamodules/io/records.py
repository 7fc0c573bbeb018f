"""The form that every reader gives its rows.

A record's keys are column keys. Its cells are text, ``bool``, ``None``, or lists and objects as JSON has them.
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


class Number(str):
    """The text of a cell that was a number."""

    __slots__ = ()


class Shown(str):
    """The text to use for a cell of a spreadsheet, where that is not what the file stores.

    Attributes:
        stored: The cell as the file has it, or ``Ellipsis`` if the file has no cell there.
        number: The cell's number with all its digits, if it is one. The text may be rounded, or have a unit.
    """

    stored: Any
    number: str | None

    def __new__(cls, text: str, stored: Any, number: str | None = None) -> Self:
        shown = super().__new__(cls, text)
        shown.stored, shown.number = stored, number
        return shown


def as_stored(cell: Any) -> Any:
    return cell.stored if isinstance(cell, Shown) else cell


class Key(str):
    """A column's key, where that is not the name as it was ``written``."""

    written: str


@lru_cache(maxsize=limits.COLUMNS, typed=True)
def column_key(name: str) -> str:
    """Columns are matched without regard to case or to spaces around their names."""
    if (key := Key(name.strip().casefold())) == name:
        return name
    key.written = name
    return key


def make_record(cells: Iterable[tuple[str, Any]], line: int | None = None) -> Record:
    """Join named cells. A name may come twice, as long as it is given one value."""
    record: Record = {}
    for name, value in cells:
        key = column_key(name)
        if record.get(key) in (None, ""):
            record[key] = value
        elif value not in (None, "", record[key]):
            raise ContentError(f"has two different values for {name!r}. Keep one.", line)
    return record


def typed_records(rows: Iterable[Any]) -> NumberedRecords:
    """Records from mappings of Python's or NumPy's values."""
    for row, values in enumerate(rows):
        if not isinstance(values, Mapping):
            raise ContentError(f"is {repr(values)[:40]}, not a dict. Give each row as a dict of its columns.", row=row)
        try:
            yield None, make_record((str(name), cell(value)) for name, value in values.items())
        except ContentError as error:
            raise ContentError(error.problem, row=row) from error


def cell(value: Any) -> Any:
    """A typed value as a cell. A whole number has no point, since one gap makes pandas turn a column to floats."""
    value = value if type(value) is str else _plain(value, depth=1)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_INTEGER:
        value = int(value)
    return Number(value) if type(value) in (int, float) else value


def _plain(value: Any, depth: int, padded: bool = False) -> Any:
    """A value in JSON's types. One that has no such form becomes a placeholder, since its column may be unused."""
    if depth > limits.NESTING:
        raise limits.too_deep()
    match value:
        case _ if type(value).__name__ in _MISSING_IN_PANDAS:
            return None
        case Enum():
            return _plain(value.value, depth)
        case None | bool() | int() | str():
            return value
        case float() | np.floating():
            # Through its text, a float32's 0.1 stays 0.1.
            return None if math.isnan(value) else float(str(value))
        case Mapping():
            kept = ((key, item) for key, item in value.items() if item is not None or not padded)
            return {str(key): _plain(item, depth + 1, padded) for key, item in kept}
        case list() | tuple():
            return [_plain(item, depth + 1, padded) for item in value]
        case set() | frozenset():
            return _plain(sorted(value, key=str), depth, padded)
        case np.ndarray() if value.dtype == object and value.ndim:
            # This is how Arrow hands a list to pandas, with every struct padded to the same keys.
            return [_plain(item, depth + 1, padded=True) for item in value]
        case bytes() | bytearray() | memoryview():
            return {"bytes": len(value)}
        case Decimal():
            return None if value.is_nan() else format(value, "f") if depth == 1 else float(value)
        case np.datetime64():
            return _plain(value.astype("datetime64[us]").item(), depth)
        case datetime() if value.tzinfo is None and value.time() == time():
            return value.date().isoformat()
        case date() | time():
            return value.isoformat()
        case _ if hasattr(value, "tolist"):
            return _plain(value.tolist(), depth)
        case _ if type(value).__module__.startswith("PIL."):
            return {"type": "image"}
        case _ if not _has_a_text(type(value)):
            return {"type": type(value).__name__}
        case _:
            return str(value)


def _has_a_text(kind: type) -> bool:
    """As a UUID, a path or a duration does, where most objects only have a ``repr``."""
    return any("__str__" in vars(base) for base in kind.__mro__[:-1])
