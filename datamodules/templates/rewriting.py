"""Writing into the turns' own text what a template would otherwise drop or refuse."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from lightning_lora.datamodules.conversations import spoken
from lightning_lora.datamodules.example import Turn, paragraphs


def tools_in_system(turns: Sequence[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    if not tools:
        return list(turns)
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system, rest = (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else ("", turns)
    return [{"role": "system", "content": paragraphs(system, f"<tools>\n{schemas}\n</tools>")}, *rest]


def calls_in_content(turns: Sequence[Turn]) -> list[Turn]:
    return [
        {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": spoken(turn)}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def results_from_user(turns: Sequence[Turn]) -> list[Turn]:
    """Results that follow one another become one turn, so that the roles still alternate."""
    rewritten: list[Turn] = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def system_from_user(turns: Sequence[Turn]) -> list[Turn]:
    if turns[0]["role"] != "system":
        return list(turns)
    system, *rest = turns
    prompt = rest.pop(0)["content"] if rest and rest[0]["role"] == "user" else ""
    return [{"role": "user", "content": paragraphs(system["content"], prompt)}, *rest]
