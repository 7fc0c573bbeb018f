"""Recognising which columns hold a row's text, and taking that text out."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from lightning_lora.core.text import listing, suggestion
from lightning_lora.datamodules.formatting.conversations import conversation
from lightning_lora.datamodules.formatting.example import Example, Turn, cell_text, paragraphs, whole_characters
from lightning_lora.datamodules.formatting.marks import listed_marks, mark_columns, row_mark, with_message_marks
from lightning_lora.datamodules.formatting.messages import (
    UNREAD,
    holds_messages,
    read_arguments,
    read_history,
    read_tools,
    read_turns,
)
from lightning_lora.datamodules.formatting.remarks import Remark
from lightning_lora.datamodules.io import Table, column_key
from lightning_lora.errors import InputError

_PROMPTS = ("prompt", "prompts", "question", "instruction", "input", "query")
_RESPONSES = ("response", "responses", "completion", "answer", "output", "target")
_INPUTS = ("input", "context", "note")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_MEDIA = {
    "Images": ("image", "images", "image_url", "image_path"),
    "Videos": ("videos",),
    "Recordings": ("audios",),
}
_SAMPLED_ROWS = 1000
# Names that mean a prompt and its response only when both are there.
_EXCHANGES = (
    ("problem", "solution"),
    ("input_text", "target_text"),
    ("source", "target"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("article", "highlights"),
)

# The first group that has a match decides.
_TEXTS = (("text", "sentence"), _PROMPTS, ("content", "review", "tweet", "utterance"))
_LABELS = (
    ("label", "labels"),
    ("category", "class", "intent", "sentiment", "score", "quality"),
    _RESPONSES,
    ("tags", "categories"),
)
_IDS = ("id", "idx", "index", "column 1", "unnamed: 0")  # The last two are the index that pandas writes.
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("#1 string", "#2 string"),
)


@dataclass(frozen=True)
class Layout:
    """How a table's records become examples. Errors about a record go on from its place.

    Attributes:
        name: ``prompt_response``, ``instruction``, ``conversation``, ``text``, ``text_label`` or ``pair_label``.
        columns: What each column that is used holds, such as ``prompt`` or ``group`` -> that column.
        unused: The table's other columns.
        marks: The columns that say whether a row is trained.
    """

    name: str
    columns: Mapping[str, str]
    unused: Sequence[str]
    marks: Sequence[str] = ()

    @property
    def origins(self) -> str:
        """Say which column each part of a row comes from."""
        origins = [f"{role} from {name!r}" for role, name in self.columns.items()]
        return ", ".join([*origins, *(f"whether to train from {name!r}" for name in self.marks)])

    def without_marks(self) -> "Layout":
        """The same layout for rows that are used whatever their marks say, such as those to predict."""
        return replace(self, unused=[*self.unused, *self.marks], marks=())

    def example(self, record: Mapping[str, Any]) -> Example:
        """Take a record's content out of its columns."""
        if self.name == "text":
            example = Example({"text": self._text(record, "text")})
        elif self.name in ("text_label", "pair_label"):
            texts = {role: self._text(record, role) for role in ("text", "text_pair") if role in self.columns}
            example = Example(texts | {"label": label_text(record, self.columns.get("label"))})
        else:
            example = self._dialogue(record)
        # A list in a column of marks has one for each message, and was applied to the turns.
        of_row = [name for name in self.marks if not self._marks_messages(record, name)]
        marks = [row_mark(record, name) for name in of_row]
        return example if all(marks) else replace(example, is_trained=False)

    def group(self, record: Mapping[str, Any]) -> str | None:
        """The record's class or source, if the user named a column of those."""
        if "group" in self.columns and self.columns["group"] == self.columns.get("label"):
            return label_text(record, self.columns["group"]) or None
        return self._text(record, "group").strip() or None

    def _dialogue(self, record: Mapping[str, Any]) -> Example:
        """The example of a conversation, or of a prompt and its response."""
        history = self._read(record, "history", read_history) or []
        prompt, response = self._cell(record, "prompt"), self._cell(record, "response")
        fields, parts = None, None
        if self.name == "conversation":
            turns = self._read(record, "messages", read_turns)
            for name in self.marks:
                if self._marks_messages(record, name):
                    turns = with_message_marks(turns, listed_marks(record[name]) or [], name)
        elif holds_messages(prompt) or holds_messages(response):
            turns = self._prompt_and_completion(record)
        else:
            instruction, context, answer = (self._text(record, role) for role in ("prompt", "input", "response"))
            parts = (instruction, context) if instruction.strip() and context.strip() else None
            question = paragraphs(*parts) if parts else instruction if instruction.strip() else context
            turns = [{"role": "user", "content": question}]
            if answer.strip():
                turns.append({"role": "assistant", "content": answer})
            fields = None if history else {"prompt": question, "response": answer}

        turns = _with_system(history + turns, self._system(record))
        return Example(
            fields or conversation(turns).fields,
            turns,
            self._read(record, "tools", read_tools) or (),
            parts,
            template_arguments=self._read(record, "template_arguments", read_arguments) or {},
            remarks=_unread_keys(turns),
        )

    def _prompt_and_completion(self, record: Mapping[str, Any]) -> list[Turn]:
        """The turns of a row whose prompt or completion is a list of messages. Only the completion is trained."""
        prompt = self._turns(record, "prompt", "user")
        if (context := self._text(record, "input")).strip():
            asked = prompt.pop() if prompt and prompt[-1]["role"] == "user" else {"role": "user", "content": ""}
            prompt.append(asked | {"content": paragraphs(asked["content"], context)})
        completion = self._turns(record, "response", "assistant")
        if completion[: len(prompt)] == prompt:  # Some data sets repeat the prompt at the start of the completion.
            completion = completion[len(prompt) :]
        return [turn | {"in_prompt": True} if turn["role"] == "assistant" else turn for turn in prompt] + completion

    def _turns(self, record: Mapping[str, Any], role: str, speaker: str) -> list[Turn]:
        if holds_messages(self._cell(record, role)):
            return self._read(record, role, read_turns)
        text = self._text(record, role)
        return [{"role": speaker, "content": text}] if text.strip() else []

    def _system(self, record: Mapping[str, Any]) -> str:
        """Anthropic's layout may give the system prompt as a list of parts."""
        if not isinstance(parts := self._cell(record, "system"), list):
            return self._text(record, "system")
        return read_turns([{"role": "system", "content": parts}], self.columns["system"])[0]["content"]

    def _marks_messages(self, record: Mapping[str, Any], column: str) -> bool:
        return self.name == "conversation" and listed_marks(record.get(column)) is not None

    def _cell(self, record: Mapping[str, Any], role: str) -> Any:
        cell = record.get(self.columns[role]) if role in self.columns else None
        is_one_message = isinstance(cell, dict) and cell.keys() >= {"role", "content"}
        return [cell] if is_one_message else cell

    def _text(self, record: Mapping[str, Any], role: str) -> str:
        return cell_text(record, self.columns.get(role))

    def _read(self, record: Mapping[str, Any], role: str, reader: Callable[[Any, str], Any]) -> Any:
        return reader(self._cell(record, role), self.columns[role]) if role in self.columns else None


def label_text(record: Mapping[str, Any], column: str | None) -> str:
    """A label as text. A list of labels becomes JSON text, such as ``["bug", "ui"]``."""
    cell = record.get(column) if column else None
    if not isinstance(cell, list):
        return cell_text(record, column).strip()
    labels = [cell_text({str(column): item}, column).strip() for item in cell]
    return whole_characters(json.dumps(labels, ensure_ascii=False), column)


def _with_system(turns: list[Turn], system: str) -> list[Turn]:
    """Put the text of a system column first. A conversation's own system turn follows it, unless it says the same."""
    if not system.strip():
        return turns
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    own = turns[0]["content"]
    return (
        turns
        if own.lstrip().startswith(system.strip())
        else [turns[0] | {"content": paragraphs(system, own)}, *turns[1:]]
    )


def _unread_keys(turns: Sequence[Turn]) -> list[Remark]:
    keys = [key for turn in turns for key in turn.get(UNREAD, ())]
    return [Remark("left out unknown keys of the messages in {}", keys)] if keys else []


class _Columns:
    """A table's columns, and those that the user named for each role."""

    def __init__(self, table: Table, named: Mapping[str, str], optional: Iterable[str]) -> None:
        self.table, self.found = table, table.columns
        self.has = f"{table.name} has the columns {listing(map(repr, self.found), 20)}"
        self.named = {role: column_key(name) for role, name in named.items() if column_key(name) in self.found}
        if column_key(named.get("group", "")) == "field" and "topic" in self.found:  # As S2L's own code has it.
            self.named.setdefault("group", "topic")
        for role, name in named.items():
            if role not in self.named and role not in optional:
                fix = f"Name one of them.{suggestion(name, self.found)}"
                raise InputError(f"data.{role}_column is {name!r}, but {self.has}. {fix}")
        self.is_guessed = self.named.keys() <= {"group"}
        if self.is_guessed and {"chosen", "rejected"} <= set(self.found):
            raise InputError(f"{self.has}. Preference pairs are not supported; name the columns to train on.")
        for medium, names in _MEDIA.items():
            if self.is_guessed and (found := self.among(names)):
                raise InputError(
                    f"{self.has}. {medium} ({found[0]!r}) are not supported; name the columns of text to use them "
                    "alone."
                )

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.found]

    def candidates(self, role: str, *groups: Sequence[str]) -> list[str]:
        if role in self.named:
            return [self.named[role]]
        # The group may well be the response or the label.
        taken = {name for other, name in self.named.items() if other != "group" or role not in ("response", "label")}
        matches = ([name for name in self.among(group) if name not in taken] for group in groups)
        return next(filter(None, matches), [])

    def of_lists(self, role: str, names: Sequence[str]) -> list[str]:
        """The candidates whose first rows hold lists. A column such as ``history`` may also be ordinary text."""
        found = []
        for name in self.candidates(role, names):
            cells = [record.get(name) for record in islice(self.table.records(), _SAMPLED_ROWS)]
            if all(isinstance(cell, list) or str(cell or "[").lstrip().startswith("[") for cell in cells):
                found.append(name)
        return found

    def are_prompts(self, column: str) -> bool:
        """Whether most of a column's first conversations end without a reply, so that another column has that."""
        cells = [record.get(column) for record in islice(self.table.records(), _SAMPLED_ROWS)]
        with suppress(InputError):  # It will be raised again, with the row's place.
            conversations = [read_turns(cell, column) for cell in cells if holds_messages(cell)]
            return 2 * sum(turns[-1]["role"] != "assistant" for turns in conversations if turns) > len(cells)
        return False

    def pair(self, pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        return next((pair for pair in pairs if len(self.among(pair)) == 2), None)

    def unclear(self, roles: Sequence[str], otherwise: str = "") -> InputError:
        return InputError(
            f"{self.has}, and it is not clear which holds the {' and which the '.join(roles)}. "
            f"Set {' and '.join(f'data.{role}_column' for role in roles)}{otherwise}."
        )

    def layout(self, name: str, **roles: Sequence[str]) -> Layout:
        columns = {role: names[0] for role, names in roles.items() if names}
        if "group" in self.named:
            columns["group"] = self.named["group"]
        others = [column for column in self.found if column not in columns.values()]
        marks = mark_columns(self.table, others, columns.get("messages") or columns.get("response"))
        return Layout(name, columns, [column for column in others if column not in marks], marks)


def prompt_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> Layout:
    """``named`` maps roles to the columns that the user gave. The table may lack those of the ``optional`` roles."""
    columns = _Columns(table, named, optional)
    if "text" in columns.named:
        return columns.layout("text", text=[columns.named["text"]])
    setting = {
        "system": columns.candidates("system", _SYSTEMS),
        "tools": columns.candidates("tools", ("tools",)) or columns.of_lists("tools", ("functions",)),
        "template_arguments": columns.candidates("template_arguments", ("chat_template_kwargs",)),
    }
    conversations = columns.candidates("messages", _CONVERSATIONS)
    if conversations and not columns.named.keys() & {"prompt", "response"}:
        if len(conversations) > 1:
            raise columns.unclear(["messages"])
        responses = columns.candidates("response", _RESPONSES)
        if not (responses and columns.are_prompts(conversations[0])):
            return columns.layout("conversation", messages=conversations, **setting)
        if len(responses) > 1:
            raise columns.unclear(["prompt", "response"])
        return columns.layout("prompt_response", prompt=conversations, response=responses, **setting)

    setting["history"] = columns.of_lists("history", ("history",))
    prompts, responses = columns.candidates("prompt", _PROMPTS), columns.candidates("response", _RESPONSES)
    inputs = columns.candidates("input", _INPUTS)
    if len(set(prompts) - set(inputs)) != 1 or not set(prompts) <= set(_PROMPTS):
        inputs = []
    prompts = [name for name in prompts if name not in inputs]
    if len(prompts) == 1 and (len(responses) == 1 or (not responses and "response" in optional)):
        name = "instruction" if inputs else "prompt_response"
        return columns.layout(name, prompt=prompts, input=inputs, response=responses, **setting)
    if columns.is_guessed and not prompts:
        if pair := columns.pair(_EXCHANGES):
            return columns.layout("prompt_response", prompt=pair[:1], response=pair[1:], **setting)
        if "text" in columns.found and not responses:
            return columns.layout("text", text=["text"])
        if "response" in optional and len(lone := columns.among(dict(_EXCHANGES))) == 1:
            return columns.layout("prompt_response", prompt=lone, **setting)
    unclear = [role for role, names in (("prompt", prompts), ("response", responses)) if len(names) != 1]
    raise columns.unclear(unclear, ", or data.messages_column for conversations, or data.text_column for plain text")


def label_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> Layout:
    """The same for a text, or a pair of texts, with a label."""
    columns = _Columns(table, named, optional)
    texts, seconds = columns.candidates("text", *_TEXTS), columns.candidates("text_pair")
    labels = columns.candidates("label", *_LABELS)
    if not columns.named.keys() & {"text", "text_pair"} and (pair := columns.pair(_PAIRS)):
        texts, seconds = [pair[0]], [pair[1]]
    # With one of two columns known, the other is no guess.
    if len(rest := [name for name in columns.found if name not in (*texts, *seconds, *labels, *_IDS)]) == 1:
        if labels and not texts:
            texts = rest
        elif texts and not labels and "label" not in optional:
            labels = rest
    unclear = ["text"] * (len(texts) != 1) + ["label"] * (len(labels) > 1 or not (labels or "label" in optional))
    if unclear:
        raise columns.unclear(unclear, ", and data.text_pair_column if there are pairs" if "text" in unclear else "")
    return columns.layout("pair_label" if seconds else "text_label", text=texts, text_pair=seconds, label=labels)
