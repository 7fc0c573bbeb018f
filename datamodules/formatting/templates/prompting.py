"""Laying out prompts for generation as they were in training, and turning the generated ids into answers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.answer_metrics import THINK, THINK_END
from lightning_lora.core.data_settings import DataSettings, ModelKind
from lightning_lora.datamodules.formatting.conversations import conversation_example
from lightning_lora.datamodules.formatting.example import Example, require_valid_unicode
from lightning_lora.datamodules.formatting.messages import read_turns
from lightning_lora.datamodules.formatting.row_warnings import RowWarning, WarningSummary
from lightning_lora.datamodules.formatting.templates.base import Template, with_start_ids
from lightning_lora.datamodules.formatting.templates.escaping import escape_special_tokens, strip_written_end_token
from lightning_lora.datamodules.formatting.templates.factory import choose_template, default_template
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck, template_warnings
from lightning_lora.datamodules.formatting.templates.rendering import PROBE_PROMPT
from lightning_lora.errors import InputError, warn

# This matches the blank lines at the start of a text, or one leading space. More spaces are indentation, and stay.
_LEADING_SPACE = re.compile(r"\A\s*\n|\A (?! )")


class Prompter:
    """Turns prompts into the ids that generation starts from, and generated ids into answers."""

    def __init__(self, template: Template, kind: ModelKind) -> None:
        self.template = template
        self.kind = kind
        self.tokenizer = template.tokenizer.tokenizer
        self._literal = template.tokenizer  # This wraps the tokenizer, and can keep special tokens' names as text.
        self._check = TokenizerCheck(self._literal)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply, and then the tokenizer's end token if that is another."""
        ends = self.template.stop_ids if self.kind == "causal" else []
        return [token for token in dict.fromkeys([*ends, self.tokenizer.eos_token_id]) if token is not None]

    def opening_ids(self, text: str) -> list[int]:
        """Return the ids from which a plain text is continued. If there would be none, return the end token."""
        example = escape_special_tokens(Example({"text": text}), self._literal)
        ids = with_start_ids(self._literal.ids([example.fields["text"]])[0], self._literal.start_ids)
        _warn_about_prompt(self._check.find_changes([text], ids, is_target=False))
        return ids or self.stop_ids[-1:]

    def prompt_ids(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """Return the ids that precede the reply to a text, or to a list of messages."""
        try:
            example, ids, text = self._lay_out(_prompt_example(prompt))
        except InputError as error:
            raise InputError(f"In the prompt, {error}") from error
        _warn_about_prompt(
            [*template_warnings(example, text), *self._check.find_changes(example.texts(), ids, is_target=False)]
        )
        return ids

    def text_around_prompt(self) -> list[str]:
        """Return the template's texts before and after a single prompt, and between its copies if it has several."""
        placeholder = PROBE_PROMPT["content"]
        _, _, text = self._lay_out(_prompt_example(placeholder))
        return text.split(placeholder)

    def example_ids(self, example: Example) -> list[int]:
        """Return the ids that precede the reply to a row that has none."""
        _, ids, _ = self._lay_out(example)
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of generated tokens. Special tokens within it stay, since tool calls may consist of them."""
        start_or_padding = (self.tokenizer.bos_token_id, self.tokenizer.pad_token_id)
        kept = list(tokens)
        while kept and kept[0] in start_or_padding:
            del kept[0]
        return str(self.tokenizer.decode([token for token in kept if token != self.tokenizer.pad_token_id]))

    def answer(self, tokens: Sequence[int], is_cut: bool = False) -> str:
        """Return a generated reply without what the template puts around it, or surrounding white space.

        Indentation stays. ``is_cut`` says whether generation stopped at its length limit.
        """
        text = self.decode(tokens)
        if self.kind == "causal":
            text = self.template.strip_frame(text, is_cut)
        else:  # T5 has no token for "<", so it writes the tags around its reasoning as best it can.
            for tag in (THINK_END, THINK):
                text = text.replace(self.decode(self._literal.ids([tag])[0]).strip() or tag, tag, 1)
        return _LEADING_SPACE.sub("", text.rstrip())

    def reference(self, response: str) -> str:
        """Return a row's response as a model that has learnt it would answer, which is without an end token."""
        return strip_written_end_token(response, self._literal, self._ends)

    def _lay_out(self, example: Example) -> tuple[Example, list[int], str]:
        """Return the example with its special tokens escaped, its prompt's ids, and the text that gave those."""
        example = escape_special_tokens(example, self._literal, self._ends)
        if self.kind == "causal":
            ids, _, text = self.template.dialogues([example])[0]
            return example, ids, text
        text = self.template.source(example)
        return example, self._literal([text])[0]["input_ids"], text

    @property
    def _ends(self) -> tuple[str, str]:
        """The texts of the template's end token and of the tokenizer's, with which a row may end its response."""
        return self.template.end, str(self.tokenizer.eos_token)


def make_prompter(
    tokenizer: PreTrainedTokenizerBase, template: str | None, kind: ModelKind, settings: DataSettings | None = None
) -> Prompter:
    """Return the ``Prompter`` for a value of ``data.template``, or for the default, with the model's settings."""
    settings = replace(settings or DataSettings(), template=template or default_template(tokenizer, kind))
    return Prompter(choose_template(tokenizer, settings), kind)


def _prompt_example(prompt: str | list[dict[str, Any]]) -> Example:
    if isinstance(prompt, str):
        return Example({"prompt": require_valid_unicode(prompt, "prompt")}, [{"role": "user", "content": prompt}])
    example = conversation_example([turn | {"in_prompt": True} for turn in read_turns(prompt, "messages")])
    if not example.turns or example.is_answered:
        raise InputError("there is no message to reply to. End with a turn that is not the assistant's.")
    return example


def _warn_about_prompt(warnings: Sequence[RowWarning]) -> None:
    for warning in warnings:
        if not warning.is_minor:
            sentence = WarningSummary(warning, row_count=1, first_rows=[0]).sentence(lambda _: "the prompt")
            warn(f"In generation, {sentence}.", on_every_rank=True)
