"""Reading conversations, in OpenAI's and in ShareGPT's words, into the form that chat templates take.

Errors go on from the row's place.
"""

import json
from collections.abc import Sequence
from typing import Any

from lightning_lora.datamodules.example import Example, Turn, whole_characters
from lightning_lora.errors import InputError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KEPT_KEYS = ("name", "tool_call_id", "weight", *REASONING_KEYS)


def read_turns(cell: Any, column: str) -> list[Turn]:
    """A list of messages, or that list as JSON text. Bare strings are the user's and the assistant's in turn."""
    turns = []
    for index, message in enumerate(_list_in(cell, column, "messages")):
        if isinstance(message, str):
            message = {"role": "assistant" if index % 2 else "user", "content": message}
        try:
            turns.append(_turn(message))
        except InputError as error:
            raise InputError(f"message {index + 1} in the column {column!r} {error}") from error
    return turns


def read_tools(cell: Any, column: str) -> list[dict[str, Any]]:
    tools = _list_in(cell, column, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list with an object for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def conversation(turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = ()) -> Example:
    """Its ``response`` is the last turn, if that is a reply, and its ``prompt`` all that comes before."""
    is_answered = bool(turns) and turns[-1]["role"] == "assistant"
    earlier, response = (turns[:-1], spoken(turns[-1])) if is_answered else (turns, "")
    prompt = "\n".join(f"{turn['role']}: {spoken(turn)}" for turn in earlier)
    return Example({"prompt": prompt, "response": response}, turns, tools)


def to_last_reply(example: Example) -> Example:
    """Without the turns that follow the last reply, which carry no loss."""
    if example.is_answered or not example.replies:
        return example
    return conversation(example.turns[: example.replies[-1] + 1], example.tools)


def spoken(turn: Turn) -> str:
    """A turn's content, followed by its tool calls in the tags of Hermes' and Qwen's templates."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def _list_in(cell: Any, column: str, what: str) -> list[Any]:
    try:
        items = _decoded(cell)
    except InputError as error:
        raise InputError(f"the column {column!r} {error}") from error
    if items is not None and not isinstance(items, list):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list of {what}.")
    whole_characters(json.dumps(items, ensure_ascii=False, default=str), column)
    return items or []


def _decoded(value: Any) -> Any:
    """JSON text as its value. Blank text has none."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"has {value[:60]!r}, which is not valid JSON ({error}). Mend it.") from error


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise InputError(f"is {str(message)[:60]!r}. Give an object with a role and content.")
    # Arrow gives every message the keys of all the others, as nulls.
    given = {key.strip().casefold(): value for key, value in message.items() if value is not None}
    speaker = str(given.get("role", given.get("from", ""))).strip().casefold()
    if speaker not in _ROLE_OF:
        raise InputError(f"has the role {speaker!r}. Give it one of {', '.join(_ROLES)}.")
    content = given.get("content", given.get("value", given.get("text", "")))
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    turn: Turn = {"role": _ROLE_OF[speaker], "content": _content(content, is_result=_ROLE_OF[speaker] == "tool")}
    if calls := _decoded(calls):
        turn["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return turn | {key: given[key] for key in _KEPT_KEYS if key in given}


def _content(content: Any, is_result: bool) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if all(isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and "text" in part for part in parts):
        return "".join(str(part["text"] or "") for part in parts)
    kinds = [str(part.get("type", "")) for part in parts if isinstance(part, dict)]
    if medium := next((name for name in ("image", "audio", "video") if any(name in kind for kind in kinds)), None):
        raise InputError(f"holds {medium} content. Images, audio and video are not supported; keep the text alone.")
    if is_result or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise InputError(f"has the content {str(content)[:60]!r}. Give a string, or a list of text parts.")


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"has the tool call {str(call)[:60]!r}. Give it a name and arguments.")
    arguments = _decoded(function.get("arguments", function.get("parameters"))) or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
