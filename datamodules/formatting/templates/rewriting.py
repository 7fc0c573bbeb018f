"""Writing into the turns' own text what a template would otherwise drop or refuse."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.conversations import spoken
from lightning_lora.datamodules.formatting.example import Turn, paragraphs
from lightning_lora.datamodules.formatting.templates.rendering import STAND_IN, USER, Renderer, Tools

_PROBE = "lightning_lora_probe"

PROBE_CALL: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "a", "arguments": {"a": _PROBE}}}],
}
"""A reply that shows how a template writes a tool call."""


@dataclass(frozen=True)
class Rewriter:
    """Which parts of a conversation a template has a place for. The default is a template that has only turns."""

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
        result: Turn = {"role": "tool", "content": _PROBE * 2}
        shows_calls = _PROBE in renderer.attempt([USER, PROBE_CALL])
        asking = [USER, PROBE_CALL if shows_calls else STAND_IN]
        parallel = renderer.attempt([USER, PROBE_CALL | {"tool_calls": PROBE_CALL["tool_calls"] * 2}])
        return cls(
            shows_tools=_PROBE in renderer.attempt([USER, STAND_IN], [{"type": "function", "function": tool}]),
            shows_calls=shows_calls,
            shows_parallel_calls=parallel.count(_PROBE) > 1,
            shows_text_with_calls=STAND_IN["content"] in renderer.attempt([USER, PROBE_CALL | STAND_IN]),
            shows_results=_PROBE * 2 in renderer.attempt([*asking, result, STAND_IN]),
            shows_system=_PROBE in renderer.attempt([system, USER, STAND_IN]),
            shows_later_system=_PROBE in renderer.attempt([USER, STAND_IN, system, USER, STAND_IN]),
        )

    def rewrite(self, turns: Sequence[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """The turns and the tools to give to the template."""
        if not self.shows_tools:
            turns, tools = _tools_in_system(turns, tools), ()
        exceeds_template = self.shows_calls and not all(map(self._shows_calls_of, turns))
        if exceeds_template or not self.shows_calls:
            turns = _calls_in_content(turns)
        if exceeds_template or not self.shows_results:
            turns = _results_from_user(turns)
        return self._system_from_user(turns), tools

    def _shows_calls_of(self, turn: Turn) -> bool:
        calls = turn.get("tool_calls", ())
        has_text = bool(calls) and bool(split_reasoning(turn["content"])[1].strip())
        return (self.shows_parallel_calls or len(calls) < 2) and (self.shows_text_with_calls or not has_text)

    def _system_from_user(self, turns: Sequence[Turn]) -> list[Turn]:
        """A system turn that the template would not show joins the user's turn beside it."""
        rewritten: list[Turn] = []
        follows_system = False
        for index, turn in enumerate(turns):
            is_shown = self.shows_later_system if index else self.shows_system
            is_moved = turn["role"] == "system" and not is_shown
            last_role = rewritten[-1]["role"] if rewritten else None
            if (is_moved and last_role in ("system", "user")) or (
                follows_system and last_role == turn["role"] == "user"
            ):
                rewritten[-1] = rewritten[-1] | {"content": paragraphs(rewritten[-1]["content"], turn["content"])}
            else:
                rewritten.append(turn | {"role": "user"} if is_moved else turn)
            follows_system = is_moved
        return rewritten


def _tools_in_system(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    if not tools:
        return list(turns)
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system, rest = (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else ("", turns)
    return [{"role": "system", "content": paragraphs(system, f"<tools>\n{schemas}\n</tools>")}, *rest]


def _calls_in_content(turns: Sequence[Turn]) -> list[Turn]:
    return [
        {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": spoken(turn)}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _results_from_user(turns: Sequence[Turn]) -> list[Turn]:
    """Results become one turn with those and with the user's turns beside them, so that the roles still alternate."""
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
