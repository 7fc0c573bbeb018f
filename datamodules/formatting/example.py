"""A row's content, free of the columns that it came from."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lora.datamodules.formatting.remarks import Remark
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

Turn = dict[str, Any]
"""A message as chat templates take it: a ``role``, a string as ``content``, and perhaps ``tool_calls``.

A reply may also have ``reasoning_content``. It has a ``weight`` of 0 if the row marks it as not to be trained, and
``in_prompt`` if it belongs to the row's prompt rather than to its completion.
"""

REASONING = "reasoning_content"
"""The key of a turn's reasoning."""


@dataclass(frozen=True)
class Example:
    """What a template makes token ids from.

    Attributes:
        fields: The texts as people read them. They are all there is to a plain or a labelled text.
        turns: A conversation; or a prompt and its response, as two turns. A missing response has no turn.
        tools: The schemas of the functions that the assistant may call.
        parts: The instruction and the input that make up the prompt, where they came apart.
        is_trained: False if a column marks the whole row as not to be trained.
        template_arguments: The row's own arguments for a chat template.
        remarks: What reading the row left out.
        is_rendered: Whether the prompt is already laid out in the model's chat format.
    """

    fields: Mapping[str, str]
    turns: Sequence[Turn] = ()
    tools: Sequence[dict[str, Any]] = ()
    parts: tuple[str, str] | None = None
    is_trained: bool = True
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    remarks: Sequence[Remark] = ()
    is_rendered: bool = False

    @property
    def replies(self) -> list[int]:
        """The positions of the assistant's turns."""
        return [index for index, turn in enumerate(self.turns) if turn["role"] == "assistant"]

    @property
    def trained_replies(self) -> list[int]:
        """The positions of the replies that the row means to be trained."""
        return [index for index in self.replies if is_target(self.turns[index])]

    @property
    def is_answered(self) -> bool:
        """Whether the last turn is a reply."""
        return bool(self.turns) and self.turns[-1]["role"] == "assistant"

    def with_answer(self, answer: str) -> "Example":
        """Put an answer in place of the label or of the last reply, or after the last turn."""
        if "label" in self.fields:
            return replace(self, fields={**self.fields, "label": answer}, is_trained=True)
        turns = self.without_answer().turns
        if not self.fields["response"].strip():  # It is this answer that matters, and not the earlier replies.
            turns = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
        reply = {"role": "assistant", "content": answer}
        return replace(self, fields={**self.fields, "response": answer}, turns=[*turns, reply], is_trained=True)

    def without_answer(self) -> "Example":
        """Take away the label or the last reply. A row whose replies were all marked as untrained stays so."""
        fields = {name: "" if name in ("label", "response") else text for name, text in self.fields.items()}
        if not self.is_answered:
            return replace(self, fields=fields)
        is_trained = self.is_trained and bool(self.trained_replies)
        return replace(self, fields=fields, turns=self.turns[:-1], is_trained=is_trained)

    def texts(self) -> Iterator[str]:
        """Every text of the row that is meant to reach the model."""
        if not self.turns:
            yield from (text for name, text in self.fields.items() if name != "label")
        for turn in self.turns:
            yield from turn_texts(turn)
        yield from strings_in(self.tools)
        yield from _keys_in(self.tools)

    def map_texts(self, change: Callable[[str], str]) -> "Example":
        """Apply ``change`` to every text that is meant to reach the model."""
        if not self.turns:
            fields = {name: text if name == "label" else change(text) for name, text in self.fields.items()}
            return replace(self, fields=fields)
        parts = self.parts and (change(self.parts[0]), change(self.parts[1]))
        return replace(self, turns=_mapped(self.turns, change), tools=_mapped(self.tools, change), parts=parts)


def is_target(turn: Turn) -> bool:
    """Whether a turn is a reply that is meant to be trained."""
    return turn["role"] == "assistant" and turn.get("weight") != 0 and not turn.get("in_prompt")


def turn_texts(turn: Turn) -> Iterator[str]:
    """A turn's content, its reasoning, its speaker, and the names and arguments of its tool calls."""
    yield turn["content"]
    yield from (str(turn[key]) for key in (REASONING, "name", "tool_call_id") if key in turn)
    for call in turn.get("tool_calls", ()):
        yield from strings_in(call["function"])
        yield from _keys_in(call["function"]["arguments"])


def strings_in(value: Any) -> Iterator[str]:
    """The strings among the values of nested lists and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _keys_in(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    return value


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
