"""Formatting a workbook's date, time or duration as its cell displays it."""

import re
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta

# The calendar module's names would follow the process's locale.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_REGIONAL_FORMAT = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(f800|f400|x-sys\w+)\].*")
"""Matches the built-in short date, as openpyxl names it, with or without a time, and the system's formats."""
# This matches a locale other than English, such as [$-407]. The English ones start with en or end in 09.
_OTHER_LANGUAGE = re.compile(r"\[\$[^-]*-(?!en\b|[0-9a-f]*09\]).+\]")
_FIELD = re.compile(r"y+|m+|d+|h+|s+|\[(?P<elapsed>h+|m+|s+)\]")
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DAY_ZERO = datetime(1899, 12, 30)  # Excel counts its dates in days from this one.


def format_date(value: date | time | timedelta, section: Sequence[str], literal: Callable[[str], str]) -> str:
    """Return the text that a cell with a date, a time or a duration displays.

    Args:
        value: The cell's value.
        section: The tokens of the cell's number format.
        literal: Returns the text of a token that is not a field of the date.
    """
    tokens = [token.lower() for token in section]
    if _is_regional(tokens):
        return str(value).removesuffix(" 00:00:00")
    second_fraction = next((token for token in tokens if token.startswith(".0")), ".")
    decimals = min(6, len(second_fraction) - 1)
    half_digit = timedelta(seconds=0.5 / 10**decimals)  # Adding it rounds the last digit that is shown.
    moment = min(_as_datetime(value), datetime.max - half_digit) + half_digit
    half_day = "AM" if moment.hour < 12 else "PM"
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"} & set(tokens) else moment.hour
    numbers = {"y": moment.year % 100, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}

    def format_token(index: int) -> str:
        token = tokens[index]
        if token == "am/pm":
            return half_day
        if token == "a/p":
            morning, afternoon = section[index].split("/")  # The letters keep the case that the format gives them.
            return morning if half_day == "AM" else afternoon
        if token.startswith(".0"):
            return f".{moment.microsecond:06}"[: decimals + 1]
        if not (field := _FIELD.fullmatch(token)):
            return literal(section[index])
        if elapsed := field["elapsed"]:  # Brackets, as in [hh], ask for the whole duration in that unit.
            unit_seconds = _SECONDS[elapsed[0]]
            return str(int((moment - _DAY_ZERO).total_seconds() // unit_seconds)).zfill(len(elapsed))
        if len(token) > 2 and token[0] in "ymd":
            name = {"y": f"{moment.year:04}", "m": _MONTHS[moment.month - 1], "d": _DAYS[moment.weekday()]}[token[0]]
            if token == "mmmmm":
                return name[0]
            return name[:3] if token in ("mmm", "ddd") else name
        number = moment.minute if _is_minutes(tokens, index) else numbers[token[0]]
        return str(number).zfill(2 if token == "y" else min(2, len(token)))

    return "".join(map(format_token, range(len(tokens)))).strip()


def _is_regional(tokens: list[str]) -> bool:
    """Return whether the text depends on regional settings, on another language's names, or on another calendar."""
    has_names = any(token.startswith(("mmm", "ddd")) for token in tokens)
    has_other_names = has_names and any(map(_OTHER_LANGUAGE.fullmatch, tokens))
    # These are fields that `format_date` does not handle, such as the Buddhist year (b) and the Japanese era (g, e).
    has_unknown_fields = not {"a", "b", "e", "e-", "g", "general"}.isdisjoint(tokens)
    return has_other_names or has_unknown_fields or bool(_REGIONAL_FORMAT.fullmatch("".join(tokens)))


def _is_minutes(tokens: list[str], index: int) -> bool:
    """Return whether an ``m`` means minutes, as it does after hours or before seconds, and not the month."""
    before = _field_letters(tokens[:index])
    after = _field_letters(tokens[index + 1 :])
    return tokens[index][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])


def _field_letters(tokens: list[str]) -> list[str]:
    return [token.strip("[")[0] for token in tokens if _FIELD.fullmatch(token)]


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return _DAY_ZERO + value
    if isinstance(value, time):
        return datetime.combine(_DAY_ZERO, value)
    return value if isinstance(value, datetime) else datetime.combine(value, time())
