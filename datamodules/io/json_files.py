"""JSON Lines and JSON, told apart by their content."""

import json
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.json_scanner import Scanner
from lightning_lora.datamodules.io.json_values import DECODER, invalid_json, json_record
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.io.records import column_key
from lightning_lora.datamodules.io.splits import choose_split, split_named
from lightning_lora.datamodules.io.streams import numbered_lines, open_text

_LONG_LINE = 1 << 20
_SPEAKER_KEYS = {"role", "from"}
_AS_RECORDS = "Give a list of rows, as to_json(orient='records') does."


class _Shape(Enum):
    """What a key of a file's outer object holds."""

    SCALAR = auto()
    OBJECT = auto()
    VALUES = auto()
    TURNS = auto()
    ROWS = auto()


def read_json(path: Path, reading: Reading) -> NumberedRecords:
    with open_text(path, reading.notes) as text:
        scanner = Scanner(text)
        if scanner.peek() == "[":
            yield from _array(scanner)
            if scanner.peek():
                raise ContentError(
                    "follows the end of the JSON array. Give one array, or an object a line.", scanner.line
                )
        elif scanner.peek() != "{" or _has_an_object_a_line(text):
            yield from _lines(text)
        else:
            yield from _document(text, reading, named_jsonl=".jsonl" in path.suffixes)


def _has_an_object_a_line(text: TextIO) -> bool:
    """Judged without parsing, so that a fault in the first line is found there."""
    text.seek(0)
    lines = (line for line in iter(partial(text.readline, _LONG_LINE), "") if line.strip())
    first, second = next(lines), next(lines, "")
    return first.endswith("\n") and not first.rstrip().endswith(("[", ",", ":")) and second.startswith("{")


def _lines(text: TextIO) -> NumberedRecords:
    for number, line in numbered_lines(text):
        content, end = line.strip(), 0
        # Joining files that lack their last line break leaves two objects on a line.
        while end < len(content):
            try:
                value, end = DECODER.raw_decode(content, end)
            except json.JSONDecodeError as error:
                raise invalid_json(error, number) from error
            except RecursionError as error:
                raise limits.too_deep(number) from error
            yield number, json_record(value, number)


def _document(text: TextIO, reading: Reading, named_jsonl: bool) -> NumberedRecords:
    scanner = Scanner(text)
    shapes = {key: skip_value(scanner) for key in scanner.members()}
    key = reading.found_under = None if scanner.peek() else _key_of_rows(shapes, reading, named_jsonl)
    return _objects(text) if key is None else _array_under(key, text)


def _objects(text: TextIO) -> NumberedRecords:
    """Objects that follow one another over any number of lines, as jq prints them."""
    scanner = Scanner(text)
    while scanner.peek():
        line = scanner.line
        yield line, json_record(scanner.value(), line)


def _array(scanner: Scanner) -> NumberedRecords:
    for line in scanner.items():
        yield line, json_record(scanner.value(), line)


def _array_under(wanted: str, text: TextIO) -> NumberedRecords:
    scanner = Scanner(text)
    for key in scanner.members():
        if key == wanted:
            yield from _array(scanner)
        else:
            skip_value(scanner)


def skip_value(scanner: Scanner) -> _Shape:
    """Pass over a value that may be as large as the file."""
    if scanner.peek() == "{":
        for _ in scanner.members():
            scanner.value()
        return _Shape.OBJECT
    if scanner.peek() == "[":
        shapes = {_shape_of_list(scanner.value()) for _ in scanner.items()}
        return next((shape for shape in (_Shape.ROWS, _Shape.TURNS) if shape in shapes), _Shape.VALUES)
    scanner.value()
    return _Shape.SCALAR


def _shape_of_list(item: Any) -> _Shape:
    if type(item) is not tuple:
        return _Shape.VALUES
    return _Shape.TURNS if any(column_key(key) in _SPEAKER_KEYS for key, _ in item) else _Shape.ROWS


def _key_of_rows(shapes: dict[str, _Shape], reading: Reading, named_jsonl: bool) -> str | None:
    """Where a file's only object keeps its rows. ``None`` if the object is itself a row."""
    lists = [key for key, shape in shapes.items() if shape in (_Shape.ROWS, _Shape.TURNS)]
    kinds = set(shapes.values())
    if any(map(split_named, lists)):
        key = choose_split(lists, reading.split, reading.notes, "Name a file that has that split.")
    elif "data" in lists:
        key = "data"
    elif kinds == {_Shape.VALUES} and {"columns", "data"} <= shapes.keys():
        raise ContentError(f"was written by pandas with orient='split'. {_AS_RECORDS}")
    elif kinds in ({_Shape.OBJECT}, {_Shape.VALUES}):
        raise ContentError(
            f"is one object with the keys {listing(map(repr, shapes))}, which hold whole columns or rows, as from "
            f"pandas' orient='columns' or 'index'. {_AS_RECORDS}"
        )
    elif not lists or named_jsonl or _Shape.TURNS in kinds:
        return None
    elif len(lists) == 1:
        key = lists[0]
    else:
        raise ContentError(
            f"has lists under {listing(map(repr, lists))}. Name the one with the rows {reading.split!r}."
        )
    if others := [repr(other) for other in shapes if other != key and not split_named(other)]:
        reading.notes.append(
            f"read the rows under {key!r}, and passed over {counted(len(others), 'key')}: {listing(others)}"
        )
    return key
