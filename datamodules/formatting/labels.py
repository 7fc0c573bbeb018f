"""Reading a label as a number, as one of a classifier's classes, or as several of them.

An *indicator* is a label such as ``[0, 1, 0]``, which has a 0 or a 1 for every class. This module does not import
torch.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_lora.core.class_names import class_key, class_name
from lightning_lora.core.text import listing, suggestion
from lightning_lora.datamodules.formatting.example import cell_text, require_valid_unicode
from lightning_lora.errors import InputError

SEPARATORS = ("|", ";", "\uff1b", "\n", "\t", ",", "\uff0c", "\u3001")
"""The separators of several labels in one cell, the most certain first. Some are East Asian forms."""

WEAK_SEPARATORS = ("/", "+", "&", " and ", " ")
"""Separators that may join labels too, but that are more often part of a name, as in ``Sci/Tech``."""

CURRENCY = re.compile(r"\s?(?<![A-Z])([A-Z]{0,2}[$\u00a3\u00a5\u20a0-\u20bf])\s?")
"""Matches a currency sign with up to two capitals before it, as in ``US$``, and a space on either side."""

# This matches [a, b], {a, b}, ('a', 'b'), (1, 2) and set(), and captures what is between the brackets.
_BRACKETED = re.compile(r"""\[(.*)\]|\{([^:]*)\}|\((['"].*,.*|\d+,[\d\s,]*|)\)|set\(()\)""", re.DOTALL)
# This matches a string in single or double quotes, which may have backslash escapes.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BARE_INDICATOR = re.compile(r"[01](?:(?:[,;|] ?| )[01]){2,}")  # 0 1 0 or 0,1,0, with at least three digits.
_TAGS = re.compile(r"(?:<[^<>\s]+>)+")  # <python><pandas>
_TRUTH_VALUES = {"0", "1", "false", "true"}

_NUMBER = re.compile(r"(?P<value>[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s?(?P<percent>%?)")
# 1,234 may have a thousands separator or a decimal comma, so no pattern accepts it.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s?%?")  # 2,25 or 0,125
_THOUSANDS = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")  # 1,234.5 or 1,234,567
_SPACED_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?:[ '\u2019]\d{3})+[.,]\d+")  # 1 234,5 or 1'234.5
_DOTTED_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?:\.\d{3})+,\d+")  # 1.234,5
_THREE_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")  # 1.234
# Accounts write a negative amount as (2.75) or 2.75-. Whole numbers are left alone, since (1) or 1- can name a class.
_NEGATIVE_AMOUNT = re.compile(r"\((?P<in_brackets>\d[\d,]*[.,]\d+%?)\)|(?P<before_minus>\d[\d,]*[.,]\d+)-")
# The minus sign, no-break spaces, and the full-width signs of East Asian keyboards. Python reads their digits itself.
_PLAIN_CHARACTERS = str.maketrans("\u2212\u00a0\u202f\uff0d\uff0b\uff0e\uff05", "-  -+.%")
_LARGEST_FLOAT32 = 3.4e38


def label_text(record: Mapping[str, Any], column: str | None) -> str:
    """Return a label as text. A list of labels becomes JSON text, such as ``["bug", "ui"]``."""
    cell = record.get(column) if column else None
    if not isinstance(cell, list):
        return cell_text(record, column).strip()
    # Each item is read as if it were the whole cell, so that it gets the same conversions and error messages.
    labels = [cell_text({str(column): item}, column).strip() for item in cell]
    return require_valid_unicode(json.dumps(labels, ensure_ascii=False), column)


def parse_number(label: str) -> float | None:
    """Return the number that a label stands for, or ``None`` if it is not clearly a number.

    >>> [parse_number(label) for label in ("-1.5", "20%", "2,25", "1,234.5", "($2.75)", "1,234", "N/A")]
    [-1.5, 0.2, 2.25, 1234.5, -2.75, None, None]
    """
    label, is_money = CURRENCY.subn("", label.translate(_PLAIN_CHARACTERS), count=1)
    if is_money and _THREE_DECIMALS.fullmatch(label):  # Much of Europe writes a thousand euros as 1.000.
        return None
    if negative := _NEGATIVE_AMOUNT.fullmatch(label):
        label = f"-{negative['in_brackets'] or negative['before_minus']}"
    if _SPACED_THOUSANDS.fullmatch(label):
        label = re.sub(r"[ '\u2019]", "", label).replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(label) or _DOTTED_THOUSANDS.fullmatch(label):
        label = label.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(label):
        label = label.replace(",", "")
    if (match := _NUMBER.fullmatch(label)) is None:
        return None
    number = float(match["value"]) / (100 if match["percent"] else 1)
    return number if abs(number) < _LARGEST_FLOAT32 else None


def parse_label_list(label: str) -> list[str] | None:
    """Return the items of a label that is written as a list, by JSON, Python, NumPy or a person, or else ``None``.

    >>> [parse_label_list(label) for label in ('["a", "b"]', "('a',)", "['a' 'b']", "[1 2]", "{a, b}", "a")]
    [['a', 'b'], ['a'], ['a', 'b'], ['1', '2'], ['a', 'b'], None]
    """
    if _BARE_INDICATOR.fullmatch(label):
        return re.findall("[01]", label)
    if _TAGS.fullmatch(label):
        return label[1:-1].split("><")
    if (names := _parse_indicator_dict(label)) is not None:
        return names
    if (match := _BRACKETED.fullmatch(label)) is None or parse_number(label) is not None:
        return None
    items = _parse_items(next(inner for inner in match.groups() if inner is not None))
    return None if items is None else [name for item in items if (name := class_name(item))]


def _parse_indicator_dict(label: str) -> list[str] | None:
    """Return the classes that a label such as ``{"bug": 1, "ui": 0}`` turns on, or ``None`` for any other label."""
    if not label.startswith("{"):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            flags = parse(label)
            if isinstance(flags, dict) and all(flag in (0, 1, None) for flag in flags.values()):
                return [class_name(str(name)) for name, flag in flags.items() if flag]
    return None


def _parse_items(text: str) -> list[str] | None:
    """Return the items in the text between a list's brackets, or ``None`` if they have brackets of their own."""
    with suppress(ValueError, RecursionError):
        values = json.loads(f"[{text}]")
        return list(map(str, values)) if all(isinstance(value, str | int | float) for value in values) else None
    if not _QUOTED.sub("", text).strip(", \n"):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in _QUOTED.findall(text)]
    if re.search(r"[][{}]", text):
        return None
    words = [word.removesuffix(".") for word in text.split()]
    is_array = "," not in text and all(parse_number(word) is not None or word in ("True", "False") for word in words)
    if is_array:  # NumPy prints an array without commas.
        return words
    return split_labels(text, _first_separator(text) or ",")


def _first_separator(text: str) -> str | None:
    return next((separator for separator in SEPARATORS if separator in text), None)


def split_labels(label: str, separator: str) -> list[str]:
    """Return the labels in a cell such as ``bug, ui``, without any quotes around each."""
    return [name for part in label.split(separator) if (name := class_name(_unquote(part.strip())))]


def _unquote(label: str) -> str:
    return label[1:-1] if _QUOTED.fullmatch(label) else label


def is_indicator(items: Sequence[str]) -> bool:
    """Return whether a list of labels looks like ``[0, 1, 0]``, which has a 0 or a 1 for every class."""
    return len(items) > 1 and {item.casefold() for item in items} <= _TRUTH_VALUES


class Classes:
    """A classifier's classes, in which labels are looked up.

    A label that matches no class exactly may match one in another case, spacing or Unicode form.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._by_name = {class_name(name): index for index, name in enumerate(names)}
        # The order is reversed so that, of several classes with the same key, the first one wins.
        self._by_key = {class_key(name): index for index, name in reversed(list(enumerate(names)))}

    def is_other_spelling(self, name: str) -> bool:
        """Return whether a name matches its class only in another case, spacing or Unicode form."""
        return class_name(name) not in self._by_name

    def has_all(self, names: Sequence[str]) -> bool:
        """Return whether every name stands for a class."""
        return all(self._find(name) is not None for name in names)

    def index(self, name: str) -> int:
        """Return the position of the class that a name stands for, or raise ``InputError``."""
        index = self._find(name)
        if index is None:
            raise InputError(
                f"the label is {name!r}, which is not among the classes that training has: "
                f"{listing(map(repr, self._by_name))}. Mend or remove the row.{suggestion(name, self._by_name)}"
            )
        return index

    def one_name(self, label: str) -> str:
        """Return the class name in a cell that must have one class, which may be the only item of a list."""
        items = parse_label_list(label) if self._find(label) is None else None
        if items is not None and len(items) != 1:
            raise InputError(
                f"the label is {label}, and the classifier takes one class for each row. Keep one, or train with "
                "data.multi_label set to true."
            )
        return label if items is None else items[0]

    def all_names(self, label: str) -> list[str]:
        """Return the class names in a cell that may have any number of them, as a list or joined by a separator."""
        if self._find(label) is not None:
            return [label]
        if (items := parse_label_list(label)) is not None:
            # A 0 or a 1 for every class is an indicator, except that with the classes 0 and 1, [0, 1] names them both.
            if is_indicator(items) and len(items) == len(self.names) and (len(items) > 2 or not self.has_all(items)):
                return [name for name, item in zip(self.names, items, strict=True) if item.casefold() in ("1", "true")]
            return items
        return self._split(_unquote(label), (*SEPARATORS, *WEAK_SEPARATORS))

    def _split(self, label: str, separators: Sequence[str]) -> list[str]:
        """Split a cell by each separator in turn, until its parts are classes. A part that is unknown stays whole."""
        if self._find(label) is not None:
            return [label]
        for position, separator in enumerate(separators):
            if separator in label:
                parts = split_labels(label, separator)
                names = [name for part in parts for name in self._split(part, separators[position + 1 :])]
                if self.has_all(names):
                    return names
        fallback = _first_separator(label)
        return [label] if fallback is None else split_labels(label, fallback)

    def _find(self, name: str) -> int | None:
        index = self._by_name.get(class_name(name))
        return self._by_key.get(class_key(name)) if index is None else index
