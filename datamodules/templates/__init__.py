"""Laying out prompts and replies as token ids, in the same way for training and for generation."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.conversations import conversation, read_turns
from lightning_lora.datamodules.templates.base import Template, bare_ids, start_ids, started
from lightning_lora.datamodules.templates.chat import ChatTemplate
from lightning_lora.datamodules.templates.strings import AlpacaTemplate, OwnTemplate, PlainTemplate, check_template
from lightning_lora.errors import InputError
from lightning_lora.text_model import Kind

__all__ = ["Prompter", "Template", "check_template", "choose_template", "default_template", "prompter"]


def default_template(tokenizer: PreTrainedTokenizerBase, kind: Kind) -> str:
    return "chat" if kind == "causal" and tokenizer.chat_template else "plain"


def choose_template(tokenizer: PreTrainedTokenizerBase, template: str) -> Template:
    check_template(template)
    match template:
        case "chat":
            return ChatTemplate(tokenizer)
        case "alpaca":
            return AlpacaTemplate(tokenizer)
        case "plain":
            return PlainTemplate(tokenizer)
    return OwnTemplate(tokenizer, template)


@dataclass(frozen=True)
class Prompter:
    """Gives generation the prompts that training had."""

    tokenizer: PreTrainedTokenizerBase
    template: Template
    kind: Kind

    @property
    def stop_ids(self) -> list[int]:
        """The token that ends a reply, and then the tokenizer's end token if that is another."""
        ends = [self.template.terminator] if self.kind == "causal" else []
        return [token for token in dict.fromkeys([*ends, self.tokenizer.eos_token_id]) if token is not None]

    def opening_ids(self, text: str) -> list[int]:
        """The ids of the start of a plain text. An empty one follows the end of another."""
        ids = started(bare_ids(self.tokenizer, [text])[0], start_ids(self.tokenizer))
        return ids or self.stop_ids[-1:]

    def prompt_ids(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """The ids that precede the reply to a text, or to a list of messages."""
        try:
            example = conversation(read_turns([prompt] if isinstance(prompt, str) else prompt, "messages"))
            if not example.turns or example.is_answered:
                raise InputError("there is no message to reply to. End with a turn that is not the assistant's.")
            if self.kind == "causal":
                return self.template.dialogues([example])[0].ids
            return self.tokenizer.encode(self.template.source(example), verbose=False)
        except InputError as error:
            raise InputError(f"In the prompt, {error}") from error


def prompter(tokenizer: PreTrainedTokenizerBase, template: str | None, kind: Kind) -> Prompter:
    """``template`` is a value of ``data.template``. Without one, it is the default for this tokenizer."""
    return Prompter(tokenizer, choose_template(tokenizer, template or default_template(tokenizer, kind)), kind)
