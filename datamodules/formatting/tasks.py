"""Telling from a column of labels what a classifier is to predict: a number, one class, or any number of classes.

Where the labels could mean either, the error says so and names the option that decides.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lightning_lora.core.class_names import class_key, class_name
from lightning_lora.core.text import listing
from lightning_lora.datamodules.formatting.example import error_in_row
from lightning_lora.datamodules.formatting.labels import (
    CURRENCY,
    SEPARATORS,
    WEAK_SEPARATORS,
    is_indicator,
    label_text,
    parse_label_list,
    parse_number,
    split_labels,
)
from lightning_lora.datamodules.formatting.table_scans import label_counts
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

MAX_CLASSES = 100_000

# This matches what people write for a missing value, such as N/A, a dash, a question mark or TBD.
_MISSING = re.compile(
    r"#?n[/.]?a\.?|<na>|nan|none|null|nil|[-\u2013\u2014?.]+|tb[acd]|unknown|missing|pending|unrated|"
    r"not (available|applicable|rated|scored)",
    re.IGNORECASE,
)
_MISSING_MARKERS = ("<NA>", "#N/A", "\\N")
"""What programs write for a missing value. Others, such as ``nan`` and ``None``, may be the names of classes."""
_SCORE_COLUMN = re.compile(r"score|rating|price|similarity")
# A quantity is a number with a short prefix or suffix, as in ~1,200 kg.
_QUANTITY = re.compile(r"[^\w\s]{0,2}\s?\d[\d.,\s]*(\s[^\d\s]{1,3}|[^\w\s])?")
# This matches USD 4.5, 4.5 stars and 4.5 out of 5. The unit is captured without a plural s.
_NUMBER_AND_UNIT = re.compile(
    r"(?P<currency>[A-Z]{3} |)-?\d+(?P<decimals>[.,]\d+)?\s?(?P<unit>[^\d.,%]{0,12}?|(?:/|out of)\s?\d+)s?"
)
_TWO_NUMBERS = re.compile(r"-?\d+,\d+")
_SURE_DECIMAL = re.compile(r"-\d+,\d+|\d+,0\d+|(\d+),\1")
"""Matches a number with a decimal comma that cannot be two numbered classes, as -1,5 and 3,05 and 2,2 cannot."""
_FEW_CLASSES = 11
"""The most different whole numbers that are surely classes: a scale from 0 to 10."""


Cells = dict[str, list[str]]
"""Maps each different text in the label column to the class names in it."""


class Task(NamedTuple):
    """What a classifier predicts.

    Attributes:
        classes: The class names in the order of the logits, or ``None`` for regression.
        multi_label: Whether a row may have any number of classes.
    """

    classes: list[str] | None
    multi_label: bool = False


def find_task(
    columns: Sequence[tuple[Table, str]], regression: bool | None, multi_label: bool | None, head_classes: list[str]
) -> Task:
    """Infer the task from columns of labels, as far as the options leave it open.

    Args:
        columns: Tables, each with its column of labels. Error messages name the first.
        regression: The value of ``data.regression``, or ``None`` if it is open.
        multi_label: The value of ``data.multi_label``, or ``None`` if it is open.
        head_classes: The classes of the base model's head. They keep their order if the tables have no others.
    """
    if regression:
        return Task(classes=None)
    table, column = columns[0]
    counts = _count_labels(columns)
    # An Excel workbook may show 3.4 as 3 and 1000 as 1,000, so its exact numbers decide.
    exact_counts = _count_labels([(table.with_exact_numbers(column), column) for table, column in columns])
    labels = counts if _are_unrounded_percentages(counts, exact_counts) else exact_counts
    declared = table.class_names.get(column)  # A Hugging Face data set may list its classes in a ClassLabel.
    may_be_numbers = regression is None and not multi_label and declared is None
    if may_be_numbers and _are_scores(table, column, labels, has_one_output=len(head_classes) == 1):
        return Task(classes=None)

    are_declared = declared is not None and set(counts) <= set(declared)
    are_formatted_numbers = counts != exact_counts and all(parse_number(label) is not None for label in exact_counts)
    if (
        not are_declared
        and regression is None
        and (markers := [label for label in counts if label in _MISSING_MARKERS])
    ):
        _refuse_missing(table, column, markers, "which programs write for a missing value")
    if are_declared or are_formatted_numbers:
        cells = {label: [label] for label in counts}
        is_multi = bool(multi_label)
    else:
        cells, is_multi = _split_cells(table, column, counts, multi_label)
    classes = _in_order_of_head(declared or _sorted_classes(cells, counts), head_classes)
    if not 2 <= len(classes) <= MAX_CLASSES:
        count = "fewer than 2" if len(classes) < 2 else f"more than {MAX_CLASSES:,}"
        raise InputError(
            f"{table.name} has {count} classes in the column {column!r}: {listing(map(repr, classes)) or 'none'}. "
            "Name another data.label_column, or all the classes in model.labels, or set data.regression for numbers."
        )
    return Task(classes, is_multi)


def _count_labels(columns: Sequence[tuple[Table, str]]) -> Counter[str]:
    counts = Counter[str]()
    for table, column in columns:
        counts.update(label_counts(table, column))
    return counts


def _are_unrounded_percentages(shown: Collection[str], exact: Collection[str]) -> bool:
    """Return whether a workbook displays its numbers as percentages with all their digits, which may be classes."""

    def values(labels: Collection[str]) -> set[float]:
        return {round(number, 9) for label in labels if (number := parse_number(label)) is not None}

    return any("%" in label for label in shown) and values(shown) == values(exact)


def _are_scores(table: Table, column: str, labels: Mapping[str, int], has_one_output: bool) -> bool:
    """Return whether the labels are numbers to predict. A label among them that is no number is refused later."""
    numbers = {label: number for label in labels if (number := parse_number(label)) is not None}
    missing = [label for label in labels if _MISSING.fullmatch(label)]
    word_count = len(labels) - len(numbers) - len(missing)
    is_score_column = bool(_SCORE_COLUMN.search(column))
    description = f"{table.name} has labels such as {listing(map(repr, list(labels)[:3]))} in the column {column!r}"
    advice = "Set data.regression to true if they are numbers to predict, or to false if they are classes."

    if pairs := [label for label in labels if _TWO_NUMBERS.fullmatch(label)]:
        # A label such as 1,2 is either a decimal or two numbered classes. The other labels may tell which.
        has_longer_list = any(label.count(",") > 1 and label not in numbers for label in labels)
        are_most_words = word_count > len(numbers) + len(pairs)
        if has_longer_list or are_most_words:
            return False
        if is_score_column or has_one_output or any(map(_SURE_DECIMAL.fullmatch, pairs)):
            return True
        raise InputError(
            f"{table.name} has labels such as {pairs[0]!r} in the column {column!r}, which may be a number or two "
            "classes. Set data.regression to true for numbers, or data.multi_label to true for classes."
        )
    currency_signs = {found[1] for label in numbers if (found := CURRENCY.search(label))}
    if len(currency_signs) > 1:
        raise InputError(f"{description}, in several currencies. Convert them to one. {advice}")
    are_most_rows_numbers = 2 * sum(labels[label] for label in numbers) > sum(labels.values())
    if not numbers or (word_count > len(numbers) and not are_most_rows_numbers):
        if _are_amounts(labels.keys() - missing):
            raise InputError(f"{description}, which look like amounts. Write them as bare numbers. {advice}")
        return False
    is_fractional = any(not number.is_integer() for label, number in numbers.items() if "%" not in label)
    if is_fractional or (has_one_output and not word_count):
        return True
    if any("%" in label for label in numbers) and (is_score_column or len(numbers) > _FEW_CLASSES):
        return True

    values = set(numbers.values())
    # Numbered classes lie close together, so many whole numbers with wide gaps between them may be measurements.
    is_sparse = len(values) > 2 * _FEW_CLASSES and max(values) - min(values) > 4 * len(values)
    if is_sparse or (is_score_column and len(values) > _FEW_CLASSES):
        raise InputError(f"{description}, and {len(values):,} different ones. {advice}")
    if missing and not word_count:
        _refuse_missing(table, column, missing, "and the others are numbers")
    return False


def _are_amounts(labels: Collection[str]) -> bool:
    """Return whether the labels are many quantities, or decimals with one unit, such as ``4.5 stars``."""
    if len(labels) > 2 * _FEW_CLASSES and all(map(_QUANTITY.fullmatch, labels)):
        return True
    amounts = [found for label in labels if (found := _NUMBER_AND_UNIT.fullmatch(label))]
    units = {(found["currency"], found["unit"]) for found in amounts}
    return len(amounts) == len(labels) and len(units) == 1 and any(found["decimals"] for found in amounts)


def _refuse_missing(table: Table, column: str, missing: list[str], reason: str) -> None:
    """Raise ``InputError`` at the first row whose label is one of the markers of a ``missing`` value."""
    for row, record in enumerate(table.records()):
        if (label := label_text(record, column)) in missing:
            problem = (
                f"the label is {label!r}, {reason}. Leave it blank if the row has no label. If it "
                "is a class, set data.regression to false."
            )
            raise error_in_row(table, row, InputError(problem))


def _split_cells(table: Table, column: str, labels: Mapping[str, int], multi_label: bool | None) -> tuple[Cells, bool]:
    """Return the class names in each different cell, and whether a row may have several."""
    lists = {label: items for label in labels if (items := parse_label_list(label)) is not None}
    lengths = {len(items) for items in lists.values()}
    if len(lengths) == 1 and all(map(is_indicator, lists.values())):
        # Two classes need other names than 0 and 1, or [0, 1] would name them both.
        names = ["class 0", "class 1"] if lengths == {2} else list(map(str, range(max(lengths))))
        return dict.fromkeys(lists, names), True
    if multi_label is None and any(length != 1 for length in lengths):
        _refuse_lists_of_scores(table, column, lists)
        multi_label = True

    others = {label: [class_name(label)] for label in labels if label not in lists}
    if multi_label is not False and (joined := _split_joined_cells(table, column, others, bool(multi_label))):
        return lists | joined, True
    if not multi_label:  # The brackets of a class such as [SPAM] are part of its name.
        lists |= {label: [label] for label, items in lists.items() if _is_bare_word(label, items)}
    return lists | others, bool(multi_label)


def _is_bare_word(label: str, items: list[str]) -> bool:
    """Return whether a label is one unquoted word or phrase in brackets, such as ``[SPAM]``."""
    return items == [label[1:-1].strip()] and parse_number(items[0]) is None


def _refuse_lists_of_scores(table: Table, column: str, lists: Cells) -> None:
    numbers = [parse_number(item) for items in lists.values() for item in items]
    is_one_length = len({len(items) for items in lists.values()}) == 1
    if is_one_length and None not in numbers and any(number % 1 for number in numbers if number):
        raise InputError(
            f"{table.name} has labels such as {next(iter(lists))} in the column {column!r}, which look like several "
            "scores or probabilities. Give each row its classes, or one number. If these numbers are the names of "
            "classes, set data.multi_label to true."
        )


def _split_joined_cells(table: Table, column: str, unsplit: Cells, is_multi_label: bool) -> Cells | None:
    """Return the names in each cell if some cells join several, and else ``None``. A file may mix separators."""
    cells = unsplit
    for separator in (*SEPARATORS, *WEAK_SEPARATORS):
        if not any(separator in name for names in cells.values() for name in names):
            continue
        parts = {name: split_labels(name, separator) for names in cells.values() for name in names}
        is_sure = separator in SEPARATORS
        are_joined = _are_joined(parts) if is_sure else _are_weakly_joined(parts)
        # `cells is unsplit` holds until some separator has been accepted. Only the first may be in doubt.
        if cells is unsplit and is_multi_label:
            are_joined = is_sure or are_joined is not False
        if cells is unsplit and are_joined is None:
            examples = listing(map(repr, [name for name, found in parts.items() if len(found) > 1][:3]))
            raise InputError(
                f"{table.name} has labels such as {examples} in the column {column!r}, and it is not clear whether "
                "each is one class or several. Set data.multi_label to true if a row can have several classes, or "
                "else to false."
            )
        if are_joined:
            cells = {label: [part for name in names for part in parts[name]] for label, names in cells.items()}
    return None if cells is unsplit else cells


def _are_joined(cells: Cells) -> bool | None:
    """Return whether cells such as ``bug,ui`` hold several labels, and not one such as ``Food, Drink``.

    The result is true if most of their parts also occur alone or in another position, false if no part occurs twice,
    and ``None`` if it is not clear.
    """
    compounds, positions = _compounds_and_positions(cells)
    parts = {name for names in compounds for name in names}
    if all(len(positions[name]) == 1 for name in parts):
        return False
    movable = sum(len(set(positions[name])) > 1 for name in parts)
    return True if 2 * movable > len(parts) else None


def _are_weakly_joined(cells: Cells) -> bool | None:
    """Return whether cells such as ``bug/ui`` hold several labels. This needs more evidence: ``very good`` is one.

    The result is false unless, in most of these cells, every part also occurs alone or in another position. It is
    then true if some parts come in two orders and some part stands alone, and otherwise ``None``, for not clear.
    """
    compounds, positions = _compounds_and_positions(cells)
    recombined = [names for names in compounds if all(len(set(positions[name])) > 1 for name in names)]
    if 2 * len(recombined) <= len(compounds):
        return False
    has_two_orders = len(set(map(frozenset, recombined))) < len(recombined)
    has_part_alone = any(None in positions[name] for names in recombined for name in names)
    return True if has_two_orders and has_part_alone else None


def _compounds_and_positions(cells: Cells) -> tuple[list[tuple[str, ...]], dict[str, list[int | None]]]:
    """Return the distinct cells that have several parts, and the positions at which each part occurs in a cell.

    A part that fills a cell alone has the position ``None`` there.
    """
    different = {tuple(map(class_key, names)) for names in cells.values()}
    positions = defaultdict[str, list[int | None]](list)
    for names in different:
        for position, name in enumerate(names):
            positions[name].append(position if len(names) > 1 else None)
    return [names for names in different if len(names) > 1], positions


def _sorted_classes(cells: Mapping[str, list[str]], counts: Mapping[str, int]) -> list[str]:
    """Return the classes in their commonest spellings, sorted by value if all are numbers, and else by name."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label, names in cells.items():
        for name in names:
            spellings[class_key(name)][name] += counts[label]
    # Among equally common spellings, one in ASCII wins.
    classes = [max(found, key=lambda name: (found[name], name.isascii(), name)) for found in spellings.values()]
    numbers = {name: number for name in classes if (number := parse_number(name)) is not None}
    if len(numbers) == len(classes):
        return sorted(classes, key=lambda name: (numbers[name], name))
    return sorted(classes)


def _in_order_of_head(classes: Sequence[str], head_classes: list[str]) -> list[str]:
    """Return the classes in the order of the base model's head, so that its weights can be reused.

    If the head has all of ``classes``, the result is the head's classes, spelt as in the rows where possible. Otherwise
    ``classes`` is returned as it is.
    """
    spelling_of_key = {class_key(name): name for name in classes}
    keys = [class_key(name) for name in head_classes]
    if len(head_classes) < 2 or not spelling_of_key.keys() <= set(keys):
        return list(classes)
    if len(set(keys)) < len(keys):  # The head tells classes apart by their case.
        return head_classes
    return [spelling_of_key.get(key, name) for key, name in zip(keys, head_classes, strict=True)]
