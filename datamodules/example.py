"""A row's content, free of the columns that it came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_lora.datamodules.readers import Table
from lightning_lora.errors import InputError

Turn = dict[str, Any]
"""A message as chat templates take it: a ``role``, a string as ``content``, and perhaps ``tool_calls``."""


@dataclass(frozen=True)
class Example:
    """What a template makes token ids from.

    Attributes:
        fields: The texts as people read them. They are all there is to a plain or a labelled text.
        turns: A conversation; or a prompt and its response, as two turns. A missing response has no turn.
        tools: The schemas of the functions that the assistant may call.
        parts: The instruction and the input that make up the prompt, where they came apart.
    """

    fields: Mapping[str, str]
    turns: Sequence[Turn] = ()
    tools: Sequence[dict[str, Any]] = ()
    parts: tuple[str, str] | None = None

    @property
    def replies(self) -> list[int]:
        return [index for index, turn in enumerate(self.turns) if turn["role"] == "assistant"]

    @property
    def is_answered(self) -> bool:
        return bool(self.turns) and self.turns[-1]["role"] == "assistant"

    def with_answer(self, answer: str) -> "Example":
        """The answer takes the place of the label or of the last reply, or follows the last turn."""
        if "label" in self.fields:
            return replace(self, fields={**self.fields, "label": answer})
        turns = self.without_answer().turns
        if not self.fields["response"].strip():  # It is this answer that matters, and not the earlier replies.
            turns = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
        reply = {"role": "assistant", "content": answer}
        return replace(self, fields={**self.fields, "response": answer}, turns=[*turns, reply])

    def without_answer(self) -> "Example":
        fields = {name: "" if name in ("label", "response") else text for name, text in self.fields.items()}
        return replace(self, fields=fields, turns=self.turns[:-1] if self.is_answered else self.turns)


def cell_text(record: Mapping[str, Any], column: str | None) -> str:
    """A cell as text. A missing one is empty."""
    value = None if column is None else record.get(column)
    if value is None:
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(
            f"the column {column!r} has a {type(value).__name__}: {str(value)[:60]!r}. "
            "Make it a string, or name another column."
        )
    return whole_characters(value if isinstance(value, str) else json.dumps(value), column)


def whole_characters(text: str, column: str | None) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the column {column!r} has half a character, {text[error.start]!a}. Remove or complete it."
        ) from error
    return text


def paragraphs(*texts: str) -> str:
    """Join the texts that are not empty with blank lines."""
    return "\n\n".join(filter(None, texts))


def fault_in(table: Table, row: int, error: InputError) -> InputError:
    """An error about a record, with the file and line in front."""
    return InputError(f"{table.name}, {table.place(row)}: {error}")
