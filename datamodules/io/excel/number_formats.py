"""Formatting a workbook's value as its cell displays it, by the number format codes of ECMA-376, part 1, 18.8.31.

A format code, such as ``#,##0.00``, is split into *tokens*. Its *placeholders* ``0``, ``#`` and ``?`` stand for digits.

A workbook does not record its reader's regional settings. So numbers get a decimal point, commas between thousands
and English names, and a date whose format follows those settings is written in ISO form.
"""

import operator
import re
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from lightning_lora.datamodules.io.excel.date_formats import format_date

# A token is a quoted text, a [bracketed] setting, a character after \, _ or *, a keyword, an exponent mark, a run of
# one date letter, the decimals of seconds, or else one character.
_TOKEN = re.compile(
    r'"[^"]*"?|\[[^\]]*\]|[\\_*].|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|(?<=[s\]])\.0+|.', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"\[(?P<comparison><>|<=|>=|<|>|=)\s*(?P<bound>-?\d+\.?\d*)\]")
_COMPARISONS: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_PADDING = {"0": "0", "#": "", "?": ""}
"""What each placeholder shows where the number has no digit. The blank of ``?`` only lines up a column."""
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # The largest float has 309 digits before its point.

Section = tuple[str, ...]
"""The tokens of one part of a format code. Semicolons divide the parts for positive, negative and zero values."""


def format_cell(value: str | float | date | time | timedelta, code: str) -> str:
    """Return the text that a cell with this value and this number format shows.

    Example:
        >>> format_cell(0.256, "0.0%"), format_cell(-1234.5, '"$"#,##0.00;("$"#,##0.00)')
        ('25.6%', '($1,234.50)')
    """
    sections = _split_sections(code)
    if isinstance(value, str):
        section = next((section for section in sections if "@" in section), ("@",))
        return "".join(value if token == "@" else _literal(token) for token in section)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        return format_date(value, sections[0], _literal)
    # A spreadsheet works with 15 digits, so that 0.1 + 0.2 is 0.3.
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    section, has_own_sign = _choose_section(number, sections)
    text = _format_number(abs(number), section).strip()
    # A negative number that is rounded to zero shows no sign.
    return f"-{text}" if number < 0 and not has_own_sign and re.search("[1-9]", text) else text


@lru_cache(maxsize=1024)
def _split_sections(code: str) -> list[Section]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return list(map(tuple, sections))


def _choose_section(number: Decimal, sections: list[Section]) -> tuple[Section, bool]:
    """Return the section that applies to a number, and whether it marks a negative number in its own way."""
    # The fourth section, and any with the placeholder @, is for texts.
    sections = [section for section in sections[:3] if "@" not in section] or [("General",)]
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if not any(conditions):
        if number < 0 and len(sections) > 1:
            return sections[1], True
        if number == 0 and len(sections) > 2:
            return sections[2], False
        return sections[0], False
    for section, condition in zip(sections, conditions, strict=True):
        if condition is None:
            return section, False
        comparison = condition["comparison"]
        bound = Decimal(condition["bound"])
        if _COMPARISONS[comparison](number, bound):
            return section, comparison in ("<", "<=") and bound <= 0
    return ("General",), False


def _literal(token: str) -> str:
    """Return what a token shows if it is no placeholder. Colours, conditions and padding show nothing."""
    if token.startswith("[$"):  # A currency and a locale, as in [$USD-409].
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):
        return ""
    return token.strip('"') if token.startswith('"') else token.removeprefix("\\")


def _format_number(number: Decimal, section: Section) -> str:
    """Format a number that is not negative with one section of a format code."""
    placeholders = [index for index, token in enumerate(section) if token in _PADDING]
    number *= 100 ** section.count("%")
    if not placeholders:
        # The General format writes out all the digits, unless the number is very small or very large.
        general = format(number.normalize(_ROUNDING), "f" if -10 < number.adjusted() < 21 else "E")
        return "".join(general if token.lower() == "general" else _literal(token) for token in section)
    # A slash right after the placeholder ? makes a fraction.
    if "/" in section[placeholders[0] :] and section[section.index("/", placeholders[0]) - 1] == "?":
        return _format_fraction(number, section, placeholders[0])
    exponent_index = next((index for index, token in enumerate(section) if token.upper() in ("E+", "E-")), None)
    return (
        _format_decimal(number, section)
        if exponent_index is None
        else _format_scientific(number, section, exponent_index)
    )


def _format_decimal(number: Decimal, section: Section) -> str:
    # A comma between placeholders separates the thousands, and each comma after the last one divides by 1,000.
    shape = "".join(map(_token_shape, section))
    for commas in re.findall(r"(?<=0),++(?!0)", shape):
        number = number.scaleb(-3 * len(commas))
    dropped = {index for found in re.finditer(r"(?<=0),+", shape) for index in range(*found.span())}
    tokens = [token for index, token in enumerate(section) if index not in dropped]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before = tokens[:point]
    after = tokens[point + 1 :]

    decimal_places = sum(token in _PADDING for token in after)
    whole, _, decimals = format(_round(number, decimal_places), "f").partition(".")
    text = _format_whole_part(whole.lstrip("0"), before, is_grouped="0,0" in shape)
    if point == len(tokens):
        return text
    digits = iter(decimals.rstrip("0"))
    shown = (next(digits, _PADDING[token]) if token in _PADDING else _literal(token) for token in after)
    return f"{text}.{''.join(shown)}"


def _token_shape(token: str) -> str:
    """Return one character for a token: ``0`` for a placeholder, a point or a comma as it is, and else ``x``."""
    if token in _PADDING:
        return "0"
    return token if token in (".", ",") else "x"


def _format_whole_part(digits: str, tokens: list[str], is_grouped: bool) -> str:
    """Fill the placeholders from the right. The first of them takes all the digits that are left."""
    placeholders = [index for index, token in enumerate(tokens) if token in _PADDING]
    shown = list(map(_literal, tokens))
    if not placeholders:
        return "".join(shown) + digits
    for index in reversed(placeholders):
        taken = digits if index == placeholders[0] else digits[-1:]
        shown[index] = taken or _PADDING[tokens[index]]
        digits = digits.removesuffix(taken)
    text = "".join(shown[placeholders[0] : placeholders[-1] + 1])
    if is_grouped:
        text = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", text)
    return "".join([*shown[: placeholders[0]], text, *shown[placeholders[-1] + 1 :]])


def _format_scientific(number: Decimal, section: Section, exponent_index: int) -> str:
    mantissa = section[:exponent_index]
    point = mantissa.index(".") if "." in mantissa else exponent_index
    step = max(1, sum(token in _PADDING for token in mantissa[:point]))  # ``##0.0E+0`` has exponents in threes.
    exponent = number.adjusted() // step * step if number else 0
    # Rounding may give the mantissa one more digit, as when 9.99 becomes 10.0.
    if _round(number.scaleb(-exponent), sum(token in _PADDING for token in mantissa[point:])) >= 10**step:
        exponent += step
    mark = section[exponent_index]  # E+ shows both signs, and E- only a minus.
    letter = mark[0]
    sign = "-" if exponent < 0 else mark[1].strip("-")
    power = _format_whole_part(str(abs(exponent)), list(section[exponent_index + 1 :]), is_grouped=False)
    return f"{_format_decimal(number.scaleb(-exponent), mantissa)}{letter}{sign}{power}"


def _format_fraction(number: Decimal, section: Section, start: int) -> str:
    """Format a number as a fraction, as ``# ?/?`` does. ``start`` is the index of the first placeholder."""
    slash = section.index("/", start)
    end = next((at for at in range(slash + 1, len(section)) if section[at] not in "?#0123456789"), len(section))
    below = "".join(section[slash + 1 : end])
    if below.isdecimal() and int(below):  # The code fixes the denominator, as ?/8 does.
        denominator = int(below)
        numerator = int(_round(number * denominator, 0))
    else:
        numerator, denominator = Fraction(number).limit_denominator(max(1, 10 ** len(below) - 1)).as_integer_ratio()
    if all(token in _PADDING for token in section[start:slash]):  # The code has no place for a whole number.
        text = f"{numerator}/{denominator}"
    else:
        whole, numerator = divmod(numerator, denominator)
        text = f"{whole or ''} {numerator}/{denominator}".strip() if numerator else str(whole)
    return "".join([*map(_literal, section[:start]), text, *map(_literal, section[end:])])


def _round(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), context=_ROUNDING)
