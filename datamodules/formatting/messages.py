"""Reading messages in the formats of OpenAI, Anthropic, ShareGPT and LLaMA-Factory as turns for chat templates.

A *message* is what the user's file has, and a *turn* is the one form that all messages are converted to. A message's
content may be a list of *parts*, each with a ``type`` such as ``text`` or ``tool_use``.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.example import REASONING, Turn, join_paragraphs, require_valid_unicode
from lightning_lora.datamodules.formatting.loss_masks import MESSAGE_MASK_KEYS, message_mask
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
_KNOWN_KEYS = {"role", "from", *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_KEPT_KEYS, *MESSAGE_MASK_KEYS}
_PARTIAL_MASK_KEYS = ("train_detail", "train_details")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
# Some formats also use these names as a message's role, and its whole content is then a call.
_CALL_PARTS = ("tool_call", "function_call", "tool_use")
_RESULT_PARTS = ("tool_result", "observation")
_MEDIA = ("image", "audio", "video")

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")

UNKNOWN_KEYS = "unread_keys"
"""The key under which a turn lists those keys of its message that no known layout defines."""


def holds_messages(cell: Any) -> bool:
    """Return whether a cell is a list of messages, or such a list written as text, as a CSV file has it."""
    if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
        with suppress(InputError):
            messages = _parse_json(cell)
            return all(isinstance(message, dict) and message.keys() & {"role", "from"} for message in messages)
    return isinstance(cell, list) and all(isinstance(message, dict) for message in cell)


def read_turns(cell: Any, column: str) -> list[Turn]:
    """Read a list of messages, or that list as text. Bare strings alternate between the user and the assistant."""
    turns: list[Turn] = []
    for index, message in enumerate(_read_list(cell, column, "messages")):
        if isinstance(message, str):
            message = {"role": "assistant" if index % 2 else "user", "content": message}
        try:
            new = _message_turns(message)
            if turns and turns[-1]["role"] == "assistant" and _speaker(_normalize_keys(message)) in _CALL_PARTS:
                new = _attach_calls(turns.pop(), new[0])
            turns += new
        except InputError as error:
            raise InputError(f"message {index + 1} in the column {column!r} {error}") from error
    return turns


def read_history(cell: Any, column: str) -> list[Turn]:
    """Read the earlier exchanges of a row: Alpaca's list of [prompt, response] pairs, or a list of messages."""
    items = _read_list(cell, column, "[prompt, response] pairs")
    if not any(isinstance(item, list) for item in items):
        return read_turns(items, column)
    if not all(isinstance(item, list) and len(item) == 2 for item in items):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list of [prompt, response] pairs.")
    return read_turns([text for pair in items for text in pair], column)


def read_tools(cell: Any, column: str) -> list[dict[str, Any]]:
    """Read the schemas of the functions that the assistant may call."""
    tools = _read_list(cell, column, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list with an object for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": _function_schema(tool)} for tool in tools]


def _function_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Rename Anthropic's ``input_schema`` to ``parameters``, which chat templates expect."""
    return {"parameters" if key == "input_schema" else key: value for key, value in schema.items()}


def read_arguments(cell: Any, column: str) -> dict[str, Any]:
    """Read a row's own arguments for the chat template."""
    with suppress(InputError):
        arguments = _parse_json(cell) or {}
        if isinstance(arguments, dict):
            return {name: value for name, value in arguments.items() if value is not None}
    raise InputError(f'the column {column!r} has {str(cell)[:60]!r}. Give an object, as {{"enable_thinking": false}}.')


def read_object(cell: Any) -> dict[str, Any]:
    """Return the object in a cell, which may be written as text. Any other cell gives an empty one."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        with suppress(InputError):
            cell = _parse_json(cell)
    return _normalize_keys(cell) if isinstance(cell, dict) else {}


def _read_list(cell: Any, column: str, what: str) -> list[Any]:
    """Return the list in a cell, which may be written as text. ``what`` names its items in error messages."""
    try:
        items = _parse_json(cell)
    except InputError as error:
        raise InputError(f"the column {column!r} {error}") from error
    if items is not None and not isinstance(items, list):
        raise InputError(f"the column {column!r} has {str(cell)[:60]!r}. Give a list of {what}.")
    require_valid_unicode(json.dumps(items, ensure_ascii=False, default=str), column)
    return items or []


def _parse_json(value: Any) -> Any:
    """Parse a string as JSON, or as the Python literal that pandas writes to CSV. Return other values as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("[", "{")) and "'" in value:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
        raise InputError(f"has {value[:60]!r}, which is not valid JSON ({error}). Mend it.") from error


def _message_turns(message: Any) -> list[Turn]:
    """Return a turn for each tool result among a message's parts, and then one for the rest of the message."""
    if not isinstance(message, dict):
        raise InputError(f"is {str(message)[:60]!r}. Give an object with a role and content.")
    fields = _normalize_keys(message)
    speaker = _speaker(fields)
    if speaker not in _ROLE_OF:
        raise InputError(f"has the role {speaker!r}. Give it one of {', '.join(_ROLES)}.")
    role = _ROLE_OF[speaker]
    content = _first_filled(fields, _CONTENT_KEYS, "")
    calls = _first_filled(fields, _CALL_KEYS, None)
    if speaker in _CALL_PARTS:
        # The content is the call itself, perhaps after some reasoning.
        thought, calls = split_reasoning(content) if isinstance(content, str) else ("", content)
        content = [{"type": "reasoning", "text": thought}]
    elif isinstance(content, str) and fields.get("refusal", content) != content:
        # A refusal that stands beside other content is appended to it.
        content = join_paragraphs(content, _as_text(fields["refusal"]))

    parts = _content_parts(content, is_result=role == "tool")
    turn: Turn = {"role": role, "content": _join_parts(parts, _TEXT_PARTS)}
    reasoning = join_paragraphs(
        _as_text(_first_filled(fields, _REASONING_KEYS, "")), _join_parts(parts, _REASONING_PARTS)
    )
    if reasoning.strip():
        turn[REASONING] = reasoning
    call_parts = [part if "name" in part else _payload(part) for part in parts if part["type"] in _CALL_PARTS]
    if tool_calls := [call for written in (calls, *call_parts) for call in _read_calls(written)]:
        turn["tool_calls"] = tool_calls
    turn |= {key: fields[key] for key in _KEPT_KEYS if key in fields}
    if (mask := _combined_mask(fields, parts)) is not None:
        turn["weight"] = int(mask)
    if unknown := [key for key, value in fields.items() if key not in _KNOWN_KEYS and value not in ("", [], {})]:
        turn[UNKNOWN_KEYS] = unknown

    results = [_tool_result_turn(part) for part in parts if part["type"] in _RESULT_PARTS]
    has_only_results = results and not (turn["content"] or reasoning or tool_calls)
    return results if has_only_results else [*results, turn]


def _speaker(message: Mapping[str, Any]) -> str:
    return str(message.get("role", message.get("from", ""))).strip().casefold()


def _attach_calls(reply: Turn, calling: Turn) -> list[Turn]:
    """Merge a message of tool calls into the reply before it, unless it has its own reasoning or another mask."""
    if REASONING in calling or reply.get("weight") != calling.get("weight"):
        return [reply, calling]
    return [reply | {"tool_calls": [*reply.get("tool_calls", ()), *calling.get("tool_calls", ())]}]


def _normalize_keys(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mapping with its keys in lower case and without its nulls.

    Arrow gives every message the keys of all the others, and fills those with nulls.
    """
    return {str(key).strip().casefold(): value for key, value in mapping.items() if value is not None}


def _first_filled(mapping: Mapping[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    """Return the value of the first of ``keys`` that is present and not empty, or else ``default``."""
    return next((mapping[key] for key in keys if mapping.get(key, "") not in ("", [])), default)


def _content_parts(content: Any, is_result: bool) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts, each with a ``type``. A tool's result may be any JSON value."""
    if isinstance(content, str | int | float):
        return [{"type": "text", "text": content}]
    items = content if isinstance(content, list) else [content]
    parts = [{"type": "text"} | _normalize_keys(item) for item in items if isinstance(item, dict)]
    if len(parts) == len(items) and all(_is_known_part(part, item) for part, item in zip(parts, items, strict=True)):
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


def _is_known_part(part: Mapping[str, Any], written: Mapping[str, Any]) -> bool:
    """Return whether a part can be read. ``written`` is the part as the file has it, which may have no ``type``."""
    if not written.get("type"):
        return "text" in written and part.keys() <= {"type", "text"}
    if part["type"] in _TEXT_PARTS:
        return any(key in written for key in _CONTENT_KEYS)
    return part["type"] in (*_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS)


def _payload(part: Mapping[str, Any]) -> Any:
    """Return what a part holds, which each format keeps under another key."""
    return _first_filled(part, (*_CONTENT_KEYS, part["type"], "function"), "")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _join_parts(parts: list[dict[str, Any]], types: tuple[str, ...]) -> str:
    return "".join(_part_text(part) for part in parts if part["type"] in types)


def _part_text(part: Mapping[str, Any]) -> str:
    """Return a part's text. Mistral's reasoning is itself a list of text parts."""
    payload = _payload(part)
    if isinstance(payload, list) and all(isinstance(item, dict) and "text" in item for item in payload):
        return "".join(_as_text(item["text"]) for item in payload)
    return _as_text(payload)


def _tool_result_turn(part: Mapping[str, Any]) -> Turn:
    turn: Turn = {"role": "tool", "content": _join_parts(_content_parts(_payload(part), is_result=True), _TEXT_PARTS)}
    if call_id := _first_filled(part, ("tool_call_id", "tool_use_id"), None):
        turn["tool_call_id"] = call_id
    return turn


def _combined_mask(message: Mapping[str, Any], parts: list[dict[str, Any]]) -> bool | None:
    """Return the loss mask of a whole message. It is trained whole or not at all, so its parts' masks must agree."""
    own_mask = message_mask(message)
    part_masks = [message_mask(part) for part in parts]
    is_mixed = False in part_masks and any(mask is not False for mask in part_masks)
    if own_mask is not False and (is_mixed or any(message.get(key) for key in _PARTIAL_MASK_KEYS)):
        raise InputError(
            "marks only a part of itself for training, and a message is trained whole or not at all. Remove the "
            "marks within it, or mark the whole message."
        )
    return False if False in part_masks else own_mask


def _read_calls(written: Any) -> list[dict[str, Any]]:
    calls = _parse_json(written) or []
    return [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"has the tool call {str(call)[:60]!r}. Give it a name and arguments.")
    arguments = _parse_json(_first_filled(_normalize_keys(function), ("arguments", "parameters", "input"), None)) or {}
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **result} if call.get("id") else result
