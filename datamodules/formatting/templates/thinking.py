"""How a template frames a reply's reasoning, and how to take that frame off a generated answer.

A generation prompt may end in three ways. It may leave the model to open its own reasoning, as Qwen3's does. It may
open the reasoning itself, with ``<think>``, as DeepSeek-R1's does. Or it may switch reasoning off with an empty block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning_lora.core.answer_metrics import THINK, THINK_END, split_reasoning
from lightning_lora.datamodules.formatting.example import REASONING, Turn
from lightning_lora.datamodules.formatting.templates.literal import escaped
from lightning_lora.datamodules.formatting.templates.rendering import STAND_IN, USER, shared_start

SWITCH = "enable_thinking"
"""The template argument that turns reasoning on or off."""

_OPENING, _CLOSING = f"{THINK}\n", f"\n{THINK_END}\n\n"
THOUGHT = "\ue000thought\ue000"
"""Reasoning that shows where a template puts it."""


@dataclass(frozen=True)
class Thinking:
    """What follows a template's generation prompt: ``opening + reasoning + closing + answer``, or ``empty + answer``.

    Attributes:
        has_field: Whether the template renders a turn's ``reasoning_content``.
        is_open: Whether the generation prompt has opened the reasoning.
        is_closed: Whether the generation prompt has closed it, which leaves it no room.
        prompt_edit: An ending of the template's generation prompt, and what is to take its place.
    """

    opening: str = _OPENING
    closing: str = _CLOSING
    empty: str = ""
    has_field: bool = False
    is_open: bool = False
    is_closed: bool = False
    prompt_edit: tuple[str, str] = ("", "")

    def edited(self, prompt: str) -> str:
        """The generation prompt with reasoning turned on or off, where the template has no switch for that."""
        old, new = self.prompt_edit
        return prompt.removesuffix(old) + new if prompt.endswith(old) else prompt

    def framed(self, reasoning: str, answer: str) -> str:
        """The text that follows the generation prompt."""
        if self.is_closed or not reasoning.strip():
            return self.empty + answer
        return self.opening + reasoning.strip("\n") + self.closing + answer

    def unframed(self, generated: str, is_cut: bool) -> str:
        """A generated text without the template's frame. Any reasoning stays in front, in ``<think>`` tags."""
        text, opening, closing = generated.lstrip(), self.opening.strip(), self.closing.strip()
        if self.empty.strip() and text.startswith(self.empty.strip()):
            return text.removeprefix(self.empty.strip())
        if is_cut and self.is_open and closing not in text:
            return _OPENING + text
        is_framed = self.is_open or self.has_field
        if not (is_framed and closing and text.startswith(opening) and closing in text):
            # A row's own template arguments may have opened the reasoning.
            return inline(*split_reasoning(generated)) if self.has_field else generated
        # The reasoning may mention the closing tag, so one with the template's white space counts first.
        closing = self.closing.rstrip() if self.closing.rstrip() in text else closing
        reasoning, _, answer = text.removeprefix(opening).partition(closing)
        return inline(reasoning.strip(), answer.lstrip("\n"))

    def split(self, reply: Turn) -> tuple[str, Turn]:
        """A reply's reasoning, whether it has a field or stands in the content, and the reply without it."""
        written, answer = split_reasoning(reply["content"])
        reasoning = "\n\n".join(filter(None, [reply.get(REASONING), written]))
        return reasoning, {key: value for key, value in reply.items() if key != REASONING} | {"content": answer}

    def placed(self, turn: Turn) -> Turn:
        """Put a turn's reasoning where the template looks for it: in its field, or else in the content."""
        if turn["role"] != "assistant" or not (self.has_field or REASONING in turn):
            return turn
        reasoning, bare = self.split(turn)
        if not reasoning:
            return bare
        return bare | ({REASONING: reasoning} if self.has_field else {"content": inline(reasoning, bare["content"])})


def with_hidden_tags(turn: Turn) -> Turn:
    """Escape the reasoning tags that a turn only mentions, since templates cut a message wherever they are."""
    content = turn["content"]
    if THINK not in content and THINK_END not in content + turn.get(REASONING, ""):
        return turn
    texts = split_reasoning(content) if turn["role"] == "assistant" else ("", content)
    reasoning, answer = map(_hidden, texts)
    frame = content.removesuffix(texts[1]).replace(texts[0], reasoning, 1)
    return turn | {"content": frame + answer} | ({REASONING: _hidden(turn[REASONING])} if REASONING in turn else {})


def _hidden(text: str) -> str:
    return text.replace(THINK, escaped(THINK)).replace(THINK_END, escaped(THINK_END))


def inline(reasoning: str, answer: str) -> str:
    """An answer with its reasoning in front, in ``<think>`` tags."""
    return _OPENING + reasoning.strip("\n") + _CLOSING + answer if reasoning else answer


def find_thinking(prompt: str, render: Callable[[list[Turn]], str], is_enabled: bool | None) -> Thinking:
    """Find out how a template frames reasoning, by rendering one reply with reasoning and one without.

    Args:
        prompt: The generation prompt that follows :data:`USER`.
        render: Runs the template.
        is_enabled: The value of ``enable_thinking``. It is applied here if the template has not heeded it.
    """
    plain = render([USER, STAND_IN]).partition(STAND_IN["content"])[0]
    reasoned = render([USER, STAND_IN | {REASONING: THOUGHT}]).partition(STAND_IN["content"])[0]
    before, thought, closing = reasoned.partition(THOUGHT)
    thinking = Thinking(closing=closing, has_field=True) if thought else Thinking()
    if plain.startswith(prompt):
        thinking = replace(thinking, empty=plain.removeprefix(prompt))

    if prompt.rstrip().endswith(THINK) or (thought and before.rstrip() == prompt.rstrip()):
        if is_enabled is False:
            return replace(thinking, empty="", is_closed=True, prompt_edit=("", thinking.closing))
        return replace(
            thinking, opening="", empty=thinking.empty if thinking.empty.strip() else thinking.closing, is_open=True
        )
    if thought and before.startswith(prompt):
        return replace(thinking, opening=before.removeprefix(prompt))
    if not (thought or prompt.rstrip().endswith(THINK_END)):
        return thinking
    if not is_enabled:
        return replace(thinking, is_closed=True)

    opened = before if thought else prompt.rstrip().removesuffix(THINK_END).rstrip().removesuffix(THINK) + _OPENING
    shared = len(shared_start(prompt, opened))
    edit = prompt[shared:], opened[shared:]
    return replace(thinking, opening="", empty=thinking.closing, is_open=True, prompt_edit=edit)
