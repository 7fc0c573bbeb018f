"""The tokenizer's own chat template, and where its replies lie."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.conversations import REASONING_KEYS
from lightning_lora.datamodules.example import Example, Turn
from lightning_lora.datamodules.templates import rewriting
from lightning_lora.datamodules.templates.base import (
    STAND_IN,
    Dialogue,
    Span,
    bare_ids,
    end_token,
    marker_pattern,
    without,
)
from lightning_lora.errors import InputError, first_line

Tools = Sequence[dict[str, Any]]

_PROBE = "lightning_lora_probe"
_USER: Turn = {"role": "user", "content": "a"}
_REPLY: Turn = {"role": "assistant", "content": "a"}


class ChatTemplate:
    """Replies are found by character offsets, from how the template renders the turns around each one.

    A reply's text is never searched for, since a prompt may hold it too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise InputError(
                f"data.template is 'chat', and the tokenizer of {name} has no chat template. "
                "Choose plain or alpaca, or name another data.tokenizer."
            )
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {name} gives no character offsets, which a chat template needs. "
                "Name one that has a tokenizer.json in data.tokenizer."
            )
        self._tokenizer, self._markers = tokenizer, marker_pattern(tokenizer)

        before, _, after = self._attempt([_USER, STAND_IN]).rpartition(STAND_IN["content"])
        marker = self._markers.match(after.lstrip())
        self._ends_turns, self._end = marker is not None, marker[0] if marker else end_token(tokenizer)
        ((*_, self.terminator),) = bare_ids(tokenizer, [self._end])
        opening = self._attempt([_USER], to_generate=True)
        self._opens_replies = opening != self._attempt([_USER]) and before.startswith(opening)

        tool = {"name": _PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        function = {"name": "a", "arguments": {"a": _PROBE}}
        call: Turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        self._shows_system = _PROBE in self._attempt([{"role": "system", "content": _PROBE}, _USER, STAND_IN])
        self._shows_tools = _PROBE in self._attempt([_USER, STAND_IN], [{"type": "function", "function": tool}])
        self._shows_calls = _PROBE in self._attempt([_USER, call])
        asking = [_USER, call if self._shows_calls else STAND_IN]
        self._shows_results = _PROBE * 2 in self._attempt([*asking, {"role": "tool", "content": _PROBE * 2}, STAND_IN])

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        marked = [self._marked(example) for example in examples]
        texts = [text for text, _, _ in marked]
        encoding = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [
            Dialogue(ids, [_tokens_of(span, offsets) for span in spans], is_whole)
            for (_, spans, is_whole), ids, offsets in zip(
                marked, encoding["input_ids"], encoding["offset_mapping"], strict=True
            )
        ]

    def source(self, example: Example) -> str:
        text, spans, _ = self._marked(example)
        return text[: spans[-1][0]] if spans else text

    def _marked(self, example: Example) -> tuple[str, list[Span], bool]:
        """The text, each reply's span of characters, and whether the replies are all there."""
        turns, tools = self._rewritten(example.turns if example.is_answered else [*example.turns, _REPLY], example)
        try:
            rendered = self._render(turns, tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"the chat template refuses the row: {first_line(error).rstrip('.')}. Mend the row, or set "
                "data.template to plain."
            ) from error
        text, spans, done, is_whole = "", [], 0, True
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                start, stop, ending = self._locate(rendered, turns, index, tools)
                is_whole &= _is_within(turn, rendered[start:stop])
                text += rendered[done:start]
                reply = rendered[max(done, start) : stop] + ending
                spans.append((len(text), len(text) + len(reply)))
                text, done = text + reply, stop
        return (text + rendered[done:], spans, is_whole) if example.is_answered else (text[: spans[-1][0]], [], True)

    def _rewritten(self, given: Sequence[Turn], example: Example) -> tuple[list[Turn], Tools]:
        turns = [
            turn | {"content": without(turn["content"], self._end)} if turn["role"] == "assistant" else turn
            for turn in given
        ]
        if not self._shows_tools:
            turns = rewriting.tools_in_system(turns, example.tools)
        if not self._shows_calls:
            turns = rewriting.calls_in_content(turns)
        if not self._shows_results:
            turns = rewriting.results_from_user(turns)
        if not self._shows_system:
            turns = rewriting.system_from_user(turns)
        return turns, example.tools if self._shows_tools else ()

    def _locate(self, text: str, turns: list[Turn], index: int, tools: Tools) -> tuple[int, int, str]:
        """Where a reply starts and stops in ``text``, and the end token if the template gives it none."""
        replaced = self._attempt([*turns[:index], STAND_IN, *turns[index + 1 :]], tools)
        before, stand_in, after = replaced.rpartition(STAND_IN["content"])

        # What generation is given comes first. It is no prefix where earlier turns are rendered unlike the last.
        opening = self._attempt(turns[:index], tools, to_generate=True) if self._opens_replies else ""
        # Spaces belong to the reply, whose first token usually takes them in.
        openings = [candidate.rstrip(" ") for candidate in (opening, before) if candidate]
        start = next((len(candidate) for candidate in openings if text.startswith(candidate)), None)

        if start is not None and stand_in and text.endswith(after):
            marker = self._markers.match(text, len(text) - len(after.lstrip())) if self._ends_turns else None
            return (start, marker.end(), "") if marker else (start, len(text) - len(after), self._end)
        # A turn with a tool call can end otherwise than the stand-in does.
        closed = self._attempt(turns[: index + 1], tools).rstrip()
        if start is not None and "tool_calls" in turns[index] and len(closed) > start and text.startswith(closed):
            return start, len(closed), "" if self._ends_turns else self._end
        raise InputError(
            "the chat template does not show where the response lies. Set data.template to plain, or name another "
            "data.tokenizer."
        )

    def _render(self, turns: list[Turn], tools: Tools = (), to_generate: bool = False) -> str:
        schemas: list[Any] | None = list(tools) or None
        return str(
            self._tokenizer.apply_chat_template(turns, tools=schemas, tokenize=False, add_generation_prompt=to_generate)
        )

    def _attempt(self, turns: list[Turn], tools: Tools = (), to_generate: bool = False) -> str:
        """Empty if the template refuses these turns."""
        try:
            return self._render(turns, tools, to_generate)
        except (TemplateError, TypeError, ValueError):
            return ""


def _tokens_of(characters: Span, offsets: list[Span]) -> Span:
    start, stop = characters
    return bisect_right(offsets, start, key=lambda span: span[1]), bisect_left(offsets, stop, key=lambda span: span[0])


def _is_within(reply: Turn, rendered: str) -> bool:
    """Templates may change white space."""
    names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    parts = [reply["content"], *names, *(str(reply.get(key, "")) for key in REASONING_KEYS)]
    packed = "".join(rendered.split())
    return all("".join(part.split()) in packed for part in parts)
