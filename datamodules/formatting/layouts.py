"""Taking a row's content out of the columns that hold it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_lora.datamodules.formatting.conversations import conversation_example
from lightning_lora.datamodules.formatting.example import (
    Example,
    Turn,
    cell_text,
    join_paragraphs,
)
from lightning_lora.datamodules.formatting.labels import label_text
from lightning_lora.datamodules.formatting.loss_masks import (
    apply_message_masks,
    parse_mask_list,
    row_mask,
)
from lightning_lora.datamodules.formatting.messages import (
    UNKNOWN_KEYS,
    holds_messages,
    read_arguments,
    read_history,
    read_tools,
    read_turns,
)
from lightning_lora.datamodules.formatting.row_warnings import RowWarning


@dataclass(frozen=True)
class ColumnLayout:
    """The role of each of a table's columns, by which its records become examples.

    Attributes:
        name: ``prompt_response``, ``instruction``, ``conversation``, ``text``, ``text_label`` or ``pair_label``, or
            ``pairs`` for the subclass that reads a chosen and a rejected reply.
        columns: Maps each role, such as ``prompt`` or ``group``, to the column that has it.
        unused: The table's other columns.
        mask_columns: The columns that say whether a row is trained.
    """

    name: str
    columns: Mapping[str, str]
    unused: Sequence[str]
    mask_columns: Sequence[str] = ()

    @property
    def origins(self) -> str:
        """A phrase that says which column each part of a row comes from."""
        origins = [f"{role} from {name!r}" for role, name in self.columns.items()]
        return ", ".join([*origins, *(f"whether to train from {name!r}" for name in self.mask_columns)])

    def without_masks(self) -> "ColumnLayout":
        """Return the layout for rows that are used whatever their loss masks say, as in prediction."""
        return replace(self, unused=[*self.unused, *self.mask_columns], mask_columns=())

    def example(self, record: Mapping[str, Any]) -> Example:
        """Return the content of a record."""
        if self.name == "text":
            example = Example({"text": self._text(record, "text")})
        elif self.name in ("text_label", "pair_label"):
            texts = {role: self._text(record, role) for role in ("text", "text_pair") if role in self.columns}
            example = Example(texts | {"label": label_text(record, self.columns.get("label"))})
        else:
            example = self._dialogue_example(record)
        # A list in a mask column has one mask for each message, and was already applied to the turns.
        masks = [row_mask(record, name) for name in self.mask_columns if not self._has_message_masks(record, name)]
        return example if all(masks) else replace(example, is_trained=False)

    def group(self, record: Mapping[str, Any]) -> str | None:
        """Return the record's class or source, if the user named a column of those."""
        if "group" in self.columns and self.columns["group"] == self.columns.get("label"):
            return label_text(record, self.columns["group"]) or None
        return self._text(record, "group").strip() or None

    def _dialogue_example(self, record: Mapping[str, Any]) -> Example:
        """Return the example of a conversation, or of a prompt and its response."""
        history = self._read(record, "history", read_history) or []
        # Reports show a single exchange as its prompt and response. Any other row's fields come from its turns.
        fields = None
        instruction_and_input = None  # Templates such as Alpaca's lay these two out separately.
        if self.name == "conversation":
            turns = self._read(record, "messages", read_turns)
            for name in self.mask_columns:
                if self._has_message_masks(record, name):
                    turns = apply_message_masks(turns, parse_mask_list(record[name]) or [], name)
        elif holds_messages(self._cell(record, "prompt")) or holds_messages(self._cell(record, "response")):
            turns = self._prompt_and_completion(record)
        else:
            instruction, context, answer = (self._text(record, role) for role in ("prompt", "input", "response"))
            if instruction.strip() and context.strip():
                instruction_and_input = (instruction, context)
                question = join_paragraphs(instruction, context)
            else:
                question = instruction if instruction.strip() else context
            turns = [{"role": "user", "content": question}]
            if answer.strip():
                turns.append({"role": "assistant", "content": answer})
            fields = None if history else {"prompt": question, "response": answer}

        turns = with_system(history + turns, self._system(record))
        return Example(
            fields=fields or conversation_example(turns).fields,
            turns=turns,
            tools=self._read(record, "tools", read_tools) or (),
            parts=instruction_and_input,
            template_arguments=self._read(record, "template_arguments", read_arguments) or {},
            warnings=unknown_key_warnings(turns),
        )

    def _prompt_and_completion(self, record: Mapping[str, Any]) -> list[Turn]:
        """Return the turns of a row whose prompt or completion is a list of messages. The prompt is not trained."""
        prompt = self._turns(record, "prompt", "user")
        if (context := self._text(record, "input")).strip():
            asked = prompt.pop() if prompt and prompt[-1]["role"] == "user" else {"role": "user", "content": ""}
            prompt.append(asked | {"content": join_paragraphs(asked["content"], context)})
        completion = self._turns(record, "response", "assistant")
        if completion[: len(prompt)] == prompt:  # Some data sets repeat the prompt at the start of the completion.
            completion = completion[len(prompt) :]
        for index, turn in enumerate(prompt):
            if turn["role"] == "assistant":
                prompt[index] = turn | {"in_prompt": True}  # This keeps the reply from being trained.
        return prompt + completion

    def _turns(self, record: Mapping[str, Any], role: str, speaker: str) -> list[Turn]:
        """Return the messages in the column that has ``role``. Plain text becomes one message from ``speaker``."""
        if holds_messages(self._cell(record, role)):
            return self._read(record, role, read_turns)
        text = self._text(record, role)
        return [{"role": speaker, "content": text}] if text.strip() else []

    def _system(self, record: Mapping[str, Any]) -> str:
        """Return the system prompt, which Anthropic's format may give as a list of parts."""
        if not isinstance(parts := self._cell(record, "system"), list):
            return self._text(record, "system")
        return read_turns([{"role": "system", "content": parts}], self.columns["system"])[0]["content"]

    def _has_message_masks(self, record: Mapping[str, Any], column: str) -> bool:
        return self.name == "conversation" and parse_mask_list(record.get(column)) is not None

    def _cell(self, record: Mapping[str, Any], role: str) -> Any:
        cell = record.get(self.columns[role]) if role in self.columns else None
        is_one_message = isinstance(cell, dict) and cell.keys() >= {"role", "content"}
        return [cell] if is_one_message else cell

    def _text(self, record: Mapping[str, Any], role: str) -> str:
        return cell_text(record, self.columns.get(role))

    def _read(self, record: Mapping[str, Any], role: str, reader: Callable[[Any, str], Any]) -> Any:
        """Return what ``reader`` makes of the cell that has a role, or ``None`` if no column has that role."""
        return reader(self._cell(record, role), self.columns[role]) if role in self.columns else None


def with_system(turns: list[Turn], system: str) -> list[Turn]:
    """Put the text of a system column first. A conversation's own system turn follows it, unless it says the same."""
    if not system.strip():
        return turns
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    own_text = turns[0]["content"]
    if own_text.lstrip().startswith(system.strip()):
        return turns
    return [turns[0] | {"content": join_paragraphs(system, own_text)}, *turns[1:]]


def unknown_key_warnings(turns: Sequence[Turn]) -> list[RowWarning]:
    """Return a warning if any of the turns came from a message with keys that no known layout defines."""
    keys = [key for turn in turns for key in turn.get(UNKNOWN_KEYS, ())]
    # The braces are filled in later, with the number of rows that have this warning.
    return [RowWarning("left out unknown keys of the messages in {}", keys)] if keys else []
