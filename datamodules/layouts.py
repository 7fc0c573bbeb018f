"""Recognising which columns hold a row's text, and taking that text out."""

import math
from dataclasses import dataclass
from typing import Any

from lightning_lora.datamodules.readers import Source, column_key
from lightning_lora.errors import InputError, listing, suggestion

_PROMPT_NAMES = ("prompt", "prompts", "question", "instruction", "input", "query")
_RESPONSE_NAMES = ("response", "responses", "completion", "answer", "output", "target")
_CONTEXT_NAMES = ("input", "context")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are recognised."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if self.text is not None and (self.prompt, self.response) != (None, None):
            raise InputError(
                "data.text_column is set together with data.prompt_column or data.response_column. "
                "Keep the first to train on whole texts, or the others to train on responses."
            )


@dataclass(frozen=True)
class Layout:
    """``fields`` maps ``prompt`` and ``response``, or ``text``, to the columns that are joined to make each."""

    fields: dict[str, list[str]]
    group: str | None
    unused: list[str]

    def fields_of(self, source: Source, row: int) -> dict[str, str]:
        return {
            field: "\n\n".join(filter(None, (_text(source, row, column) for column in columns)))
            for field, columns in self.fields.items()
        }

    def group_of(self, source: Source, row: int) -> str | None:
        return None if self.group is None else _text(source, row, self.group).strip() or None


def recognize(source: Source, columns: Columns, group_required: bool) -> Layout:
    found = list(dict.fromkeys(name for record in source.records for name in record))
    has = f"{source.name} has the columns {listing(map(repr, found), 20)}"

    def named(option: str, name: str) -> str:
        if column_key(name) not in found:
            raise InputError(f"data.{option} is {name!r}, but {has}. Name one of them.{suggestion(name, found)}")
        return column_key(name)

    def candidates(field: str, given: str | None, usual: tuple[str, ...]) -> list[str]:
        taken = [column_key(name) for name in (columns.prompt, columns.response, columns.group) if name is not None]
        if given is not None:
            return [named(f"{field}_column", given)]
        return [name for name in usual if name in found and (name not in taken or field == "response")]

    prompts = candidates("prompt", columns.prompt, _PROMPT_NAMES)
    responses = [name for name in candidates("response", columns.response, _RESPONSE_NAMES) if [name] != prompts]
    context = [name for name in _CONTEXT_NAMES if name in found and name not in responses]
    if columns.prompt is not None or len(set(prompts) - set(context)) != 1:
        context = []
    prompts = [name for name in prompts if name not in context]

    if columns.text is not None or ("text" in found and not prompts and not responses):
        fields = {"text": [named("text_column", columns.text or "text")]}
    elif len(prompts) == 1 and len(responses) == 1:
        fields = {"prompt": prompts + context, "response": responses}
    else:
        unclear = [field for field, names in (("prompt", prompts), ("response", responses)) if len(names) != 1]
        raise InputError(
            f"{has}, and it is not clear which holds the {' and which the '.join(unclear)}. "
            f"Set {' and '.join(f'data.{field}_column' for field in unclear)}, or data.text_column for plain text."
        )

    group = None
    if columns.group is not None and (group_required or column_key(columns.group) in found):
        group = named("group_column", columns.group)
    used = {group, *(name for names in fields.values() for name in names)}
    return Layout(fields, group, [name for name in found if name not in used])


def _text(source: Source, row: int, column: str) -> str:
    """A cell as text. A missing one is empty."""
    value: Any = source.records[row].get(column)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    where = f"{source.name}, {source.place(row)}, has"
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{where} a {type(value).__name__} in the column {column!r}: {str(value)[:60]}. "
            "Make it a string, or name another column."
        )
    text = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} half a character, {text[error.start]!a}, in the column {column!r}. Remove or complete it."
        ) from error
    return text
