"""Reading a label as a number, as one of a classifier's classes, or as several of them."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from lightning_lora.core.data_settings import class_key, class_name
from lightning_lora.core.text import listing, suggestion
from lightning_lora.errors import InputError

SEPARATORS = ("|", ";", "\uff1b", "\n", "\t", ",", "\uff0c", "\u3001")
"""What may join several labels in one cell, the surest first. East Asian text has its own semicolon and commas."""

WEAK_SEPARATORS = ("/", "+", "&", " and ", " ")
"""These may join labels too, but are more often part of a name, as in ``Sci/Tech``."""

CURRENCY = re.compile(r"\s?(?<![A-Z])([A-Z]{0,2}[$\u00a3\u00a5\u20a0-\u20bf])\s?")

_BRACKETED = re.compile(r"""\[(.*)\]|\{([^:]*)\}|\((['"].*,.*|\d+,[\d\s,]*|)\)|set\(()\)""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BARE_INDICATOR = re.compile(r"[01](?:(?:[,;|] ?| )[01]){2,}")
_TAGS = re.compile(r"(?:<[^<>\s]+>)+")
_TRUTH_VALUES = {"0", "1", "false", "true"}

_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s?(%?)")
# 1,234 could be a thousand or one, so it is neither.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s?%?")
_THOUSANDS = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")
_SPACED_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?:[ '\u2019]\d{3})+[.,]\d+")
_DOTTED_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?:\.\d{3})+,\d+")
_THREE_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
# Accounts write a negative amount as (2.75) or 2.75-. Whole numbers are left alone, since (1) or 1- can name a class.
_NEGATIVE_AMOUNT = re.compile(r"\((\d[\d,]*[.,]\d+%?)\)|(\d[\d,]*[.,]\d+)-")
# The minus sign, no-break spaces, and the full-width signs of East Asian keyboards. Python reads their digits itself.
_PLAIN_CHARACTERS = str.maketrans("\u2212\u00a0\u202f\uff0d\uff0b\uff0e\uff05", "-  -+.%")
_LARGEST_FLOAT32 = 3.4e38


def number_in(label: str) -> float | None:
    """The number that a label stands for, if it clearly stands for one.

    >>> [number_in(label) for label in ("-1.5", "20%", "2,25", "1,234.5", "($2.75)", "1,234", "N/A")]
    [-1.5, 0.2, 2.25, 1234.5, -2.75, None, None]
    """
    label, is_money = CURRENCY.subn("", label.translate(_PLAIN_CHARACTERS), count=1)
    if is_money and _THREE_DECIMALS.fullmatch(label):  # Much of Europe writes a thousand euros as 1.000.
        return None
    if negative := _NEGATIVE_AMOUNT.fullmatch(label):
        label = f"-{negative[1] or negative[2]}"
    if _SPACED_THOUSANDS.fullmatch(label):
        label = re.sub(r"[ '\u2019]", "", label).replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(label) or _DOTTED_THOUSANDS.fullmatch(label):
        label = label.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(label):
        label = label.replace(",", "")
    if (found := _NUMBER.fullmatch(label)) is None:
        return None
    number = float(found[1]) / (100 if found[2] else 1)
    return number if abs(number) < _LARGEST_FLOAT32 else None


def listed_labels(label: str) -> list[str] | None:
    """The items of a label that is written as a list, by JSON, Python, NumPy or a person. Other labels give ``None``.

    >>> [listed_labels(label) for label in ('["a", "b"]', "('a',)", "['a' 'b']", "[1 2]", "{a, b}", "a")]
    [['a', 'b'], ['a'], ['a', 'b'], ['1', '2'], ['a', 'b'], None]
    """
    if _BARE_INDICATOR.fullmatch(label):
        return re.findall("[01]", label)
    if _TAGS.fullmatch(label):
        return label[1:-1].split("><")
    if (marked := _marked_keys(label)) is not None:
        return marked
    if (found := _BRACKETED.fullmatch(label)) is None or number_in(label) is not None:
        return None
    items = _items(next(inner for inner in found.groups() if inner is not None))
    return None if items is None else [name for item in items if (name := class_name(item))]


def _marked_keys(label: str) -> list[str] | None:
    """The classes that a label such as ``{"bug": 1, "ui": 0}`` marks. Other labels give ``None``."""
    for parse in (json.loads, ast.literal_eval) if label.startswith("{") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            if isinstance(marks := parse(label), dict) and all(mark in (0, 1, None) for mark in marks.values()):
                return [class_name(str(name)) for name, mark in marks.items() if mark]
    return None


def _items(text: str) -> list[str] | None:
    """The items between a list's brackets, or ``None`` if they have brackets of their own."""
    with suppress(ValueError, RecursionError):
        values = json.loads(f"[{text}]")
        return list(map(str, values)) if all(isinstance(value, str | int | float) for value in values) else None
    if not _QUOTED.sub("", text).strip(", \n"):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in _QUOTED.findall(text)]
    if re.search(r"[][{}]", text):
        return None
    words = [word.removesuffix(".") for word in text.split()]
    is_array = "," not in text and all(number_in(word) is not None or word in ("True", "False") for word in words)
    return words if is_array else joined_labels(text, next((found for found in SEPARATORS if found in text), ","))


def joined_labels(label: str, separator: str) -> list[str]:
    """The labels in a cell such as ``bug, ui``, without any quotes around each."""
    return [name for part in label.split(separator) if (name := class_name(_unquoted(part.strip())))]


def _unquoted(label: str) -> str:
    return label[1:-1] if _QUOTED.fullmatch(label) else label


def is_indicator(items: Sequence[str]) -> bool:
    """Whether a list of labels looks like ``[0, 1, 0]``, which has a 0 or a 1 for every class."""
    return len(items) > 1 and {item.casefold() for item in items} <= _TRUTH_VALUES


class Classes:
    """A classifier's classes, by which labels are looked up. Errors go on from a row's place.

    A label that is not a class as it is written may be one in another case, spacing or Unicode form.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._by_name = {class_name(name): index for index, name in enumerate(names)}
        self._by_key = {class_key(name): index for index, name in reversed(list(enumerate(names)))}

    def is_respelt(self, name: str) -> bool:
        """Whether a name stands for a class that is spelt otherwise."""
        return class_name(name) not in self._by_name

    def has_all(self, names: Sequence[str]) -> bool:
        """Whether each name stands for a class."""
        return all(self._find(name) is not None for name in names)

    def index(self, name: str) -> int:
        """The position of the class that a name stands for."""
        index = self._find(name)
        if index is None:
            raise InputError(
                f"the label is {name!r}, which is not among the classes that training has: "
                f"{listing(map(repr, self._by_name))}. Mend or remove the row.{suggestion(name, self._by_name)}"
            )
        return index

    def one_name(self, label: str) -> str:
        """The name in a cell that has one class, which may be the only item of a list."""
        items = listed_labels(label) if self._find(label) is None else None
        if items is not None and len(items) != 1:
            raise InputError(
                f"the label is {label}, and the classifier takes one class for each row. Keep one, or train with "
                "data.multi_label set to true."
            )
        return label if items is None else items[0]

    def all_names(self, label: str) -> list[str]:
        """The names in a cell that may have any number of classes, as a list or joined."""
        if self._find(label) is not None:
            return [label]
        if (items := listed_labels(label)) is not None:
            # With the classes 0 and 1, the list [0, 1] names them both.
            if is_indicator(items) and len(items) == len(self.names) and (len(items) > 2 or not self.has_all(items)):
                return [name for name, item in zip(self.names, items, strict=True) if item.casefold() in ("1", "true")]
            return items
        return self._split(_unquoted(label), (*SEPARATORS, *WEAK_SEPARATORS))

    def _split(self, label: str, separators: Sequence[str]) -> list[str]:
        """Split a cell by each separator in turn, until its parts are classes. A part that is unknown stays whole."""
        if self._find(label) is not None:
            return [label]
        for position, separator in enumerate(separators):
            if separator in label:
                parts = joined_labels(label, separator)
                names = [name for part in parts for name in self._split(part, separators[position + 1 :])]
                if self.has_all(names):
                    return names
        sure = next((separator for separator in SEPARATORS if separator in label), None)
        return [label] if sure is None else joined_labels(label, sure)

    def _find(self, name: str) -> int | None:
        return self._by_name.get(class_name(name), self._by_key.get(class_key(name)))
