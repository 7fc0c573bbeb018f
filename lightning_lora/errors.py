"""How bad input is reported: the option or the file and line, the value, and the fix."""

import math
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

__all__ = ["InputError", "InputWarning"]


class InputError(ValueError):
    """An option or a file that the user has to change. The command line prints it without a traceback."""


class InputWarning(UserWarning):
    """Input that was dropped, cut or read by a guess, or a result that should not be trusted as it stands."""


def fail(error: object, status: int = 2) -> NoReturn:
    """End the command with one message."""
    if isinstance(error, BaseException):
        traceback.clear_frames(error.__traceback__)  # This closes any progress bar, which would share the line.
    print(f"error: {error}", file=sys.stderr)
    raise SystemExit(status) from None


def listing(items: Iterable[object], most: int = 5, total: int | None = None) -> str:
    """Join the first few items with commas, and count the rest: of ``total``, if the items are only the first."""
    names = [str(item) for item in items]
    rest = (total or len(names)) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest else "")


def counted(number: int, noun: str) -> str:
    """``1 row``, ``2 rows``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: float) -> str:
    """Write a number of bytes as ``1.5 GB`` or ``90 MB``."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.{int(count < 1e7)}f} MB"


def suggestion(value: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, with a leading space. Empty if none is close."""
    close = get_close_matches(value, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to what fits inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def one_line(text: str, width: int) -> str:
    """The user's text without what a terminal would act on."""
    text = "".join(character if character.isprintable() else " " for character in " ".join(text.split())[: width + 1])
    return text if len(text) <= width else text[: width - 3] + "..."


def imported(option: str, path: str) -> Any:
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
