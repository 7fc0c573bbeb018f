"""Making an ``Example`` from the turns of a conversation."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_lora.datamodules.formatting.example import Example, Turn

TOOL_CALL = "<tool_call>"
"""The tag that opens a tool call where it is written as text."""


def conversation_example(turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = ()) -> Example:
    """Return an example whose ``response`` is the last turn, if that is a reply, and whose ``prompt`` is the rest."""
    is_answered = bool(turns) and turns[-1]["role"] == "assistant"
    earlier = turns[:-1] if is_answered else turns
    response = turn_as_text(turns[-1]) if is_answered else ""
    prompt = "\n".join(f"{turn['role']}: {turn_as_text(turn)}" for turn in earlier)
    return Example({"prompt": prompt, "response": response}, turns, tools)


def trim_to_last_trained_reply(example: Example, max_replies: int | None = None) -> Example:
    """Drop the turns that carry no loss: those after the last trained reply, or after the first ``max_replies``."""
    trained = example.trained_replies[:max_replies]
    if not trained or trained[-1] == len(example.turns) - 1:
        return example
    turns = example.turns[: trained[-1] + 1]
    return replace(example, fields=conversation_example(turns).fields, turns=turns)


def turn_as_text(turn: Turn) -> str:
    """Return a turn's content, followed by its tool calls in the tags that the Hermes and Qwen templates use."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *(f"{TOOL_CALL}\n{call}\n</tool_call>" for call in calls)]))
