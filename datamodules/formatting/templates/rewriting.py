"""Moving tools, tool calls and system prompts into the turns' own text, where a template has no place for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.conversations import turn_as_text
from lightning_lora.datamodules.formatting.example import Turn, join_paragraphs
from lightning_lora.datamodules.formatting.templates.rendering import PROBE_PROMPT, PROBE_REPLY, Renderer, Tools

_PROBE = "lightning_lora_probe"

PROBE_CALL: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "a", "arguments": {"a": _PROBE}}}],
}
"""A reply that shows how a template writes a tool call."""


@dataclass(frozen=True)
class Rewriter:
    """Rewrites conversations for one template. Each field says whether the template renders that kind of content.

    The defaults describe a template that has only plain turns.
    """

    shows_tools: bool = False
    shows_calls: bool = False
    shows_parallel_calls: bool = False
    shows_text_with_calls: bool = False
    shows_results: bool = False
    shows_system: bool = True
    shows_later_system: bool = True

    @classmethod
    def for_template(cls, renderer: Renderer) -> "Rewriter":
        """Find out what a chat template shows, by rendering a conversation with each part."""
        tool = {"name": _PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        system: Turn = {"role": "system", "content": _PROBE}
        result: Turn = {"role": "tool", "content": _PROBE * 2}  # Doubled, to tell it from the probe in the call.
        shows_calls = _PROBE in renderer.try_render([PROBE_PROMPT, PROBE_CALL])
        asking = [PROBE_PROMPT, PROBE_CALL if shows_calls else PROBE_REPLY]
        parallel = renderer.try_render([PROBE_PROMPT, PROBE_CALL | {"tool_calls": PROBE_CALL["tool_calls"] * 2}])
        with_tool = renderer.try_render([PROBE_PROMPT, PROBE_REPLY], [{"type": "function", "function": tool}])
        call_with_text = PROBE_CALL | PROBE_REPLY
        with_text_and_call = renderer.try_render([PROBE_PROMPT, call_with_text])
        with_later_system = renderer.try_render([PROBE_PROMPT, PROBE_REPLY, system, PROBE_PROMPT, PROBE_REPLY])
        return cls(
            shows_tools=_PROBE in with_tool,
            shows_calls=shows_calls,
            shows_parallel_calls=parallel.count(_PROBE) > 1,
            shows_text_with_calls=PROBE_REPLY["content"] in with_text_and_call,
            shows_results=_PROBE * 2 in renderer.try_render([*asking, result, PROBE_REPLY]),
            shows_system=_PROBE in renderer.try_render([system, PROBE_PROMPT, PROBE_REPLY]),
            shows_later_system=_PROBE in with_later_system,
        )

    def rewrite(self, turns: Sequence[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """Return the turns and the tools to give to the template."""
        if not self.shows_tools:
            turns = _move_tools_to_system(turns, tools)
            tools = ()
        # If the calls have to become plain text, so do their results, which would otherwise answer no call.
        has_unsupported_calls = self.shows_calls and not all(map(self._can_show_calls, turns))
        if has_unsupported_calls or not self.shows_calls:
            turns = _move_calls_to_content(turns)
        if has_unsupported_calls or not self.shows_results:
            turns = _move_results_to_user(turns)
        return self._move_system_to_user(turns), tools

    def _can_show_calls(self, turn: Turn) -> bool:
        calls = turn.get("tool_calls", ())
        if not calls:
            return True
        _, text = split_reasoning(turn["content"])
        has_text = bool(text.strip())
        return (self.shows_parallel_calls or len(calls) < 2) and (self.shows_text_with_calls or not has_text)

    def _move_system_to_user(self, turns: Sequence[Turn]) -> list[Turn]:
        """Merge each system turn that the template would not render into the user's turn beside it."""
        rewritten: list[Turn] = []
        was_previous_moved = False
        for index, turn in enumerate(turns):
            is_shown = self.shows_later_system if index else self.shows_system
            is_moved = turn["role"] == "system" and not is_shown
            last_role = rewritten[-1]["role"] if rewritten else None
            moves_into_previous = is_moved and last_role in ("system", "user")
            completes_moved_turn = was_previous_moved and last_role == turn["role"] == "user"
            if moves_into_previous or completes_moved_turn:
                rewritten[-1] = rewritten[-1] | {"content": join_paragraphs(rewritten[-1]["content"], turn["content"])}
            else:
                rewritten.append(turn | {"role": "user"} if is_moved else turn)
            was_previous_moved = is_moved
        return rewritten


def _move_tools_to_system(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    if not tools:
        return list(turns)
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system, rest = (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else ("", turns)
    return [{"role": "system", "content": join_paragraphs(system, f"<tools>\n{schemas}\n</tools>")}, *rest]


def _move_calls_to_content(turns: Sequence[Turn]) -> list[Turn]:
    rewritten = []
    for turn in turns:
        if "tool_calls" in turn:
            turn = {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": turn_as_text(turn)}
        rewritten.append(turn)
    return rewritten


def _move_results_to_user(turns: Sequence[Turn]) -> list[Turn]:
    """Merge tool results and the user's turns beside them into one user turn, so that the roles still alternate."""
    if all(turn["role"] != "tool" for turn in turns):
        return list(turns)
    rewritten: list[Turn] = []
    for _, group in groupby(turns, lambda turn: turn["role"] in ("tool", "user")):
        run = list(group)
        if any(turn["role"] == "tool" for turn in run):
            rewritten.append({"role": "user", "content": "\n".join(map(_as_users_text, run))})
        else:
            rewritten += run
    return rewritten


def _as_users_text(turn: Turn) -> str:
    return f"<tool_response>\n{turn['content']}\n</tool_response>" if turn["role"] == "tool" else turn["content"]
