"""Recognising the role of each of a table's columns from its name, unless the user has named the columns.

A *role* is what a column holds, such as ``prompt``, ``label`` or ``group``. A *layout* gives each role its column.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from lightning_lora.core.text import listing, suggestion
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.loss_masks import find_mask_columns
from lightning_lora.datamodules.formatting.messages import holds_messages, read_turns
from lightning_lora.datamodules.formatting.pairs import PAIRS, PairColumns
from lightning_lora.datamodules.io import Table, column_key
from lightning_lora.errors import InputError

_PROMPTS = ("prompt", "prompts", "question", "instruction", "input", "query")
_RESPONSES = ("response", "responses", "completion", "answer", "output", "target")
_INPUTS = ("input", "context", "note")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_REPLY_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
_MEDIA = {
    "Images": ("image", "images", "image_url", "image_path"),
    "Videos": ("videos",),
    "Recordings": ("audios",),
}
# These names mean a prompt and its response only when both are present.
_PROMPT_RESPONSE_PAIRS = (
    ("problem", "solution"),
    ("input_text", "target_text"),
    ("source", "target"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("article", "highlights"),
)
# A classifier's text and label are looked for in groups of names. The first group that has a match decides.
_TEXTS = (("text", "sentence"), _PROMPTS, ("content", "review", "tweet", "utterance"))
_LABELS = (
    ("label", "labels"),
    ("category", "class", "intent", "sentiment", "score", "quality"),
    _RESPONSES,
    ("tags", "categories"),
)
_TEXT_PAIRS = (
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
_IDS = ("id", "idx", "index", "column 1", "unnamed: 0")  # The last two are the index that pandas writes.
_SAMPLED_ROWS = 1000


def detect_prompt_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> ColumnLayout:
    """Return the layout of a table of conversations, prompts with responses, or plain texts.

    Args:
        table: The rows.
        named: Maps a role, such as ``prompt``, to the column that the user gave for it.
        optional: The roles for which the table need not have a column.

    Raises:
        InputError: If it is not clear which column has a role. The message names the option that settles it.
    """
    columns = _ColumnFinder(table, named, optional)
    if columns.is_automatic:
        columns.refuse_pairs()
    if "text" in columns.named:
        return columns.layout("text", text=[columns.named["text"]])
    extras = _dialogue_extras(columns)
    responses = columns.candidates("response", _RESPONSES)
    conversations = columns.candidates("messages", _CONVERSATIONS)
    if conversations and not columns.named.keys() & {"prompt", "response"}:
        if len(conversations) > 1:
            raise columns.ambiguity_error(["messages"])
        if not (responses and columns.mostly_lacks_last_reply(conversations[0])):
            return columns.layout("conversation", messages=conversations, **extras)
        # The conversations stop before their last reply, so they are the prompts to the column of responses.
        if len(responses) > 1:
            raise columns.ambiguity_error(["prompt", "response"])
        return columns.layout("prompt_response", prompt=conversations, response=responses, **extras)

    extras["history"] = columns.list_candidates("history", ("history",))
    prompts, inputs = _prompts_and_inputs(columns)
    if len(prompts) == 1 and (len(responses) == 1 or (not responses and "response" in optional)):
        name = "instruction" if inputs else "prompt_response"
        return columns.layout(name, prompt=prompts, input=inputs, response=responses, **extras)
    if columns.is_automatic and not prompts:
        if pair := columns.find_pair(_PROMPT_RESPONSE_PAIRS):
            return columns.layout("prompt_response", prompt=pair[:1], response=pair[1:], **extras)
        if "text" in table.columns and not responses:
            return columns.layout("text", text=["text"])
        lone_prompts = columns.present(prompt for prompt, _ in _PROMPT_RESPONSE_PAIRS)
        if "response" in optional and len(lone_prompts) == 1:
            return columns.layout("prompt_response", prompt=lone_prompts, **extras)
    unclear = [role for role, names in (("prompt", prompts), ("response", responses)) if len(names) != 1]
    alternatives = ", or data.messages_column for conversations, or data.text_column for plain text"
    raise columns.ambiguity_error(unclear, alternatives)


def has_pairs(table: Table) -> bool:
    """Return whether a table has the usual columns of a chosen and a rejected reply."""
    return any(set(names) <= set(table.columns) for names in _REPLY_PAIRS)


def detect_pair_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> PairColumns:
    """Return the layout of a table of prompts with two replies each. See :func:`detect_prompt_layout`."""
    columns = _ColumnFinder(table, named, optional)
    usual_chosen, usual_rejected = columns.find_pair(_REPLY_PAIRS) or _REPLY_PAIRS[0]
    sides = {
        "chosen": columns.candidates("chosen", [usual_chosen]),
        "rejected": columns.candidates("rejected", [usual_rejected]),
    }
    if unclear := [role for role, names in sides.items() if not names]:
        has_one_reply = bool(columns.present((*_RESPONSES, *_CONVERSATIONS)))
        if len(unclear) == 2 and has_one_reply and (ratings := columns.present(("label", "kto_tag"))):
            raise InputError(
                f"{table.name} has one reply in each row, which {ratings[0]!r} rates. Such rows, as KTO takes them, "
                "are not pairs. To train on the good replies, use --config finetune."
            )
        raise columns.ambiguity_error(unclear, ". For rows with one reply, use --config finetune")
    prompts, inputs = _prompts_and_inputs(columns)
    prompts = prompts or columns.candidates("prompt", _CONVERSATIONS)
    if len(prompts) > 1:
        raise columns.ambiguity_error(["prompt"])
    history = columns.list_candidates("history", ("history",))
    layout = columns.layout(PAIRS, prompt=prompts, input=inputs, **sides, **_dialogue_extras(columns), history=history)
    return PairColumns(**vars(layout))


def detect_label_layout(table: Table, named: Mapping[str, str], optional: Sequence[str]) -> ColumnLayout:
    """Return the layout of a table of texts, or pairs of texts, with labels. See :func:`detect_prompt_layout`."""
    columns = _ColumnFinder(table, named, optional)
    if columns.is_automatic:
        columns.refuse_pairs()
    texts = columns.candidates("text", *_TEXTS)
    second_texts = columns.candidates("text_pair")
    labels = columns.candidates("label", *_LABELS)
    if not columns.named.keys() & {"text", "text_pair"} and (pair := columns.find_pair(_TEXT_PAIRS)):
        texts = [pair[0]]
        second_texts = [pair[1]]
    # If one of two columns is recognised, the other must have the remaining role.
    remaining = [name for name in table.columns if name not in (*texts, *second_texts, *labels, *_IDS)]
    if len(remaining) == 1:
        if labels and not texts:
            texts = remaining
        elif texts and not labels and "label" not in optional:
            labels = remaining

    unclear = []
    if len(texts) != 1:
        unclear.append("text")
    if len(labels) > 1 or (not labels and "label" not in optional):
        unclear.append("label")
    if unclear:
        alternatives = ", and data.text_pair_column if there are pairs" if "text" in unclear else ""
        raise columns.ambiguity_error(unclear, alternatives)
    name = "pair_label" if second_texts else "text_label"
    return columns.layout(name, text=texts, text_pair=second_texts, label=labels)


def _dialogue_extras(columns: "_ColumnFinder") -> dict[str, list[str]]:
    """Return the candidates for the roles that go with any prompt."""
    return {
        "system": columns.candidates("system", _SYSTEMS),
        "tools": columns.candidates("tools", ("tools",)) or columns.list_candidates("tools", ("functions",)),
        "template_arguments": columns.candidates("template_arguments", ("chat_template_kwargs",)),
    }


def _prompts_and_inputs(columns: "_ColumnFinder") -> tuple[list[str], list[str]]:
    """Return the candidates for the prompt, and those for the input that follows it."""
    prompts = columns.candidates("prompt", _PROMPTS)
    inputs = columns.candidates("input", _INPUTS)
    # A column such as `input` or `context` is appended to the prompt, as in Alpaca's data. That happens only if there
    # is exactly one other candidate for the prompt, and all the candidates' names are in `_PROMPTS`.
    if len(set(prompts) - set(inputs)) != 1 or not set(prompts) <= set(_PROMPTS):
        inputs = []
    return [name for name in prompts if name not in inputs], inputs


class _ColumnFinder:
    """Looks for the columns of each role, after checking that those which the user named exist.

    Attributes:
        named: Maps a role to the key of the column that the user gave for it, if the table has that column.
        is_automatic: Whether the user named no column of text, so that all of those must be recognised.
    """

    def __init__(self, table: Table, named: Mapping[str, str], optional: Iterable[str]) -> None:
        self._table = table
        self._description = f"{table.name} has the columns {listing(map(repr, table.columns), 20)}"
        for role, name in named.items():
            if isinstance(name, list | tuple):
                raise InputError(f"data.{role}_column is {name!r}. Name one column.")
        named = {role: str(name) for role, name in named.items()}  # A DataFrame's columns may be numbers.
        self.named = {role: column_key(name) for role, name in named.items() if column_key(name) in table.columns}
        # The published code of SmallToLarge (S2L), a data selection method, calls the column `topic` "field".
        if column_key(named.get("group", "")) == "field" and "topic" in table.columns:
            self.named.setdefault("group", "topic")
        for role, name in named.items():
            if role not in self.named and role not in optional:
                fix = f"Name one of them.{suggestion(name, table.columns)}"
                raise InputError(f"data.{role}_column is {name!r}, but {self._description}. {fix}")
        self.is_automatic = self.named.keys() <= {"group"}
        if self.is_automatic:
            self._refuse_media()

    def present(self, names: Iterable[str]) -> list[str]:
        """Return those of ``names`` that are columns of the table."""
        return [name for name in names if name in self._table.columns]

    def candidates(self, role: str, *name_groups: Sequence[str]) -> list[str]:
        """Return the columns that may have a role.

        This is the column that the user gave for the role, if there is one. Otherwise it is the columns named in the
        first of ``name_groups`` that has any, leaving out those that the user gave for another role.
        """
        if role in self.named:
            return [self.named[role]]
        may_be_group = role in ("response", "label")  # The user may well group the rows by their answers.
        taken = {name for other, name in self.named.items() if not (other == "group" and may_be_group)}
        for names in name_groups:
            if free := [name for name in self.present(names) if name not in taken]:
                return free
        return []

    def list_candidates(self, role: str, names: Sequence[str]) -> list[str]:
        """Return the candidates whose first rows hold lists. A column such as ``history`` may also be ordinary text."""
        return [name for name in self.candidates(role, names) if all(map(_may_be_list, self._first_cells(name)))]

    def mostly_lacks_last_reply(self, column: str) -> bool:
        """Return whether most of the first conversations in a column end without a reply.

        If so, the last reply is taken from a column of responses.
        """
        cells = self._first_cells(column)
        with suppress(InputError):  # It will be raised again later, with the row's place.
            conversations = [read_turns(cell, column) for cell in cells if holds_messages(cell)]
            return 2 * sum(turns[-1]["role"] != "assistant" for turns in conversations if turns) > len(cells)
        return False

    def find_pair(self, pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        """Return the first pair of names that are both columns of the table."""
        return next((pair for pair in pairs if len(self.present(pair)) == 2), None)

    def ambiguity_error(self, roles: Sequence[str], alternatives: str = "") -> InputError:
        """Return the error that asks the user to name the columns of these roles."""
        return InputError(
            f"{self._description}, and it is not clear which holds the {' and which the '.join(roles)}. "
            f"Set {' and '.join(f'data.{role}_column' for role in roles)}{alternatives}."
        )

    def layout(self, name: str, **candidates_of_role: Sequence[str]) -> ColumnLayout:
        """Return the layout that uses each role's first candidate, with the group column and any loss masks."""
        columns = {role: names[0] for role, names in candidates_of_role.items() if names}
        if "group" in self.named:
            columns["group"] = self.named["group"]
        others = [column for column in self._table.columns if column not in columns.values()]
        masks = find_mask_columns(self._table, others, columns.get("messages") or columns.get("response"))
        unused = [column for column in others if column not in masks]
        return ColumnLayout(name, columns, unused, masks)

    def refuse_pairs(self) -> None:
        """Raise ``InputError`` if the table has preference pairs."""
        if has_pairs(self._table):
            raise InputError(
                f"{self._description}, which are preference pairs. To train on them, use --config preference. To train "
                "on one reply of each, name its column and that of the prompts."
            )

    def _first_cells(self, column: str) -> list[Any]:
        return [record.get(column) for record in islice(self._table.records(), _SAMPLED_ROWS)]

    def _refuse_media(self) -> None:
        for medium, names in _MEDIA.items():
            if media_columns := self.present(names):
                raise InputError(
                    f"{self._description}. {medium} ({media_columns[0]!r}) are not supported; name the columns of "
                    "text to use them alone."
                )


def _may_be_list(cell: Any) -> bool:
    return not cell or isinstance(cell, list) or str(cell).lstrip().startswith("[")
