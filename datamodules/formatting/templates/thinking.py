"""How a template frames a reply's reasoning, and how to take that frame off a generated answer.

A generation prompt may end in three ways. It may leave the model to open its own reasoning, as Qwen3's does. It may
open the reasoning itself, with ``<think>``, as DeepSeek-R1's does. Or it may switch reasoning off with an empty block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning_lora.core.answer_metrics import THINK, THINK_END, split_reasoning
from lightning_lora.datamodules.formatting.example import REASONING, Turn
from lightning_lora.datamodules.formatting.templates.literal import escape_name
from lightning_lora.datamodules.formatting.templates.rendering import PROBE_PROMPT, PROBE_REPLY, common_prefix

THINKING_ARGUMENT = "enable_thinking"
"""The template argument that turns reasoning on or off."""

_OPENING = f"{THINK}\n"
_CLOSING = f"\n{THINK_END}\n\n"
PROBE_REASONING = "\ue000thought\ue000"
"""Reasoning that no real text contains, which shows where a template puts reasoning."""


@dataclass(frozen=True)
class ThinkingFormat:
    """How a reply follows the generation prompt: ``opening + reasoning + closing + answer``, or ``empty + answer``.

    Attributes:
        opening: The text between the generation prompt and the reasoning.
        closing: The text between the reasoning and the answer.
        empty: The text between the generation prompt and an answer that has no reasoning.
        has_field: Whether the template renders a turn's ``reasoning_content``.
        is_open: Whether the generation prompt has opened the reasoning.
        is_closed: Whether the generation prompt has already closed the reasoning, so that a reply can have none.
        prompt_edit: A pair ``(old, new)``. A generation prompt that ends with ``old`` is made to end with ``new``.
    """

    opening: str = _OPENING
    closing: str = _CLOSING
    empty: str = ""
    has_field: bool = False
    is_open: bool = False
    is_closed: bool = False
    prompt_edit: tuple[str, str] = ("", "")

    def edit_prompt(self, prompt: str) -> str:
        """Return the generation prompt with reasoning turned on or off, if the template has no argument for that."""
        old, new = self.prompt_edit
        return prompt.removesuffix(old) + new if prompt.endswith(old) else prompt

    def add_frame(self, reasoning: str, answer: str) -> str:
        """Return the text that follows the generation prompt for this reasoning and answer."""
        if self.is_closed or not reasoning.strip():
            return self.empty + answer
        return self.opening + reasoning.strip("\n") + self.closing + answer

    def strip_frame(self, generated: str, is_cut: bool) -> str:
        """Return a generated text without the template's frame. Any reasoning stays in front, in ``<think>`` tags."""
        text = generated.lstrip()
        opening = self.opening.strip()
        closing = self.closing.strip()
        if self.empty.strip() and text.startswith(self.empty.strip()):
            return text.removeprefix(self.empty.strip())
        if is_cut and self.is_open and closing not in text:
            return _OPENING + text
        is_framed = self.is_open or self.has_field
        if not (is_framed and closing and text.startswith(opening) and closing in text):
            # A row's own template arguments may have opened the reasoning.
            return _with_think_tags(*split_reasoning(generated)) if self.has_field else generated
        # The reasoning may mention the closing tag, so one with the template's white space counts first.
        closing = self.closing.rstrip() if self.closing.rstrip() in text else closing
        reasoning, _, answer = text.removeprefix(opening).partition(closing)
        return _with_think_tags(reasoning.strip(), answer.lstrip("\n"))

    def split(self, reply: Turn) -> tuple[str, Turn]:
        """Return a reply's reasoning, from its field or its content, and the reply without it."""
        written, answer = split_reasoning(reply["content"])
        reasoning = "\n\n".join(filter(None, [reply.get(REASONING), written]))
        return reasoning, {key: value for key, value in reply.items() if key != REASONING} | {"content": answer}

    def place_reasoning(self, turn: Turn) -> Turn:
        """Put a turn's reasoning where the template looks for it: in its field, or else in the content."""
        if turn["role"] != "assistant" or not (self.has_field or REASONING in turn):
            return turn
        reasoning, bare = self.split(turn)
        if not reasoning:
            return bare
        if self.has_field:
            return bare | {REASONING: reasoning}
        return bare | {"content": _with_think_tags(reasoning, bare["content"])}


def escape_mentioned_tags(turn: Turn) -> Turn:
    """Escape the reasoning tags that a turn only mentions, since templates cut a message wherever they are."""
    content = turn["content"]
    if THINK not in content and THINK_END not in content + turn.get(REASONING, ""):
        return turn
    reasoning, answer = split_reasoning(content) if turn["role"] == "assistant" else ("", content)
    before_answer = content.removesuffix(answer).replace(reasoning, _escape_tags(reasoning), 1)
    escaped_turn = turn | {"content": before_answer + _escape_tags(answer)}
    if REASONING in turn:
        escaped_turn[REASONING] = _escape_tags(turn[REASONING])
    return escaped_turn


def _escape_tags(text: str) -> str:
    return text.replace(THINK, escape_name(THINK)).replace(THINK_END, escape_name(THINK_END))


def _with_think_tags(reasoning: str, answer: str) -> str:
    """Return an answer with its reasoning in front, in ``<think>`` tags."""
    return _OPENING + reasoning.strip("\n") + _CLOSING + answer if reasoning else answer


def detect_thinking_format(prompt: str, render: Callable[[list[Turn]], str], is_enabled: bool | None) -> ThinkingFormat:
    """Find out how a template frames reasoning, by rendering one reply with reasoning and one without.

    Args:
        prompt: The generation prompt that follows :data:`PROBE_PROMPT`.
        render: A function that renders turns with the template.
        is_enabled: The value of ``enable_thinking``. It is applied here if the template ignores it.
    """
    # Both texts are what the template puts before the reply's answer.
    plain, _, _ = render([PROBE_PROMPT, PROBE_REPLY]).partition(PROBE_REPLY["content"])
    reasoned_reply = PROBE_REPLY | {REASONING: PROBE_REASONING}
    reasoned, _, _ = render([PROBE_PROMPT, reasoned_reply]).partition(PROBE_REPLY["content"])
    # `thought` is empty if the template does not render a turn's reasoning.
    before, thought, closing = reasoned.partition(PROBE_REASONING)
    thinking = ThinkingFormat(closing=closing, has_field=True) if thought else ThinkingFormat()
    if plain.startswith(prompt):
        thinking = replace(thinking, empty=plain.removeprefix(prompt))

    # First case: the generation prompt opens the reasoning itself.
    if prompt.rstrip().endswith(THINK) or (thought and before.rstrip() == prompt.rstrip()):
        if is_enabled is False:
            return replace(thinking, empty="", is_closed=True, prompt_edit=("", thinking.closing))
        empty = thinking.empty if thinking.empty.strip() else thinking.closing
        return replace(thinking, opening="", empty=empty, is_open=True)
    # Second case: the model opens the reasoning.
    if thought and before.startswith(prompt):
        return replace(thinking, opening=before.removeprefix(prompt))
    # The template may know nothing of reasoning.
    if not (thought or prompt.rstrip().endswith(THINK_END)):
        return thinking
    # Third case: the generation prompt switches reasoning off. If it is wanted, the prompt is edited to open it.
    if not is_enabled:
        return replace(thinking, is_closed=True)

    opened = before if thought else prompt.rstrip().removesuffix(THINK_END).rstrip().removesuffix(THINK) + _OPENING
    shared = len(common_prefix(prompt, opened))
    edit = prompt[shared:], opened[shared:]
    return replace(thinking, opening="", empty=thinking.closing, is_open=True, prompt_edit=edit)
