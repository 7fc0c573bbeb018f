"""Writing a workbook's date, time or duration as its cell shows it."""

import re
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta

# The calendar module's names would follow the process's locale.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_REGIONAL_FORMAT = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(f800|f400|x-sys\w+)\].*")
"""The built-in short date, as openpyxl names it, with and without a time; and the system's long date and time."""
_OTHER_LANGUAGE = re.compile(r"\[\$[^-]*-(?!en\b|[0-9a-f]*09\]).+\]")
_FIELD = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]")
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DAY_ZERO = datetime(1899, 12, 30)


def format_date(value: date | time | timedelta, section: Sequence[str], literal: Callable[[str], str]) -> str:
    """Return the text that a cell shows.

    Args:
        value: The cell's value.
        section: The tokens of its number format.
        literal: Gives the text of a token that is no part of a date.
    """
    tokens = [token.lower() for token in section]
    if _is_regional(tokens):
        return str(value).removesuffix(" 00:00:00")
    decimals = min(6, next((len(token) - 1 for token in tokens if token.startswith(".0")), 0))
    half_digit = timedelta(seconds=0.5 / 10**decimals)  # Adding it rounds the last digit that is shown.
    moment = min(_as_datetime(value), datetime.max - half_digit) + half_digit
    half_day = "AM" if moment.hour < 12 else "PM"
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"} & set(tokens) else moment.hour
    numbers = {"y": moment.year % 100, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}

    def text_of(index: int) -> str:
        token = tokens[index]
        if token in ("am/pm", "a/p"):
            return half_day if token == "am/pm" else section[index][0 if half_day == "AM" else 2]
        if token.startswith(".0"):
            return f".{moment.microsecond:06}"[: decimals + 1]
        if not (field := _FIELD.fullmatch(token)):
            return literal(section[index])
        if field[1]:  # Brackets ask for the whole duration in that unit.
            return str(int((moment - _DAY_ZERO).total_seconds() // _SECONDS[token[1]])).zfill(len(field[1]))
        if len(token) > 2 and token[0] in "ymd":
            name = {"y": f"{moment.year:04}", "m": _MONTHS[moment.month - 1], "d": _DAYS[moment.weekday()]}[token[0]]
            return name[0] if token == "mmmmm" else name[:3] if token in ("mmm", "ddd") else name
        number = moment.minute if _is_minutes(tokens, index) else numbers[token[0]]
        return str(number).zfill(2 if token == "y" else min(2, len(token)))

    return "".join(map(text_of, range(len(tokens)))).strip()


def _is_regional(tokens: list[str]) -> bool:
    """Say whether the text depends on regional settings, on another language's names, or on another calendar."""
    has_names = any(token.startswith(("mmm", "ddd")) for token in tokens)
    has_other_names = has_names and any(map(_OTHER_LANGUAGE.fullmatch, tokens))
    has_unknown_fields = not {"a", "b", "e", "e-", "g", "general"}.isdisjoint(tokens)
    return has_other_names or has_unknown_fields or bool(_REGIONAL_FORMAT.fullmatch("".join(tokens)))


def _is_minutes(tokens: list[str], index: int) -> bool:
    """An ``m`` stands for the minutes right after hours or right before seconds, and otherwise for the month."""
    before, after = (
        [token.strip("[")[0] for token in side if _FIELD.fullmatch(token)]
        for side in (tokens[:index], tokens[index + 1 :])
    )
    return tokens[index][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return _DAY_ZERO + value
    if isinstance(value, time):
        return datetime.combine(_DAY_ZERO, value)
    return value if isinstance(value, datetime) else datetime.combine(value, time())
