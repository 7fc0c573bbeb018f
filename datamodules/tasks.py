"""Telling from a column of labels what a classifier is to predict: a number, one class, or any number of classes.

Where the labels could mean either, the error says so and names the option that decides.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lightning_lora.datamodules.example import fault_in
from lightning_lora.datamodules.labels import SEPARATORS, is_indicator, joined_labels, listed_labels, number_in
from lightning_lora.datamodules.layouts import label_text
from lightning_lora.datamodules.readers import Table
from lightning_lora.datamodules.surveys import label_counts
from lightning_lora.errors import InputError, listing
from lightning_lora.text_model import class_key, class_name

MOST_CLASSES = 100_000

_MISSING = {"n/a", "na", "n.a.", "nan", "none", "null", "nil", "-", "--", "\u2013", "\u2014", "?", ".", "#n/a", "<na>"}
_SCORE_COLUMN = re.compile(r"score|rating|price|similarity")
_QUANTITY = re.compile(r"[^\w\s]{0,2}\s?\d[\d.,\s]*(\s[^\d\s]{1,3}|[^\w\s])?")
_TWO_NUMBERS = re.compile(r"-?\d+,\d+")
_SURE_DECIMAL = re.compile(r"-\d+,\d+|\d+,0\d+|(\d+),\1")
"""These cannot be two numbered classes."""
_FEW_CLASSES = 11
"""A scale from 0 to 10 still counts as classes."""


class Task(NamedTuple):
    """``classes`` is ``None`` for regression."""

    classes: list[str] | None
    multi_label: bool = False


def find_task(
    columns: Sequence[tuple[Table, str]], regression: bool | None, multi_label: bool | None, of_head: list[str]
) -> Task:
    """Find what these columns of labels ask for, as far as the options leave that open.

    Args:
        columns: Tables, each with its column of labels. Errors name the first.
        regression: The user's choice, or ``None``.
        multi_label: The user's choice, or ``None``.
        of_head: The classes of the base's own head. They keep their order if the tables have no others.
    """
    if regression:
        return Task(None)
    table, column = columns[0]
    counts = _counts(columns)
    # A workbook may show 3.4 as 3 and 1000 as 1,000, so its exact numbers decide.
    exact_counts = _counts([(table.with_numbers(column), column) for table, column in columns])
    labels = counts if _are_unrounded_percentages(counts, exact_counts) else exact_counts
    declared = table.class_names.get(column)
    may_be_numbers = regression is None and not multi_label and declared is None
    if may_be_numbers and _are_scores(table, column, labels, has_one_output=len(of_head) == 1):
        return Task(None)

    are_declared = declared is not None and set(counts) <= set(declared)
    are_formatted_numbers = counts != exact_counts and all(number_in(label) is not None for label in exact_counts)
    if are_declared or are_formatted_numbers:
        cells, is_multi = {label: [label] for label in counts}, bool(multi_label)
    else:
        cells, is_multi = _split_cells(table, column, counts, multi_label)
    classes = _in_order_of_head(declared or _classes(cells, counts), of_head)
    if not 2 <= len(classes) <= MOST_CLASSES:
        count = "fewer than 2" if len(classes) < 2 else f"more than {MOST_CLASSES:,}"
        raise InputError(
            f"{table.name} has {count} classes in the column {column!r}: {listing(map(repr, classes)) or 'none'}. "
            "Name another data.label_column, or all the classes in model.labels, or set data.regression for numbers."
        )
    return Task(classes, is_multi)


def _counts(columns: Sequence[tuple[Table, str]]) -> Counter[str]:
    counts = Counter[str]()
    for table, column in columns:
        counts.update(label_counts(table, column))
    return counts


def _are_unrounded_percentages(shown: Collection[str], exact: Collection[str]) -> bool:
    """Whether a workbook shows its numbers as percentages with all their digits, which may then be classes."""

    def values(labels: Collection[str]) -> set[float]:
        return {round(number, 9) for label in labels if (number := number_in(label)) is not None}

    return any("%" in label for label in shown) and values(shown) == values(exact)


def _are_scores(table: Table, column: str, labels: Mapping[str, int], has_one_output: bool) -> bool:
    """Whether the labels are numbers to predict. Any label among scores that is none is refused later, by its line."""
    numbers = {label: number for label in labels if (number := number_in(label)) is not None}
    missing = [label for label in labels if label.casefold() in _MISSING]
    words = len(labels) - len(numbers) - len(missing)
    is_score_column = bool(_SCORE_COLUMN.search(column))
    has = f"{table.name} has labels such as {listing(map(repr, list(labels)[:3]))} in the column {column!r}"
    choose = "Set data.regression to true if they are numbers to predict, or to false if they are classes."

    if pairs := [label for label in labels if _TWO_NUMBERS.fullmatch(label)]:
        if any(label.count(",") > 1 and label not in numbers for label in labels) or words > len(numbers) + len(pairs):
            return False
        if is_score_column or has_one_output or any(map(_SURE_DECIMAL.fullmatch, pairs)):
            return True
        raise InputError(
            f"{table.name} has labels such as {pairs[0]!r} in the column {column!r}, which may be a number or two "
            "classes. Set data.regression to true for numbers, or data.multi_label to true for classes."
        )
    if not numbers or words > len(numbers):
        if len(labels) > 2 * _FEW_CLASSES and all(map(_QUANTITY.fullmatch, labels.keys() - missing)):
            raise InputError(f"{has}, which look like amounts. Write them as bare numbers. {choose}")
        return False
    is_fractional = any(not number.is_integer() for label, number in numbers.items() if "%" not in label)
    if is_fractional or (has_one_output and not words):
        return True
    if any("%" in label for label in numbers):
        return is_score_column or len(numbers) > _FEW_CLASSES

    values = set(numbers.values())
    is_sparse = len(values) > 2 * _FEW_CLASSES and max(values) - min(values) > 4 * len(values)
    if is_sparse or (is_score_column and len(values) > _FEW_CLASSES):
        raise InputError(f"{has}, and {len(values):,} different ones. {choose}")
    if missing and not words:
        _refuse_missing(table, column, missing)
    return False


def _refuse_missing(table: Table, column: str, missing: list[str]) -> None:
    for row, record in enumerate(table.records()):
        if (label := label_text(record, column)) in missing:
            problem = (
                f"the label is {label!r}, and the others are numbers. Leave it blank if the row has no label. If it "
                "is a class, set data.regression to false."
            )
            raise fault_in(table, row, InputError(problem))


def _split_cells(
    table: Table, column: str, labels: Mapping[str, int], multi_label: bool | None
) -> tuple[dict[str, list[str]], bool]:
    """The names in each different cell, and whether a row may have several."""
    lists = {label: items for label in labels if (items := listed_labels(label)) is not None}
    lengths = {len(items) for items in lists.values()}
    if len(lengths) == 1 and all(map(is_indicator, lists.values())):
        return {label: [str(index) for index in range(len(items))] for label, items in lists.items()}, True
    if multi_label is None and lengths - {1}:
        multi_label = True

    others = [label for label in labels if label not in lists]
    separator = next((found for found in SEPARATORS if any(found in label for label in others)), None)
    if separator is not None and multi_label is not False:
        joined = {label: joined_labels(label, separator) for label in others}
        if multi_label or _are_joined(table, column, joined):
            return lists | joined, True
    return lists | {label: [class_name(label)] for label in others}, bool(multi_label)


def _are_joined(table: Table, column: str, cells: Mapping[str, list[str]]) -> bool:
    """Whether cells such as ``bug,ui`` have several labels, rather than one such as ``Food, Drink``.

    They have if most of their parts also occur alone or in another position. They have not if no part occurs twice.
    """
    different = {tuple(map(class_key, names)) for names in cells.values()}
    places = defaultdict[str, list[int | None]](list)
    for names in different:
        for position, name in enumerate(names):
            places[name].append(position if len(names) > 1 else None)
    parts = {name for names in different if len(names) > 1 for name in names}
    if all(len(places[name]) == 1 for name in parts):
        return False
    if 2 * sum(len(set(places[name])) > 1 for name in parts) > len(parts):
        return True
    examples = listing(map(repr, [label for label, names in cells.items() if len(names) > 1][:3]))
    raise InputError(
        f"{table.name} has labels such as {examples} in the column {column!r}, and it is not clear whether each is "
        "one class or several. Set data.multi_label to true if a row can have several classes, or else to false."
    )


def _classes(cells: Mapping[str, list[str]], counts: Mapping[str, int]) -> list[str]:
    """The classes in order, by value if all are numbers. Each has the commonest of its spellings."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label, names in cells.items():
        for name in names:
            spellings[class_key(name)][name] += counts[label]
    classes = [max(found, key=lambda name: (found[name], name)) for found in spellings.values()]
    numbers = {name: number for name in classes if (number := number_in(name)) is not None}
    return sorted(classes, key=lambda name: (numbers[name] if len(numbers) == len(classes) else 0, name))


def _in_order_of_head(classes: Sequence[str], of_head: list[str]) -> list[str]:
    """The head's classes, in the rows' spelling, if the rows have no others."""
    own = {class_key(name): name for name in classes}
    keys = [class_key(name) for name in of_head]
    if len(of_head) < 2 or not own.keys() <= set(keys):
        return list(classes)
    if len(set(keys)) < len(keys):  # The head tells classes apart by their case.
        return of_head
    return [own.get(key, name) for key, name in zip(keys, of_head, strict=True)]
