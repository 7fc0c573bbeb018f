"""Checks of option values. Each error names the option, its value and the fix."""

import math
import pkgutil
from collections.abc import Sequence
from typing import Any

from lightning_lora.core.text import first_line, suggestion
from lightning_lora.errors import InputError


def is_import_path(value: str) -> bool:
    """Return whether an option's value is an import path, such as ``package.name``, and not a built-in name."""
    return "." in value or ":" in value


def import_object(option: str, path: str) -> Any:
    """Import the class or function that an option names by its import path."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{option} is {path!r}, which cannot be imported: {first_line(error)}. Put its folder on PYTHONPATH."
        ) from error


def chosen_options(options: Any, kind: type, option: str) -> dict[str, Any]:
    """Return the fields that are not ``None`` in a group of options.

    Args:
        options: An instance of the dataclass ``kind``, a mapping with some of its fields, or ``None``.
        kind: The dataclass that defines the fields.
        option: The group's name, for the error about a field that does not exist.
    """
    given = dict(vars(options) if isinstance(options, kind) else options or {})
    for name in given:
        require_choice(f"An option of {option}", name, list(kind.__annotations__))
    return {name: value for name, value in given.items() if value is not None}


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    """Raise ``InputError`` unless ``value`` is one of ``choices``."""
    if value not in choices:
        raise InputError(f"{option} is {value!r}; choose from {', '.join(choices)}.{suggestion(str(value), choices)}")


def require_positive(option: str, value: float | None) -> None:
    """Raise ``InputError`` for zero, negative and non-finite values. ``None`` passes, as an option that is not set."""
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{option} is {value}; give a number above 0.")


def require_between(option: str, value: float, low: float, high: float) -> None:
    """Raise ``InputError`` unless ``low <= value <= high``."""
    if not low <= value <= high:
        raise InputError(f"{option} is {value}; give a number from {low} to {high}.")
