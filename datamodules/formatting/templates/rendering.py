"""Running a tokenizer's chat template, with the user's arguments and a date that never changes."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.text import first_line
from lightning_lora.datamodules.formatting.example import REASONING, Turn
from lightning_lora.errors import InputError

Tools = Sequence[dict[str, Any]]

PROBE_PROMPT: Turn = {"role": "user", "content": "\ue000prompt\ue000"}
"""A prompt that no real text contains, which shows where a template puts prompts."""

PROBE_REPLY: Turn = {"role": "assistant", "content": "\ue000reply\ue000"}
"""A reply that no real text contains, which shows where a template puts replies."""

FIXED_DATE = datetime(2024, 7, 26)
"""The date that templates are given as today's. Llama 3's templates fall back on the same one."""

_TEMPLATE_KEYS = ("role", "content", "tool_calls", "name", "tool_call_id")
_RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


class Renderer:
    """Turns conversations into text with the tokenizer's chat template.

    The result depends on the conversation and the arguments alone, so that rows have the same tokens on every day.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._arguments = dict(arguments or {})
        # These are the templates' Jinja texts. A tokenizer may have a separate template for conversations with tools.
        self._sources = {
            has_tools: _with_fixed_date(tokenizer.get_chat_template(tools=[{}] if has_tools else None))
            for has_tools in (False, True)
        }

    def takes_argument(self, argument: str) -> bool:
        """Return whether the template mentions an argument of this name that a user may set."""
        if argument in _RESERVED_ARGUMENTS or not argument.isidentifier():
            return False
        # After a dot or a quote, the name would be an attribute or a string, and not a variable.
        return any(re.search(rf"(?<![\w.'\"]){argument}\b", source) for source in self._sources.values())

    def render(self, turns: Sequence[Turn], tools: Tools = (), to_generate: bool = False) -> str:
        """Render the turns, followed by the generation prompt if ``to_generate``. Raise ``InputError`` if refused."""
        schemas: list[Any] | None = list(tools) or None
        options: dict[str, Any] = {"tools": schemas, "add_generation_prompt": to_generate, "tokenize": False}
        messages = [_template_message(turn) for turn in turns]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=self._sources[bool(tools)], **options, **self._arguments
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"the chat template refuses the row: {first_line(error).rstrip('.')}. Mend the row, or set "
                "data.template to plain."
            ) from error
        return str(text)

    def try_render(self, turns: Sequence[Turn], tools: Tools = (), to_generate: bool = False) -> str:
        """Return what :meth:`render` does, or an empty string if the template refuses these turns."""
        try:
            return self.render(turns, tools, to_generate)
        except InputError:
            return ""


def common_prefix(first: str, second: str) -> str:
    """Return the longest text with which both renderings start."""
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def _template_message(turn: Turn) -> Turn:
    """Return the keys of a turn that templates read, with any reasoning under all three names that they use."""
    message = {key: turn[key] for key in _TEMPLATE_KEYS if key in turn}
    if REASONING in turn:
        message |= dict.fromkeys((REASONING, "reasoning", "thinking"), turn[REASONING])
    return message


def _with_fixed_date(source: str) -> str:
    """Return a template's source in which ``strftime_now`` always gives ``FIXED_DATE``.

    transformers offers that function to every template, and no other can be passed, so a Jinja macro shadows it.
    """
    if "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%[aAbBcdDeFHIjmMpRSTuwxXyYzZ]", source)))
    filters = "".join(f" | replace('{directive}', '{FIXED_DATE.strftime(directive)}')" for directive in directives)
    unpadded = f" | replace('%-d', '{FIXED_DATE.day}') | replace('%-m', '{FIXED_DATE.month}')"
    return "{% macro strftime_now(format) %}{{ format" + unpadded + filters + " }}{% endmacro %}" + source
