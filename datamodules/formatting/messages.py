"""Reading messages, in the words of OpenAI, Anthropic, ShareGPT and LLaMA-Factory, into the form of chat templates.

Errors go on from the row's place.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.example import REASONING, Turn, paragraphs, whole_characters
from lightning_lora.datamodules.formatting.marks import MESSAGE_KEYS, message_mark
from lightning_lora.errors import InputError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}

_CONTENT_KEYS = ("content", "value", "text", "refusal")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_KEPT_KEYS = ("name", "tool_call_id")
_KNOWN_KEYS = {"role", "from", *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_KEPT_KEYS, *MESSAGE_KEYS}
_PARTIAL_MARKS = ("train_detail", "train_details")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "function_call", "tool_use")
_RESULT_PARTS = ("tool_result", "observation")
_MEDIA = ("image", "audio", "video")

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")

UNREAD = "unread_keys"
"""The key under which a turn lists those keys of its message that no known layout defines."""


def holds_messages(cell: Any) -> bool:
    """Whether a cell is a list of messages, or such a list written as text, as a CSV file has it."""
    if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
        with suppress(InputError):
            messages = decoded(cell)
            return all(isinstance(message, dict) and message.keys() & {"role", "from"} for message in messages)
    return isinstance(cell, list) and all(isinstance(message, dict) for message in cell)


def read_turns(cell: Any, column: str) -> list[Turn]:
    """Read a list of messages, or that list as text. Bare strings are the user's and the assistant's in turn."""
    turns: list[Turn] = []
    for index, message in enumerate(_list_in(cell, column, "messages")):
        if isinstance(message, str):
            message = {"role": "assistant" if index % 2 else "user", "content": message}
        try:
            new = _turns(message)
            if turns and turns[-1]["role"] == "assistant" and _speaker(_normalized(message)) in _CALL_PARTS:
                new = _with_calls(turns.pop(), new[0])
            turns += new
        except InputError as error:
            raise InputError(f"message {index + 1} in the column {column!r} {error}") from error
    return turns


def read_history(cell: Any, column: str) -> list[Turn]:
    """Read the earlier exchanges of a row: Alpaca's list of [prompt, response] pairs, or a list of messages."""
    items = _list_in(cell, column, "[prompt, response] pairs")
    if not any(isinstance(item, list) for item in items):
        return read_turns(items, column)
    if not all(isinstance(item, list) and len(item) == 2 for item in items):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list of [prompt, response] pairs.")
    return read_turns([text for pair in items for text in pair], column)


def read_tools(cell: Any, column: str) -> list[dict[str, Any]]:
    """Read the schemas of the functions that the assistant may call."""
    tools = _list_in(cell, column, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list with an object for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": _function(tool)} for tool in tools]


def _function(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic calls a function's parameters its input schema."""
    return {"parameters" if key == "input_schema" else key: value for key, value in schema.items()}


def read_arguments(cell: Any, column: str) -> dict[str, Any]:
    """Read a row's own arguments for the chat template."""
    with suppress(InputError):
        arguments = decoded(cell) or {}
        if isinstance(arguments, dict):
            return {name: value for name, value in arguments.items() if value is not None}
    raise InputError(f'the column {column!r} has {str(cell)[:60]!r}. Give an object, as {{"enable_thinking": false}}.')


def _list_in(cell: Any, column: str, what: str) -> list[Any]:
    """The list in a cell, which may be written as text. ``what`` names its items, for errors."""
    try:
        items = decoded(cell)
    except InputError as error:
        raise InputError(f"the column {column!r} {error}") from error
    if items is not None and not isinstance(items, list):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list of {what}.")
    whole_characters(json.dumps(items, ensure_ascii=False, default=str), column)
    return items or []


def decoded(value: Any) -> Any:
    """The value of JSON text, or of a list or dict as pandas writes it to a CSV file. Blank text has none."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("[", "{")) and "'" in value:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
        raise InputError(f"has {value[:60]!r}, which is not valid JSON ({error}). Mend it.") from error


def _turns(message: Any) -> list[Turn]:
    """One turn for a message, after one for each tool result among its parts."""
    if not isinstance(message, dict):
        raise InputError(f"is {str(message)[:60]!r}. Give an object with a role and content.")
    given = _normalized(message)
    speaker = _speaker(given)
    if speaker not in _ROLE_OF:
        raise InputError(f"has the role {speaker!r}. Give it one of {', '.join(_ROLES)}.")
    role = _ROLE_OF[speaker]
    content = _first(given, _CONTENT_KEYS, "")
    calls = _first(given, _CALL_KEYS, None)
    if speaker in _CALL_PARTS:
        thought, calls = split_reasoning(content) if isinstance(content, str) else ("", content)
        content = [{"type": "reasoning", "text": thought}]
    elif isinstance(content, str) and given.get("refusal", content) != content:
        content = paragraphs(content, _text(given["refusal"]))

    parts = _parts(content, is_result=role == "tool")
    turn: Turn = {"role": role, "content": _joined(parts, _TEXT_PARTS)}
    reasoning = paragraphs(_text(_first(given, _REASONING_KEYS, "")), _joined(parts, _REASONING_PARTS))
    if reasoning.strip():
        turn[REASONING] = reasoning
    call_parts = [part if "name" in part else _payload(part) for part in parts if part["type"] in _CALL_PARTS]
    if tool_calls := [call for written in (calls, *call_parts) for call in _calls(written)]:
        turn["tool_calls"] = tool_calls
    turn |= {key: given[key] for key in _KEPT_KEYS if key in given}
    if (mark := _mark(given, parts)) is not None:
        turn["weight"] = int(mark)
    if unread := [key for key, value in given.items() if key not in _KNOWN_KEYS and value not in ("", [], {})]:
        turn[UNREAD] = unread

    results = [_result(part) for part in parts if part["type"] in _RESULT_PARTS]
    has_only_results = results and not (turn["content"] or reasoning or tool_calls)
    return results if has_only_results else [*results, turn]


def _speaker(message: Mapping[str, Any]) -> str:
    return str(message.get("role", message.get("from", ""))).strip().casefold()


def _with_calls(reply: Turn, calling: Turn) -> list[Turn]:
    """A message of tool calls belongs to the reply right before it, unless it has its own reasoning or mark."""
    if REASONING in calling or reply.get("weight") != calling.get("weight"):
        return [reply, calling]
    return [reply | {"tool_calls": [*reply.get("tool_calls", ()), *calling.get("tool_calls", ())]}]


def _normalized(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every message the keys of all the others, as nulls. Those are left out."""
    return {str(key).strip().casefold(): value for key, value in mapping.items() if value is not None}


def _first(mapping: Mapping[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key, "") not in ("", [])), default)


def _parts(content: Any, is_result: bool) -> list[dict[str, Any]]:
    """The content as a list of parts, each with a ``type``. A tool's result may be any JSON value."""
    if isinstance(content, str | int | float):
        return [{"type": "text", "text": content}]
    items = content if isinstance(content, list) else [content]
    parts = [{"type": "text"} | _normalized(item) for item in items if isinstance(item, dict)]
    if len(parts) == len(items) and all(_is_known(part, item) for part, item in zip(parts, items, strict=True)):
        return parts
    for medium in _MEDIA:
        if any(medium in str(part["type"]) for part in parts):
            raise InputError(f"holds {medium} content. Images, audio and video are not supported; keep the text alone.")
    if is_result:
        return [{"type": "text", "text": content}]
    raise InputError(
        f"has the content {str(content)[:60]!r}. Give a string, or a list of parts of the types text, reasoning, "
        "tool_call and tool_result."
    )


def _is_known(part: Mapping[str, Any], written: Mapping[str, Any]) -> bool:
    if not written.get("type"):
        return "text" in written and part.keys() <= {"type", "text"}
    if part["type"] in _TEXT_PARTS:
        return any(key in written for key in _CONTENT_KEYS)
    return part["type"] in (*_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS)


def _payload(part: Mapping[str, Any]) -> Any:
    """What a part holds, which each layout keeps under another key."""
    return _first(part, (*_CONTENT_KEYS, part["type"], "function"), "")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _joined(parts: list[dict[str, Any]], types: tuple[str, ...]) -> str:
    return "".join(_part_text(part) for part in parts if part["type"] in types)


def _part_text(part: Mapping[str, Any]) -> str:
    """Mistral's reasoning is itself a list of text parts."""
    payload = _payload(part)
    if isinstance(payload, list) and all(isinstance(item, dict) and "text" in item for item in payload):
        return "".join(_text(item["text"]) for item in payload)
    return _text(payload)


def _result(part: Mapping[str, Any]) -> Turn:
    turn: Turn = {"role": "tool", "content": _joined(_parts(_payload(part), is_result=True), _TEXT_PARTS)}
    if identity := _first(part, ("tool_call_id", "tool_use_id"), None):
        turn["tool_call_id"] = identity
    return turn


def _mark(message: Mapping[str, Any], parts: list[dict[str, Any]]) -> bool | None:
    """A message is trained whole or not at all, so the marks of its parts have to agree."""
    own = message_mark(message)
    of_parts = [message_mark(part) for part in parts]
    is_mixed = False in of_parts and any(mark is not False for mark in of_parts)
    if own is not False and (is_mixed or any(message.get(key) for key in _PARTIAL_MARKS)):
        raise InputError(
            "marks only a part of itself for training, and a message is trained whole or not at all. Remove the "
            "marks within it, or mark the whole message."
        )
    return False if False in of_parts else own


def _calls(written: Any) -> list[dict[str, Any]]:
    calls = decoded(written) or []
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"has the tool call {str(call)[:60]!r}. Give it a name and arguments.")
    arguments = decoded(_first(_normalized(function), ("arguments", "parameters", "input"), None)) or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
