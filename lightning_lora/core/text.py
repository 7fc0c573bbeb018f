"""Formatting lists, counts, sizes and users' text for messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def listing(items: Iterable[object], most: int = 5, total: int | None = None) -> str:
    """Join the first ``most`` items with commas, and count the rest.

    If ``items`` is only the start of a longer list, ``total`` gives the length of that list.

    Example:
        >>> listing(range(10), most=3)
        '0, 1, 2 and 7 more'
    """
    names = [str(item) for item in items]
    shown = names[:most]
    hidden = (total or len(names)) - len(shown)
    ending = f" and {hidden:,} more" if hidden else ""
    return ", ".join(shown) + ending


def counted(number: int, noun: str) -> str:
    """Return a number with a noun that has a regular plural.

    Example:
        >>> counted(1, "row"), counted(2000, "row")
        ('1 row', '2,000 rows')
    """
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def size(count: float) -> str:
    """Return a number of bytes in megabytes or gigabytes.

    Example:
        >>> size(1.5e9), size(9e7), size(2.5e6)
        ('1.5 GB', '90 MB', '2.5 MB')
    """
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    decimals = 1 if count < 1e7 else 0
    return f"{count / 1e6:,.{decimals}f} MB"


def suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence, after a space, that names the choice closest to ``value``. It is empty if none is close.

    Example:
        >>> suggestion("ekfak", ["dot", "ekfac"])
        " Did you mean 'ekfac'?"
    """
    close = get_close_matches(value, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, or its class name if it has no text."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def one_line(text: str, width: int) -> str:
    """Return a user's text as one line of at most ``width`` characters, without control characters.

    Example:
        >>> one_line("first line\\nsecond line", 16)
        'first line se...'
    """
    start = " ".join(text.split())[: width + 1]
    printable = "".join(character if character.isprintable() else " " for character in start)
    return printable if len(printable) <= width else printable[: width - 3] + "..."
