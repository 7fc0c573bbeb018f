"""Normalising the user's arguments, where jsonargparse would read them in another way than the user means."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import get_loader

from lightning_lora.configs import presets
from lightning_lora.core.text import suggestion
from lightning_lora.errors import InputError

INFLUENCE_CLASS = "lightning_lora.callbacks.InfluenceScoring"
CONFIG_FLAGS = ("--config", "-c")

_LISTS_OF_NAMES = ("--model.labels", "--data.special_tokens", "--sites")
# This matches the flags whose value is free text, such as --data.template and --influence.prompt.
_TEXT_OPTION = re.compile(
    r"--(?P<group>data|influence)\.(?:init_args\.)?(?P<name>template|\w+_column|prompt|response|correction)"
)


def load_value(text: str) -> Any:
    """Parse a value as YAML, except that one such as the column name ``#1 String`` is not taken for a comment."""
    if text.startswith("#") and "\n" not in text:
        return text
    return get_loader("yaml")(text)


def merge_configs(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested options. Where two give the same option, the later one wins.

    Example:
        >>> merge_configs({"model": {"a": 1, "b": 2}}, {"model": {"b": 3}})
        {'model': {'a': 1, 'b': 3}}
    """
    merged: dict[str, Any] = {}
    for config in configs:
        for name, value in config.items():
            is_nested = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
            merged[name] = merge_configs(merged[name], value) if is_nested else value
    return merged


def flags_and_values(args: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each argument with the one after it, reading ``--flag=value`` as two.

    Example:
        >>> dict(flags_and_values(["--a=1", "--b", "2"]))["--b"]
        '2'
    """
    parts = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    return pairwise(parts)


def normalize_arguments(args: list[str], switches: Collection[str]) -> list[str]:
    """Replace each preset's name with its file, give each bare switch a value, and protect text from YAML.

    ``switches`` are the flags of the command's boolean options.
    """
    args = [part for arg in args for part in _split_if_rewritten(arg)]
    # The added "--" gives the last argument a successor, and stands for a missing value.
    for index, (flag, value) in enumerate(pairwise([*args, "--"])):
        has_value = value != "--"
        if flag in switches and value.startswith("-"):
            args[index] = f"{flag}=true"
        elif flag in CONFIG_FLAGS and has_value:
            args[index + 1] = _config_file(value)
        elif flag in _LISTS_OF_NAMES and has_value:
            args[index + 1] = _quote_names(value)
        elif (option := _TEXT_OPTION.fullmatch(flag)) and has_value:
            args[index : index + 2] = _protect_text(option["group"], option["name"], value)
    return args


def _split_if_rewritten(arg: str) -> list[str]:
    """Split ``--flag=value`` into two arguments if :func:`normalize_arguments` has to rewrite that flag's value."""
    flag, _, _ = arg.partition("=")
    is_rewritten = flag in ("--config", *_LISTS_OF_NAMES) or _TEXT_OPTION.fullmatch(flag)
    return arg.split("=", 1) if is_rewritten else [arg]


def _config_file(name: str) -> str:
    if Path(name).is_file():
        return name
    if name not in presets():
        raise InputError(
            f"--config is {name!r}, which is neither a file on this machine nor a preset. "
            f"The presets are {', '.join(presets())}.{suggestion(name, presets())}"
        )
    return str(presets()[name])


def _quote_names(value: str) -> str:
    """Quote the items of a list such as ``[yes,no]``, which YAML would read as booleans."""
    unquoted = re.fullmatch(r"\[([^'\"]*)\]", value)
    if unquoted is None:
        return value
    return json.dumps([name.strip() for name in unquoted[1].split(",")], ensure_ascii=False)


def _protect_text(group: str, option: str, value: str) -> list[str]:
    """Return a flag and value that set a text option literally.

    jsonargparse reads a nested option as YAML before it looks at its type, so ``Q: {prompt}`` would be a mapping.
    """
    if group == "data" and value == "null":  # This unsets the option, so YAML has to read it.
        return [f"--data.{option}", value]
    settings: dict[str, Any] = {"class_path": INFLUENCE_CLASS} if group == "influence" else {}
    settings["init_args"] = {option: value}
    return [f"--{group}", json.dumps(settings, ensure_ascii=False)]
