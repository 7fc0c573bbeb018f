"""Checks of option values. Each error names the option, its value and the fix."""

import math
import pkgutil
from collections.abc import Sequence
from typing import Any

from lightning_lora.core.text import first_line, suggestion
from lightning_lora.errors import InputError


def import_object(option: str, path: str) -> Any:
    """What an option names by its import path."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{option} is {path!r}, which cannot be imported: {first_line(error)}. Put its folder on PYTHONPATH."
        ) from error


def chosen_options(options: Any, kind: type, option: str) -> dict[str, Any]:
    """Those that were set, of a dataclass of this ``kind`` or of a mapping with its fields' names."""
    given = dict(vars(options) if isinstance(options, kind) else options or {})
    for name in given:
        require_choice(f"An option of {option}", name, list(kind.__annotations__))
    return {name: value for name, value in given.items() if value is not None}


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{option} is {value!r}; choose from {', '.join(choices)}.{suggestion(str(value), choices)}")


def require_positive(option: str, value: float | None) -> None:
    """Refuse zero, negative and non-finite values. ``None`` passes: it stands for an option that is not set."""
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{option} is {value}; give a number above 0.")


def require_between(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{option} is {value}; give a number from {low} to {high}.")
