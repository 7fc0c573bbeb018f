"""Taking a *pair*, a prompt with a chosen and a rejected reply, out of the columns that hold it.

The two columns may hold just the replies, or whole conversations. The prompt is then the turns that those share.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from lightning_lora.datamodules.formatting.conversations import conversation_example, turn_as_text
from lightning_lora.datamodules.formatting.example import Example, Pair, Turn, cell_text, conversation_texts
from lightning_lora.datamodules.formatting.layouts import ColumnLayout, unknown_key_warnings, with_system
from lightning_lora.datamodules.formatting.messages import holds_messages, read_object, read_tools, read_turns
from lightning_lora.datamodules.formatting.row_warnings import RowWarning
from lightning_lora.errors import InputError

PAIRS = "pairs"
"""The name of the layout."""

_SPEAKER = re.compile(r"(?:\A\s*|(?:\r?\n){2})(Human|Assistant): ?")
_UNUSED_PROMPT = RowWarning("took the prompt of {} from the two conversations, and left out its own column's")


@dataclass(frozen=True)
class PairColumns(ColumnLayout):
    """The layout of a table with the roles ``chosen`` and ``rejected``, and any of the roles of a prompt."""

    @property
    def swapped_columns(self) -> list[tuple[str, str]]:
        """The columns that exchange their cells when a pair is swapped: the replies, and such as ``score_chosen``."""
        twins = ((name, name.replace("chosen", "rejected")) for name in self.unused if "chosen" in name)
        return [(self.columns["chosen"], self.columns["rejected"]), *(pair for pair in twins if pair[1] in self.unused)]

    def example(self, record: Mapping[str, Any]) -> Pair:
        chosen, rejected = self._sides(record)
        shared = _shared_turns(chosen, rejected)
        chosen = chosen[len(shared) :]
        rejected = rejected[len(shared) :]
        prompt = self._prompt(record, shared, replies=[*chosen[:1], *rejected[:1]])
        fields = {"prompt": prompt.fields["prompt"], "chosen": _as_text(chosen), "rejected": _as_text(rejected)}
        prompt = replace(prompt, warnings=[*prompt.warnings, *unknown_key_warnings([*shared, *chosen, *rejected])])
        return Pair(fields, prompt=prompt, chosen=chosen, rejected=rejected)

    def _sides(self, record: Mapping[str, Any]) -> list[list[Turn]]:
        """Return the turns of the chosen and the rejected side.

        A reply may just happen to look like a message or a dialogue, as when the prompt asks for one. A string is
        therefore taken apart only if both sides are of that kind, and a dialogue only if it repeats any prompt.
        """
        columns = [self.columns["chosen"], self.columns["rejected"]]
        cells = [record.get(column) for column in columns]
        are_messages = all(map(_is_reply_message, cells))
        sides = [_read_side(record, column, are_messages) for column in columns]
        transcripts = [_transcript(cell) if isinstance(cell, str) else [] for cell in cells]
        if all(transcripts) and _repeats(_asked_turns(self._prompt_of_columns(record)), transcripts[0]):
            return transcripts
        return sides

    def _prompt(self, record: Mapping[str, Any], shared: list[Turn], replies: list[Turn]) -> Example:
        """Return the prompt, given the turns that both sides start with and the first turn after those of each."""
        prompt = self._prompt_of_columns(record)
        system = prompt.turns[0]["content"] if prompt.turns and prompt.turns[0]["role"] == "system" else ""
        asked = _asked_turns(prompt)
        if shared and shared[0]["role"] in ("system", "user"):  # The sides are whole, so a column only repeats them.
            turns = with_system(shared, system)
            prompt = replace(prompt, parts=None, warnings=[] if _repeats(asked, shared) else [_UNUSED_PROMPT])
        else:
            turns = [*prompt.turns, *shared]
            if not shared and asked and any(_is_same_turn(turns[-1], reply) for reply in replies):
                turns.pop()  # The column has the whole conversation of one side.
        is_only_replies = len(replies) == 2 and all(reply["role"] == "assistant" for reply in replies)
        if is_only_replies and not shared and "prompt" not in self.columns:
            raise InputError(
                f"{self.columns['chosen']!r} and {self.columns['rejected']!r} have only replies, and no column has "
                "their prompt. Set data.prompt_column, or give whole conversations."
            )
        if turns == list(prompt.turns):
            fields = prompt.fields
        else:
            fields = conversation_example([*turns, {"role": "assistant", "content": ""}]).fields
        turns = [turn | {"in_prompt": True} if turn["role"] == "assistant" else turn for turn in turns]
        return replace(prompt, fields=fields, turns=turns)

    def _prompt_of_columns(self, record: Mapping[str, Any]) -> Example:
        """Return the prompt as the columns other than those of the two sides have it."""
        layout = ColumnLayout("prompt_response", self.columns, self.unused, self.mask_columns)
        if (column := self.columns.get("prompt")) is None:
            return layout.example(record)
        cell = record.get(column)
        request = read_object(cell)
        if "messages" in request and (isinstance(cell, dict) or holds_messages(request["messages"])):  # It is OpenAI's.
            prompt = layout.example({**record, column: request["messages"]})
            return replace(prompt, tools=read_tools(request.get("tools"), column) or prompt.tools)
        if isinstance(cell, str) and (messages := _transcript(cell)):
            is_open = not messages[-1]["content"]  # The text ends in "Assistant:".
            return layout.example({**record, column: messages[:-1] if is_open else messages})
        return layout.example(record)


def _asked_turns(prompt: Example) -> list[Turn]:
    return [turn for turn in prompt.turns if turn["role"] != "system" and turn_as_text(turn).strip()]


def _is_reply_message(cell: Any) -> bool:
    """Return whether a cell is one message of the assistant, which a CSV file has as text."""
    message = read_object(cell)
    has_content = bool(message.keys() & {"content", "value", "tool_calls"})
    return has_content and message.get("role", message.get("from")) in ("assistant", "gpt")


def _read_side(record: Mapping[str, Any], column: str, is_message: bool) -> list[Turn]:
    """Return the turns in a cell that has a reply, one message or a list of messages."""
    cell = record.get(column)
    if is_message or isinstance(cell, dict):
        return read_turns([read_object(cell)], column)
    if holds_messages(cell):
        return read_turns(cell, column)
    text = cell_text(record, column)
    return [{"role": "assistant", "content": text}] if text.strip() else []


def _transcript(text: str) -> list[Turn]:
    """Return the turns of a text in the layout of Anthropic's HH-RLHF, and no turns for any other text.

    Example:
        >>> _transcript("\\n\\nHuman: Hi!\\n\\nAssistant: Hello.")
        [{'role': 'user', 'content': 'Hi!'}, {'role': 'assistant', 'content': 'Hello.'}]
    """
    before, *parts = _SPEAKER.split(text)
    speakers = parts[::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in speakers)
    return [{"role": role, "content": content.strip()} for role, content in zip(roles, parts[1::2], strict=True)]


def _shared_turns(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> list[Turn]:
    """Return the whole turns that both sides start with. A side's last turn is never among them if it is a reply."""
    starts = (side[:-1] if side and side[-1]["role"] == "assistant" else side for side in (chosen, rejected))
    return [first for first, _ in takewhile(lambda turns: _is_same_turn(*turns), zip(*starts, strict=False))]


def _is_same_turn(first: Turn, second: Turn) -> bool:
    return first["role"] == second["role"] and conversation_texts([first]) == conversation_texts([second])


def _repeats(asked: Sequence[Turn], shared: Sequence[Turn]) -> bool:
    """Return whether each turn of a column's prompt is one of the shared turns."""
    texts = {turn_as_text(turn).strip() for turn in shared}
    return all(turn_as_text(turn).strip() in texts for turn in asked)


def _as_text(reply: Sequence[Turn]) -> str:
    """Return a reply as people read it. If it has several turns, each is named by its role."""
    if len(reply) == 1:
        return turn_as_text(reply[0])
    return "\n".join(f"{turn['role']}: {turn_as_text(turn)}" for turn in reply)
