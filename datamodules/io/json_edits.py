"""Changing one cell in the text of a JSON object, and leaving every other character as it is."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_lora.datamodules.io.edits import cell_text
from lightning_lora.datamodules.io.json_scanner import DECODER, JsonScanner
from lightning_lora.datamodules.io.parts import CellEdits, Record
from lightning_lora.datamodules.io.records import NumberText, column_key

_FILLED_LIST = re.compile(r"\[(?P<opening>\s*+).*\S(?P<closing>\s*)\]", re.DOTALL)


class _Member(NamedTuple):
    """A key of an object, and where its value starts and ends in the object's text."""

    name: str
    start: int
    end: int


class JsonEditor:
    """Writes new cells in the way that a file's other rows have theirs.

    Args:
        edits: The new cells, by the position of their row in the file.
        rows: The record and the text of each row of the file.
        encoding: The file's encoding.
        columns: All the columns that are edited. A value that moves from one to another keeps its text.
    """

    def __init__(
        self, edits: CellEdits, rows: Iterable[tuple[Record, str]], encoding: str, columns: Sequence[str]
    ) -> None:
        self._edits = edits
        self._encoding = encoding
        self._name = edits.column  # The column's name as the file spells it.
        self._first_cell: Any = None  # It shows the column's type.
        self._list_layout: re.Match[str] | None = None
        self._is_ascii = True
        self._text_of_value: dict[str, str] = {}  # For each new value that a row already has, that row's text of it.

        wanted = set(map(json.dumps, edits.values.values()))
        for record, row in rows:
            self._is_ascii &= row.isascii()
            for column in columns:
                if (key := json.dumps(record.get(column))) in wanted and record.get(column) is not None:
                    wanted.remove(key)
                    member = _filled_member(row, column)
                    self._text_of_value[key] = row[member.start : member.end]
            cell = record.get(edits.column)
            shows_layout = self._list_layout is None and isinstance(cell, list) and cell
            if cell is not None and (self._first_cell is None or shows_layout):
                member = _filled_member(row, edits.column)
                if self._first_cell is None:
                    self._name = member.name
                    self._first_cell = _decode(row, member)
                self._list_layout = self._list_layout or _FILLED_LIST.fullmatch(row[member.start : member.end])

    def edit(self, position: int, row: str) -> str:
        """Return the text of the row at ``position`` with its new cell, if it has one."""
        if position not in self._edits.values:
            return row
        value = self._edits.values[position]
        members = _column_members(row, self._edits.column)
        if not members:
            return self._with_added_cell(row, value)
        for member in reversed(members):
            space = " " if row[member.start - 1].isspace() else ""
            row = row[: member.start] + self._encode(value, _decode(row, member), space) + row[member.end :]
        return row

    def _with_added_cell(self, row: str, value: Any) -> str:
        """Add the column after the last key of a row that lacks it."""
        members = list(_members(row))
        space = " " if not members or row[members[-1].start - 1].isspace() else ""
        added = f"{self._dumps(self._name, space)}:{space}{self._encode(value, None, space)}"
        if not members:
            return f"{{{added}{row[1:]}"
        indent = row[1 : row.index('"')]
        end = members[-1].end
        return f"{row[:end]},{indent or space}{added}{row[end:]}"

    def _encode(self, value: Any, old: Any, space: str) -> str:
        """Return the text for ``value``, which replaces ``old`` in a row that has ``space`` after each colon."""
        if (text := self._text_of_value.get(json.dumps(value))) is not None:
            return text
        old = self._first_cell if old in (None, "") else old
        if isinstance(value, str) and type(old) in (NumberText, bool):
            with suppress(ValueError, RecursionError):
                if type(DECODER.decode(value)) is type(old):
                    return value
        if isinstance(value, list) and value and (layout := self._list_layout):
            separator = "," + (layout["opening"] or space)
            items = separator.join(self._dumps(item, space) for item in value)
            return f"[{layout['opening']}{items}{layout['closing']}]"
        return self._dumps(value, space)

    def _dumps(self, value: Any, space: str) -> str:
        """Return a value as JSON, with escapes if the file is all ASCII or if its encoding lacks a character."""
        text = cell_text(value)
        needs_escapes = self._is_ascii or text.encode(self._encoding, "replace").decode(self._encoding) != text
        return json.dumps(value, ensure_ascii=needs_escapes, separators=(f",{space}", f":{space}"))


def _members(row: str) -> Iterator[_Member]:
    scanner = JsonScanner(io.StringIO(row, newline=""), whitespace=r"\s")
    for name in scanner.object_keys():
        scanner.peek()
        start = scanner.offset
        scanner.read_value()
        yield _Member(name, start, scanner.offset)


def _column_members(row: str, column: str) -> list[_Member]:
    return [member for member in _members(row) if column_key(member.name) == column]


def _filled_member(row: str, column: str) -> _Member:
    """Return a column's member. If a row has the column twice, one of the two may be blank."""
    members = _column_members(row, column)
    return next((member for member in members if _decode(row, member) not in (None, "")), members[0])


def _decode(row: str, member: _Member) -> Any:
    return DECODER.decode(row[member.start : member.end])
