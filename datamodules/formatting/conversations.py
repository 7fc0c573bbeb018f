"""Making an example of a conversation's turns."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_lora.datamodules.formatting.example import Example, Turn

TOOL_CALL = "<tool_call>"
"""The tag that opens a tool call where it is written as text."""


def conversation(turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = ()) -> Example:
    """The example's ``response`` is the last turn, if that is a reply, and its ``prompt`` is all that comes before."""
    is_answered = bool(turns) and turns[-1]["role"] == "assistant"
    earlier, response = (turns[:-1], spoken(turns[-1])) if is_answered else (turns, "")
    prompt = "\n".join(f"{turn['role']}: {spoken(turn)}" for turn in earlier)
    return Example({"prompt": prompt, "response": response}, turns, tools)


def to_last_trained_reply(example: Example, most_replies: int | None = None) -> Example:
    """Leave out the turns that carry no loss: those after the last trained reply, or after ``most_replies`` of them."""
    trained = example.trained_replies[:most_replies]
    if not trained or trained[-1] == len(example.turns) - 1:
        return example
    turns = example.turns[: trained[-1] + 1]
    return replace(example, fields=conversation(turns).fields, turns=turns)


def spoken(turn: Turn) -> str:
    """A turn's content, followed by its tool calls in the tags of Hermes' and Qwen's templates."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *(f"{TOOL_CALL}\n{call}\n</tool_call>" for call in calls)]))
