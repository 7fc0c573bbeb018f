"""Giving generation the prompts that training had, and reading its answers back."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.answer_metrics import THINK, THINK_END
from lightning_lora.core.data_settings import DataSettings, ModelKind
from lightning_lora.datamodules.formatting.conversations import conversation
from lightning_lora.datamodules.formatting.example import Example, whole_characters
from lightning_lora.datamodules.formatting.messages import read_turns
from lightning_lora.datamodules.formatting.remarks import Note, Remark
from lightning_lora.datamodules.formatting.templates.base import Template, started
from lightning_lora.datamodules.formatting.templates.choosing import choose_template, default_template
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck, template_losses
from lightning_lora.datamodules.formatting.templates.protecting import protected, without_end
from lightning_lora.errors import InputError, InputWarning

_LEADING_SPACE = re.compile(r"\A\s*\n|\A (?! )")


class Prompter:
    """Turns prompts into the ids that generation starts from, and generated ids into answers."""

    def __init__(self, template: Template, kind: ModelKind) -> None:
        self.template, self.kind = template, kind
        self._literal, self.tokenizer = template.tokenizer, template.tokenizer.tokenizer
        self._check = TokenizerCheck(self._literal)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply, and then the tokenizer's end token if that is another."""
        ends = self.template.stop_ids if self.kind == "causal" else []
        return [token for token in dict.fromkeys([*ends, self.tokenizer.eos_token_id]) if token is not None]

    def opening_ids(self, text: str) -> list[int]:
        """The ids of the start of a plain text. An empty one follows the end of another."""
        example = protected(Example({"text": text}), self._literal)
        ids = started(self._literal.ids([example.fields["text"]])[0], self._literal.start_ids)
        _warn(self._check.losses([text], ids, is_target=False))
        return ids or self.stop_ids[-1:]

    def prompt_ids(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """The ids that precede the reply to a text, or to a list of messages."""
        try:
            example = protected(_example(prompt), self._literal, self._ends)
            if self.kind == "causal":
                ids, _, text = self.template.dialogues([example])[0]
            else:
                text = self.template.source(example)
                ids = self._literal([text])[0]["input_ids"]
        except InputError as error:
            raise InputError(f"In the prompt, {error}") from error
        _warn([*template_losses(example, text), *self._check.losses(example.texts(), ids, is_target=False)])
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of generated tokens. Special tokens within it stay, since a tool call may be made of them."""
        framing = (self.tokenizer.bos_token_id, self.tokenizer.pad_token_id)
        kept = list(tokens)
        while kept and kept[0] in framing:
            del kept[0]
        return str(self.tokenizer.decode([token for token in kept if token != self.tokenizer.pad_token_id]))

    def answer(self, tokens: Sequence[int], is_cut: bool = False) -> str:
        """A generated reply without the template's frame and the white space around it. Indentation stays."""
        text = self.decode(tokens)
        if self.kind == "causal":
            text = self.template.unframed(text, is_cut)
        else:  # T5 has no token for "<", so it writes the tags around its reasoning as best it can.
            for tag in (THINK_END, THINK):
                text = text.replace(self.decode(self._literal.ids([tag])[0]).strip() or tag, tag, 1)
        return _LEADING_SPACE.sub("", text.rstrip())

    def reference(self, response: str) -> str:
        """A row's response as a model that has learnt it would answer."""
        return without_end(response, self._literal, self._ends)

    @property
    def _ends(self) -> tuple[str, str]:
        return self.template.end, str(self.tokenizer.eos_token)


def prompter(
    tokenizer: PreTrainedTokenizerBase, template: str | None, kind: ModelKind, settings: DataSettings | None = None
) -> Prompter:
    """The prompter for a value of ``data.template``, or for the default one, with the model's other settings."""
    settings = replace(settings or DataSettings(), template=template or default_template(tokenizer, kind))
    return Prompter(choose_template(tokenizer, settings), kind)


def _example(prompt: str | list[dict[str, Any]]) -> Example:
    if isinstance(prompt, str):
        return Example({"prompt": whole_characters(prompt, "prompt")}, [{"role": "user", "content": prompt}])
    example = conversation([turn | {"in_prompt": True} for turn in read_turns(prompt, "messages")])
    if not example.turns or example.is_answered:
        raise InputError("there is no message to reply to. End with a turn that is not the assistant's.")
    return example


def _warn(remarks: Sequence[Remark]) -> None:
    for remark in remarks:
        if not remark.is_minor:
            sentence = Note(remark, 1, [0]).sentence(lambda _: "the prompt")
            warnings.warn(f"In generation, {sentence}.", InputWarning, stacklevel=1)
