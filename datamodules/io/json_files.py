"""Reading and filtering JSON Lines and JSON, which are told apart by their content.

The rows may be one object to a line, objects that follow one another over several lines (as jq prints them), the items
of an array, or the items of an array under one key of an outer object.
"""

import json
import shutil
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.json_edits import JsonEditor
from lightning_lora.datamodules.io.json_scanner import DECODER, JsonScanner, invalid_json_error
from lightning_lora.datamodules.io.parts import (
    ContentError,
    FileFormat,
    FilterJob,
    NumberedRecords,
    ReadContext,
    Record,
)
from lightning_lora.datamodules.io.records import NumberText, column_key, make_record
from lightning_lora.datamodules.io.splits import choose_split, recognize_split
from lightning_lora.datamodules.io.streams import BOM, numbered_lines, open_for_copying, open_text, open_verbatim

_CHUNK_CHARACTERS = 1 << 20
_SPEAKER_KEYS = {"role", "from"}
_ORIENT_ADVICE = "Give a list of rows, as to_json(orient='records') does."


class _Shape(Enum):
    """What one key of a file's outer object holds."""

    SCALAR = auto()
    OBJECT = auto()
    LIST_OF_VALUES = auto()
    LIST_OF_MESSAGES = auto()
    LIST_OF_ROWS = auto()


def read_json(path: Path, context: ReadContext) -> NumberedRecords:
    """Yield a record for each row of a JSON or JSON Lines file."""
    with open_text(path, context.warnings) as text:
        first_character = JsonScanner(text).peek()
        # JSON Lines is read line by line. An array, or objects that are laid out otherwise, need the scanner.
        if first_character == "{" and not _has_one_object_per_line(text):
            context.rows_key = _find_rows_key(text, context, is_named_jsonl=".jsonl" in path.suffixes)
        elif first_character != "[":
            yield from _read_lines(text)
            return
        scanner = JsonScanner(text)
        for line in _move_to_each_row(scanner, context.rows_key):
            yield line, _to_record(scanner.read_value(), line)
        if scanner.peek():
            problem = "follows the end of the JSON array. Give one array, or one object on each line."
            raise ContentError(problem, scanner.line)


def filter_json(job: FilterJob) -> None:
    """Copy a JSON or JSON Lines file character by character, without the unwanted rows and with the new cells."""
    with open_for_copying(job) as (original, output):
        _copy_kept_rows(job, original, output)


def filter_json_into_array(job: FilterJob) -> None:
    """Write the kept row inside an array, since a file's only object may be taken for a wrapper around the rows."""
    with open_for_copying(job) as (original, output):
        output.write("[")
        _copy_kept_rows(job, original, output)
        output.write("]")
    job.warnings.append("its only row was put in an array, because it would otherwise be misread")


def _has_one_object_per_line(text: TextIO) -> bool:
    """Return whether a file looks like JSON Lines.

    Only the first two lines are looked at. They are not parsed, so that an error in the first is reported on that line.
    """
    text.seek(0)
    lines = (line for line in iter(partial(text.readline, _CHUNK_CHARACTERS), "") if line.strip())
    first = next(lines)
    second = next(lines, "")
    return first.endswith("\n") and not first.rstrip().endswith(("[", ",", ":")) and second.startswith("{")


def _read_lines(text: TextIO) -> NumberedRecords:
    for number, line in numbered_lines(text):
        content = line.strip()
        end = 0
        # Concatenating files that lack their last line break leaves two objects on a line.
        while end < len(content):
            try:
                value, end = DECODER.raw_decode(content, end)
            except json.JSONDecodeError as error:
                raise invalid_json_error(error, number) from error
            except RecursionError as error:
                raise limits.too_deep_error(number) from error
            yield number, _to_record(value, number)


def _move_to_each_row(scanner: JsonScanner, rows_key: str | None) -> Iterator[int]:
    """Move the scanner to each row in turn, and yield the row's line. The caller must read the row before going on."""
    if rows_key is not None:
        for key in scanner.object_keys():
            if key == rows_key:
                yield from scanner.array_items()
            else:
                _skip_value(scanner)
    elif scanner.peek() == "[":
        yield from scanner.array_items()
    else:
        while scanner.peek():
            yield scanner.line


def _skip_value(scanner: JsonScanner) -> _Shape:
    """Move past a value that may be as large as the file, and return its shape."""
    if scanner.peek() == "{":
        for _ in scanner.object_keys():
            scanner.read_value()
        return _Shape.OBJECT
    if scanner.peek() == "[":
        shapes = {_list_shape(scanner.read_value()) for _ in scanner.array_items()}
        for shape in (_Shape.LIST_OF_ROWS, _Shape.LIST_OF_MESSAGES):
            if shape in shapes:
                return shape
        return _Shape.LIST_OF_VALUES
    scanner.read_value()
    return _Shape.SCALAR


def _list_shape(item: Any) -> _Shape:
    """Return what kind of list has this item, which comes from ``DECODER`` and so is a tuple if it is an object."""
    if type(item) is not tuple:
        return _Shape.LIST_OF_VALUES
    is_message = any(column_key(key) in _SPEAKER_KEYS for key, _ in item)
    return _Shape.LIST_OF_MESSAGES if is_message else _Shape.LIST_OF_ROWS


def _find_rows_key(text: TextIO, context: ReadContext, is_named_jsonl: bool) -> str | None:
    """Return the key under which a file's first object has the rows, or ``None`` if that object is itself a row."""
    scanner = JsonScanner(text)
    shape_of_key = {key: _skip_value(scanner) for key in scanner.object_keys()}
    if scanner.peek():  # More objects follow.
        return None
    lists = [key for key, shape in shape_of_key.items() if shape in (_Shape.LIST_OF_ROWS, _Shape.LIST_OF_MESSAGES)]
    shapes = set(shape_of_key.values())
    if any(map(recognize_split, lists)):
        key = choose_split(lists, context.split, context.warnings, "Name a file that has that split.")
    elif "data" in lists:
        key = "data"
    elif shapes == {_Shape.LIST_OF_VALUES} and {"columns", "data"} <= shape_of_key.keys():
        raise ContentError(f"was written by pandas with orient='split'. {_ORIENT_ADVICE}")
    elif shapes in ({_Shape.OBJECT}, {_Shape.LIST_OF_VALUES}):
        raise ContentError(
            f"is one object with the keys {listing(map(repr, shape_of_key))}, which hold whole columns or rows, as "
            f"from pandas' orient='columns' or 'index'. {_ORIENT_ADVICE}"
        )
    elif not lists or is_named_jsonl or _Shape.LIST_OF_MESSAGES in shapes:
        return None
    elif len(lists) == 1:
        key = lists[0]
    else:
        raise ContentError(
            f"has lists under {listing(map(repr, lists))}. Rename the key that has the rows to {context.split!r}."
        )
    if others := [repr(other) for other in shape_of_key if other != key and not recognize_split(other)]:
        skipped = f"{counted(len(others), 'key')}: {listing(others)}"
        context.warnings.append(f"read the rows under {key!r}, and skipped {skipped}")
    return key


def _to_record(value: Any, line: int) -> Record:
    """Convert a row from ``DECODER`` to a record. A number that fills a whole cell stays as it was typed."""
    if type(value) is tuple:  # `DECODER` gives a JSON object as a tuple of pairs.
        cells = [
            (name, item if isinstance(item, str) else _convert_nested(item, depth=1, line=line)) for name, item in value
        ]
        return make_record(cells, line)
    advice = 'Give each row as an object, such as {"text": "..."}'
    if isinstance(value, list):
        raise ContentError(
            f"is not a JSON object but a list. {advice}, which pandas writes with orient='records'.", line
        )
    raise ContentError(f"is not a JSON object but {json.dumps(value, ensure_ascii=False)[:40]}. {advice}.", line)


def _convert_nested(value: Any, depth: int, line: int) -> Any:
    """Convert a value from ``DECODER`` to ordinary dicts, lists and numbers."""
    if depth > limits.NESTING:
        raise limits.too_deep_error(line)
    if type(value) is tuple:
        return {key: item if type(item) is str else _convert_nested(item, depth + 1, line) for key, item in value}
    if type(value) is list:
        return [_convert_nested(item, depth + 1, line) for item in value]
    if type(value) is NumberText:
        try:
            return int(value)
        except ValueError:
            return float(value)
    return value


def _copy_kept_rows(job: FilterJob, original: TextIO, output: TextIO) -> None:
    """Copy what precedes the first row, the kept rows with one separator between each two, and what follows."""
    columns = [edits.column for edits in job.edits]
    editors = [JsonEditor(edits, _records_with_text(job), original.encoding, columns) for edits in job.edits]
    offset = 0
    has_written_row = False
    separator = ""
    for position, ((start, end), is_kept) in enumerate(zip(_row_spans(job), job.keep_mask, strict=True)):
        if position == 0:
            for copied in range(0, start, _CHUNK_CHARACTERS):
                output.write(original.read(min(start - copied, _CHUNK_CHARACTERS)))
        else:
            between = original.read(start - offset)
            # Among the separators between two kept rows, the first one with a line break is used.
            if "\n" not in separator and "\r" not in separator:
                separator = between
        row = original.read(end - start)
        for editor in editors:
            row = editor.edit(position, row)
        offset = end
        if is_kept:
            output.write(separator + row if has_written_row else row)
            has_written_row = True
            separator = ""
    shutil.copyfileobj(original, output)


def _records_with_text(job: FilterJob) -> Iterator[tuple[Record, str]]:
    """Yield each row's record, and its text as the file has it."""
    with open_verbatim(job.source) as text:
        if text.read(1) != BOM:
            text.seek(0)
        offset = 0
        for (_, record), (start, end) in zip(read_json(job.source, job.context), _row_spans(job), strict=True):
            for skipped in range(offset, start, _CHUNK_CHARACTERS):
                text.read(min(start - skipped, _CHUNK_CHARACTERS))
            yield record, text.read(end - start)
            offset = end


def _row_spans(job: FilterJob) -> Iterator[tuple[int, int]]:
    """Yield where each row starts and ends, in characters after the byte-order mark."""
    next(read_json(job.source, job.context))  # Reading the first row sets `rows_key`.
    with open_verbatim(job.source) as text:
        bom_length = int(text.read(1) == BOM)
        scanner = JsonScanner(text, whitespace=r"\s")
        for _ in _move_to_each_row(scanner, job.context.rows_key):
            start = scanner.offset
            scanner.read_value()
            yield start - bom_length, scanner.offset - bom_length


# The second writer is tried only if the first one's output does not read back as the kept rows.
JSON = FileFormat(read_json, [filter_json, filter_json_into_array])
