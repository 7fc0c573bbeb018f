"""Reading a table's column of labels, and spelling a new label as that column spells its own.

A *label* is a class name, a JSON list of class names, or a number, as text. A *cell* is what a record holds for it,
such as ``True``, ``"bug; ui"`` or ``[0, 1, 0]``. This module does not import torch.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any

from lightning_lora.datamodules.formatting.labels import (
    SEPARATORS,
    WEAK_SEPARATORS,
    Classes,
    label_text,
    parse_number,
)
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

_CellWriter = Callable[[Sequence[str]], Any]
"""A function that makes a cell from a row's class names."""

_SAMPLED_CELLS = 10
"""The number of different cells from which a column's way of writing several classes is inferred."""
_BRACKETS = (("", ""), ("[", "]"), ("(", ")"), ("{", "}"))
_OFF_AND_ON = ((0, 1), (0.0, 1.0), (False, True), ("0", "1"), ("0.", "1."))
_DIGITS = re.compile(r"\d[\d.,]*")


class LabelReader:
    """Reads labels into one form, so that two labels are equal exactly if they mean the same.

    Args:
        classes: The class names, or nothing if the labels are numbers.
        multi_label: Whether a row may have any number of classes.
    """

    def __init__(self, classes: Sequence[str], multi_label: bool) -> None:
        self.classes = Classes(classes)
        self.multi_label = multi_label
        self._names_of_text: dict[str, list[str] | None] = {}

    def read(self, text: str) -> str | None:
        """Return the label that a text stands for, or ``None`` if it stands for none."""
        if not self.classes.names:
            number = parse_number(text)
            return None if number is None else f"{number:.15g}"
        names = self.names(text)
        if names is None:
            return None
        if self.multi_label:
            return json.dumps(sorted(set(names), key=self.classes.index), ensure_ascii=False)
        return names[0]

    def names(self, text: str) -> list[str] | None:
        """Return the classes that a text names, in its own order, or ``None`` if it names anything else."""
        if text not in self._names_of_text:
            self._names_of_text[text] = self._find_names(text)
        return self._names_of_text[text]

    def _find_names(self, text: str) -> list[str] | None:
        with suppress(InputError):
            names = self.classes.all_names(text) if self.multi_label else [self.classes.one_name(text)]
            return [self.classes.names[self.classes.index(name)] for name in names]
        return None


class LabelColumn:
    """A table's column of labels.

    Attributes:
        texts: The text of each row's cell, indexed by the row's id.
    """

    def __init__(self, table: Table, column: str, reader: LabelReader) -> None:
        self._reader = reader
        self._column = column
        if not reader.classes.names:  # A workbook may display a score with fewer digits than it has.
            table = table.with_exact_numbers(column)
        self.texts: list[str] = []
        self._file_of_row: list[_FileCells] = []
        self._all_files = _FileCells(reader)
        records = table.records()
        for rows in table.part_rows():  # Each file of a source may have its own spellings.
            cells = _FileCells(reader)
            for _, record in zip(rows, records, strict=False):
                self.texts.append(self._text(record))
                self._file_of_row.append(cells)
                cells.add(record.get(column), self.texts[-1])
                self._all_files.add(record.get(column), self.texts[-1])

    def cell(self, row: int, label: str) -> Any:
        """Return the cell with which a row gets a label, spelled as the other rows of its file spell theirs."""
        file = self._file_of_row[row]
        if label in file.commonest:
            return file.commonest[label]
        if self._reader.multi_label:
            return file.cell_of_classes(label)
        if not self._reader.classes.names:
            return file.cell_of_number(label)
        return self._all_files.commonest.get(label, label)

    def _text(self, record: dict[str, Any]) -> str:
        with suppress(InputError):  # A row beyond data.max_rows may have a cell that is no label.
            return label_text(record, self._column)
        return ""


class _FileCells:
    """The different cells that a file has in its column of labels."""

    def __init__(self, reader: LabelReader) -> None:
        self._reader = reader
        self._counts = Counter[tuple[str, str]]()  # A key is a cell as JSON, and its text.

    def add(self, cell: Any, text: str) -> None:
        if text:
            self._counts[json.dumps(cell), text] += 1

    @cached_property
    def commonest(self) -> dict[str, Any]:
        """The commonest cell of each label, starting with the commonest of all."""
        cells: dict[str, Any] = {}
        for (cell, text), _ in self._counts.most_common():
            if (label := self._reader.read(text)) is not None:
                cells.setdefault(label, json.loads(cell))
        return cells

    def cell_of_number(self, label: str) -> str:
        """Return a number with the decimal mark, and any percent or currency sign, that the file's scores have."""
        examples = [cell for cell in self.commonest.values() if isinstance(cell, str)]
        example = next((cell for cell in examples if not cell.startswith(("-", "("))), "0")
        digits = f"{abs(float(label)) * (100 if '%' in example else 1):.12g}"
        if any(re.search(r",\d+\D*$", cell) for cell in examples):
            # A comma before exactly three digits could be a mark for thousands.
            digits = re.sub(r"(,\d{3})$", r"\g<1>0", digits.replace(".", ","))
        cell = ("-" if label.startswith("-") else "") + _DIGITS.sub(digits, example, count=1)
        return cell if self._reader.read(cell) == label else label

    def cell_of_classes(self, label: str) -> Any:
        """Return a cell with several classes, or none, in the file's own way of writing those."""
        names = json.loads(label)
        cells = (write(names) for write in self._writers)
        return next((cell for cell in cells if self._label_of_cell(cell) == label), label)

    @cached_property
    def _writers(self) -> list[_CellWriter]:
        """The ways of writing classes, starting with the one that reproduces most of the file's cells."""
        by_size = defaultdict[bool, list[tuple[list[str], str]]](list)
        for (cell, text), _ in self._counts.most_common():
            if (names := self._reader.names(text)) is not None:
                by_size[len(names) > 1].append((names, cell))
        sample = by_size[True][:_SAMPLED_CELLS] + by_size[False][:_SAMPLED_CELLS]

        def matches(write: _CellWriter) -> int:
            return sum(json.dumps(write(names)) == cell for names, cell in sample)

        return sorted(_cell_writers(self._reader.classes.names), key=matches, reverse=True)

    def _label_of_cell(self, cell: Any) -> str | None:
        text = label_text({"label": cell}, "label")
        return self._reader.read(text) if text else None


def _cell_writers(classes: Sequence[str]) -> Iterator[_CellWriter]:
    """Yield a function for each way of writing a row's classes that ``Classes.all_names`` reads."""
    item_makers: list[Callable[[Sequence[str]], list[Any]]] = [list, _numbered]
    item_makers += [partial(_indicator, classes, off_and_on) for off_and_on in _OFF_AND_ON]
    as_json = partial(json.dumps, ensure_ascii=False)
    quotings: list[Callable[[Any], str]] = [str, as_json, json.dumps, repr]
    separators = [
        ", ",
        *(form.format(mark) for mark in (*SEPARATORS, *WEAK_SEPARATORS) for form in ("{}", "{} ", " {} ")),
    ]
    for make_items, brackets, quote, separator in product(item_makers, _BRACKETS, quotings, separators):
        if not brackets[0] or separator in (", ", ",", " "):
            yield partial(_joined, make_items, brackets, quote, separator)
    yield partial(_joined, list, ("<", ">"), str, "><")
    yield from item_makers
    for off_and_on, quote in product(_OFF_AND_ON, quotings):
        yield partial(_indicator_dict, classes, off_and_on, quote)


def _numbered(names: Sequence[str]) -> list[Any]:
    return [int(name) if name.isdecimal() else name for name in names]


def _indicator(classes: Sequence[str], off_and_on: tuple[Any, Any], names: Sequence[str]) -> list[Any]:
    return [off_and_on[name in names] for name in classes]


def _indicator_dict(
    classes: Sequence[str], off_and_on: tuple[Any, Any], quote: Callable[[Any], str], names: Sequence[str]
) -> str:
    return quote(dict(zip(classes, _indicator(classes, off_and_on, names), strict=True)))


def _joined(
    make_items: Callable[[Sequence[str]], list[Any]],
    brackets: tuple[str, str],
    quote: Callable[[Any], str],
    separator: str,
    names: Sequence[str],
) -> str:
    return brackets[0] + separator.join(map(quote, make_items(names))) + brackets[1]
