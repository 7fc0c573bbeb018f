"""Recognising which columns hold a row's text, and taking that text out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_lora.datamodules.conversations import conversation, read_tools, read_turns
from lightning_lora.datamodules.example import Example, Turn, cell_text, paragraphs
from lightning_lora.datamodules.readers import Table, column_key
from lightning_lora.errors import InputError, listing, suggestion

_PROMPTS = ("prompt", "prompts", "question", "instruction", "input", "query")
_RESPONSES = ("response", "responses", "completion", "answer", "output", "target")
_INPUTS = ("input", "context", "note")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_IMAGES = ("image", "images", "image_url", "image_path")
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
_LABELS = (("label", "labels"), ("category", "class", "intent", "sentiment", "score", "quality"), _RESPONSES)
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
    """

    name: str
    columns: Mapping[str, str]
    unused: Sequence[str]

    @property
    def origins(self) -> str:
        return ", ".join(f"{role} from {column!r}" for role, column in self.columns.items())

    def example(self, record: Mapping[str, Any]) -> Example:
        if self.name == "text":
            return Example({"text": self._text(record, "text")})
        if self.name in ("text_label", "pair_label"):
            texts = {role: self._text(record, role) for role in ("text", "text_pair") if role in self.columns}
            return Example(texts | {"label": self._text(record, "label").strip()})
        system = self._text(record, "system")
        turns: list[Turn] = [{"role": "system", "content": system}] if system.strip() else []
        column = self.columns.get("tools")
        tools = read_tools(record.get(column), column) if column else []
        if self.name == "conversation":
            said = read_turns(record.get(self.columns["messages"]), self.columns["messages"])
            return conversation(said if said and said[0]["role"] == "system" else turns + said, tools)
        if self._holds_messages(record, "prompt"):
            return conversation(
                turns + self._turns(record, "prompt", "user") + self._turns(record, "response", "assistant"), tools
            )

        instruction, context, response = (self._text(record, role) for role in ("prompt", "input", "response"))
        parts = (instruction, context) if instruction.strip() and context.strip() else None
        prompt = paragraphs(*parts) if parts else instruction if instruction.strip() else context
        turns.append({"role": "user", "content": prompt})
        if response.strip():
            turns.append({"role": "assistant", "content": response})
        return Example({"prompt": prompt, "response": response}, turns, tools, parts)

    def group(self, record: Mapping[str, Any]) -> str | None:
        return self._text(record, "group").strip() or None

    def _text(self, record: Mapping[str, Any], role: str) -> str:
        return cell_text(record, self.columns.get(role))

    def _holds_messages(self, record: Mapping[str, Any], role: str) -> bool:
        cell = record.get(self.columns[role]) if role in self.columns else None
        return isinstance(cell, list) and all(isinstance(message, dict) for message in cell)

    def _turns(self, record: Mapping[str, Any], role: str, speaker: str) -> list[Turn]:
        if self._holds_messages(record, role):
            return read_turns(record[self.columns[role]], self.columns[role])
        return [{"role": speaker, "content": text}] if (text := self._text(record, role)).strip() else []


class _Columns:
    """A table's columns, and those that the user named for each role."""

    def __init__(self, table: Table, named: Mapping[str, str], optional: Iterable[str]) -> None:
        self.found = table.columns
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
        if self.is_guessed and (images := self.among(_IMAGES)):
            raise InputError(
                f"{self.has}. Images ({images[0]!r}) are not supported; name the columns of text to use them alone."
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
        return Layout(name, columns, [name for name in self.found if name not in columns.values()])


def prompt_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> Layout:
    """``named`` maps roles to the columns that the user gave. The table may lack those of the ``optional`` roles."""
    columns = _Columns(table, named, optional)
    if "text" in columns.named:
        return columns.layout("text", text=[columns.named["text"]])
    setting = {"system": columns.candidates("system", _SYSTEMS), "tools": columns.candidates("tools", ("tools",))}
    conversations = columns.candidates("messages", _CONVERSATIONS)
    if conversations and not columns.named.keys() & {"prompt", "response"}:
        if len(conversations) > 1:
            raise columns.unclear(["messages"])
        return columns.layout("conversation", messages=conversations, **setting)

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
