"""A row's content, independent of the columns that it came from.

The code that works on a single row raises ``InputError`` with a message that starts in lower case and has no location.
Its caller puts the file and the line in front with :func:`error_in_row`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lightning_lora.core.pairs import SWAP
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

if TYPE_CHECKING:  # This import would load Lightning, which commands that only read labels do without.
    from lightning_lora.datamodules.formatting.row_warnings import RowWarning

Turn = dict[str, Any]
"""A message as chat templates take it: a ``role``, a string as ``content``, and perhaps ``tool_calls``.

A reply may also have ``reasoning_content``. It has a ``weight`` of 0 if the row marks it as not to be trained, and
``in_prompt`` if it belongs to the row's prompt rather than to its completion.
"""

REASONING = "reasoning_content"
"""The key of a turn's reasoning."""


@dataclass(frozen=True)
class Example:
    """The content of one row, from which a template makes token ids.

    Attributes:
        fields: The texts as people read them. A plain or a labelled text has nothing else.
        turns: A conversation, or a prompt and its response as two turns. A missing response has no turn.
        tools: The schemas of the functions that the assistant may call.
        parts: The instruction and the input that make up the prompt, if the row has them in two columns.
        is_trained: False if a column marks the whole row as not to be trained.
        template_arguments: The row's own arguments for a chat template.
        warnings: Warnings about what was left out or changed while the row was read.
        is_rendered: Whether the prompt is already laid out in the model's chat format.
    """

    fields: Mapping[str, str]
    turns: Sequence[Turn] = ()
    tools: Sequence[dict[str, Any]] = ()
    parts: tuple[str, str] | None = None
    is_trained: bool = True
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence["RowWarning"] = ()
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
        """Return a copy with ``answer`` in place of the label or the last reply, or as a new last turn."""
        if "label" in self.fields:
            return replace(self, fields={**self.fields, "label": answer}, is_trained=True)
        turns = self.without_answer().turns
        if not self.fields["response"].strip():  # Only the new answer is then trained, and no earlier reply.
            turns = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
        reply = {"role": "assistant", "content": answer}
        return replace(self, fields={**self.fields, "response": answer}, turns=[*turns, reply], is_trained=True)

    def without_answer(self) -> "Example":
        """Return a copy without the label or the last reply. A row that had no reply to train stays untrained."""
        fields = {name: "" if name in ("label", "response") else text for name, text in self.fields.items()}
        if not self.is_answered:
            return replace(self, fields=fields)
        is_trained = self.is_trained and bool(self.trained_replies)
        return replace(self, fields=fields, turns=self.turns[:-1], is_trained=is_trained)

    def texts(self) -> list[str]:
        """Return every text of the row that is meant to reach the model."""
        if not self.turns:
            return [text for name, text in self.fields.items() if name != "label"]
        return conversation_texts(self.turns, self.tools)

    def map_texts(self, change: Callable[[str], str]) -> "Example":
        """Return a copy with ``change`` applied to every text that is meant to reach the model."""
        if not self.turns:
            fields = {name: text if name == "label" else change(text) for name, text in self.fields.items()}
            return replace(self, fields=fields)
        parts = self.parts and (change(self.parts[0]), change(self.parts[1]))
        return replace(
            self, turns=_map_strings(self.turns, change), tools=_map_strings(self.tools, change), parts=parts
        )


@dataclass(frozen=True, kw_only=True)
class Pair(Example):
    """A prompt with two replies. Its ``fields`` are ``prompt``, ``chosen`` and ``rejected``, and it has no ``turns``.

    Attributes:
        prompt: The prompt alone.
        chosen: The turns of the preferred reply. There are several if it calls tools, or if the conversation goes on.
        rejected: The turns of the other reply.
    """

    prompt: Example
    chosen: Sequence[Turn]
    rejected: Sequence[Turn]

    @property
    def has_same_replies(self) -> bool:
        """Whether the replies differ at most in the white space around them."""
        chosen, rejected = (list(map(str.strip, conversation_texts(reply))) for reply in (self.chosen, self.rejected))
        return chosen == rejected

    def sides(self) -> list[Example]:
        """Return the prompt with the chosen reply, and the prompt with the rejected one."""
        return [
            replace(
                self.prompt,
                fields={"prompt": self.fields["prompt"], "response": self.fields[name]},
                turns=[*self.prompt.turns, *reply],
            )
            for name, reply in (("chosen", self.chosen), ("rejected", self.rejected))
        ]

    def with_answer(self, answer: str) -> "Pair":
        """Return a copy in which the replies have changed places. ``answer`` has to be ``SWAP``."""
        if answer != SWAP:
            raise InputError(f"a pair has two replies, and cannot take {answer!r:.60}. Give a prompt and a response.")
        fields = {**self.fields, "chosen": self.fields["rejected"], "rejected": self.fields["chosen"]}
        return replace(self, fields=fields, chosen=self.rejected, rejected=self.chosen)

    def without_answer(self) -> Example:
        return self.prompt

    def texts(self) -> list[str]:
        return [*self.prompt.texts(), *conversation_texts([*self.chosen, *self.rejected])]


def is_target(turn: Turn) -> bool:
    """Return whether a turn is a reply that is meant to be trained."""
    return turn["role"] == "assistant" and turn.get("weight") != 0 and not turn.get("in_prompt")


def conversation_texts(turns: Iterable[Turn], tools: Sequence[dict[str, Any]] = ()) -> list[str]:
    """Return the turns' contents, reasoning and speakers' names, and the strings of their tool calls and the tools."""
    texts = []
    for turn in turns:
        texts.append(turn["content"])
        for key in (REASONING, "name", "tool_call_id"):
            if key in turn:
                texts.append(str(turn[key]))
        for call in turn.get("tool_calls", ()):
            texts += nested_strings(call["function"])
            texts += _nested_keys(call["function"]["arguments"])
    if tools:
        texts += nested_strings(tools)
        texts += _nested_keys(tools)
    return texts


def nested_strings(value: Any) -> Iterator[str]:
    """Yield the strings among the values of nested lists and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from nested_strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from nested_strings(item)


def _nested_keys(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _nested_keys(item)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


def cell_text(record: Mapping[str, Any], column: str | None) -> str:
    """Return a cell as text, which is empty if the cell is missing. Raise ``InputError`` for a list or an object."""
    value = None if column is None else record.get(column)
    if value is None:
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(
            f"the column {column!r} has a {type(value).__name__}: {str(value)[:60]!r}. "
            "Make it a string, or name another column."
        )
    return require_valid_unicode(value if isinstance(value, str) else json.dumps(value), column)


def require_valid_unicode(text: str, column: str | None) -> str:
    """Return ``text``, or raise ``InputError`` if it has half of a surrogate pair, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the column {column!r} has half a character, {text[error.start]!a}. Remove or complete it."
        ) from error
    return text


def join_paragraphs(*texts: str) -> str:
    """Join the texts that are not empty with blank lines."""
    return "\n\n".join(filter(None, texts))


def error_in_row(table: Table, row: int, error: InputError) -> InputError:
    """Return a copy of an error about one row, with the row's file and line in front of the message."""
    return InputError(f"{table.name}, {table.place(row)}: {error}")
