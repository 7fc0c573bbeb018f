"""Formatting lists, counts, sizes and users' text for messages."""

from collections.abc import Iterable
from difflib import get_close_matches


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
