"""Decoding JSON so that a cell's number stays as it was typed: 1.50 is a response, not a float."""

import json
from typing import Any

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, Record
from lightning_lora.datamodules.io.records import Number, make_record


def _constant(name: str) -> Number | None:
    """Python writes a missing value as ``NaN``."""
    return None if name == "NaN" else Number(name)


DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=_constant, object_pairs_hook=tuple, strict=False
)
"""Gives an object as a tuple of pairs, so that a repeated key is seen."""


def json_record(value: Any, line: int) -> Record:
    """The record for a value of ``DECODER``'s."""
    if type(value) is not tuple:
        found = "a list" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)[:40]
        raise ContentError(
            f'is not a JSON object but {found}. Give each row as an object, such as {{"text": "..."}}'
            + (", which pandas writes with orient='records'." if isinstance(value, list) else "."),
            line,
        )
    return make_record(
        [(name, item if isinstance(item, str) else _nested(item, 1, line)) for name, item in value], line
    )


def _nested(value: Any, depth: int, line: int) -> Any:
    if depth > limits.NESTING:
        raise limits.too_deep(line)
    if type(value) is tuple:
        return {key: item if type(item) is str else _nested(item, depth + 1, line) for key, item in value}
    if type(value) is list:
        return [_nested(item, depth + 1, line) for item in value]
    if type(value) is Number:
        try:
            return int(value)
        except ValueError:
            return float(value)
    return value


def invalid_json(error: json.JSONDecodeError, line: int) -> ContentError:
    near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return ContentError(
        f"is not valid JSON: {error.msg.removesuffix(' at')} near {near!r}. Correct it: JSON has double quotes, "
        "no comments or Markdown fences, and no comma after a last item.",
        line,
    )
