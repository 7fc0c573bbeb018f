"""Reading a label as a number, as one of a classifier's classes, or as several of them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from lightning_lora.datamodules.messages import decoded
from lightning_lora.errors import InputError, listing, suggestion
from lightning_lora.text_model import class_key, class_name

SEPARATORS = ("|", ";", "\n", ",")
"""What may join several labels in one cell, the surest first."""

_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s?(%?)")
# 1,234 could be a thousand or one, so it is neither.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s?%?")
_THOUSANDS = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")
_SPACED_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?:[ '\u2019]\d{3})+[.,]\d+")
# Accounts write a negative amount as (2.75) or 2.75-. Whole numbers are left alone, since (1) or 1- can name a class.
_NEGATIVE_AMOUNT = re.compile(r"\((\d[\d,]*[.,]\d+%?)\)|(\d[\d,]*[.,]\d+)-")
# The minus sign, no-break spaces, and the full-width signs of East Asian keyboards. Python reads their digits itself.
_PLAIN_CHARACTERS = str.maketrans("\u2212\u00a0\u202f\uff0d\uff0b\uff0e\uff05", "-  -+.%")
_LARGEST_FLOAT32 = 3.4e38


def number_in(label: str) -> float | None:
    """The number that a label stands for, if it clearly stands for one.

    >>> [number_in(label) for label in ("-1.5", "20%", "2,25", "1,234.5", "(2.75)", "1,234", "N/A")]
    [-1.5, 0.2, 2.25, 1234.5, -2.75, None, None]
    """
    label = label.translate(_PLAIN_CHARACTERS)
    if negative := _NEGATIVE_AMOUNT.fullmatch(label):
        label = f"-{negative[1] or negative[2]}"
    if _SPACED_THOUSANDS.fullmatch(label):
        label = re.sub(r"[ '\u2019]", "", label).replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(label):
        label = label.replace(",", ".")
    elif _THOUSANDS.fullmatch(label):
        label = label.replace(",", "")
    if (found := _NUMBER.fullmatch(label)) is None:
        return None
    number = float(found[1]) / (100 if found[2] else 1)
    return number if abs(number) < _LARGEST_FLOAT32 else None


def listed_labels(label: str) -> list[str] | None:
    """The items of a label that is written as a list, such as ``['bug', 'ui']``. Other labels give ``None``."""
    if label.startswith("[") and label.endswith("]"):
        with suppress(InputError):
            items = decoded(label)
            if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
                return [name for item in items if (name := class_name(str(item)))]
    return None


def joined_labels(label: str, separator: str) -> list[str]:
    """The labels in a cell such as ``bug, ui``."""
    return [name for part in label.split(separator) if (name := class_name(part))]


def is_indicator(items: Sequence[str]) -> bool:
    """Whether a list of labels looks like ``[0, 1, 0]``, which has a 0 or a 1 for every class."""
    return len(items) > 2 and {item.casefold() for item in items} <= {"0", "1", "false", "true"}


class Classes:
    """A classifier's classes, by which labels are looked up. Errors go on from a row's place.

    A label that is not a class as it is written may be one in another case or in another Unicode form.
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
            if is_indicator(items) and len(items) == len(self.names):
                return [name for name, item in zip(self.names, items, strict=True) if item.casefold() in ("1", "true")]
            return items
        splits = [joined_labels(label, separator) for separator in SEPARATORS if separator in label]
        return next(filter(self.has_all, splits), splits[0] if splits else [label])

    def _find(self, name: str) -> int | None:
        return self._by_name.get(class_name(name), self._by_key.get(class_key(name)))
