"""The marks with which data sets say that a message or a whole row is not to be trained."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any

from lightning_lora.datamodules.formatting.example import Turn
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

_MARKS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "masked",
)
_RATINGS = ("label", "kto_tag")
"""In KTO's layouts, these say whether a reply is a good one. Elsewhere a label may mean anything."""

_SURE_COLUMNS = ("loss_weight", "loss_mask", "kto_tag")
"""These columns can only be marks. A column such as ``weight`` is one only if its values say so."""

_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
_NUMBER = re.compile(r"-?[\d.]+")
_SAMPLED_CELLS = 1000

MESSAGE_KEYS = (*_MARKS, *_RATINGS)


def read_mark(value: Any) -> bool | None:
    """Whether a mark's value means that something is trained, or ``None`` if it is no mark.

    >>> [read_mark(value) for value in (0, "FALSE", 1.0, 0.5)]
    [False, False, True, None]
    """
    text = str(value).strip().casefold()
    return _WORDS.get(text, _NUMBERS.get(text))


def message_mark(message: Mapping[str, Any]) -> bool | None:
    """Whether a message is marked as trained, or ``None`` if it has no mark. Any mark against it decides.

    Errors go on from the message's place.
    """
    marks = []
    for key in MESSAGE_KEYS:
        if key not in message:
            continue
        mark = read_mark(message[key])
        if mark is None and key != "label":
            raise InputError(f"has the {key} {message[key]!r:.60}. Give 1 or 0, or true or false.")
        if mark is not None:
            marks.append(_is_trained(key, mark))
    return all(marks) if marks else None


def row_mark(record: Mapping[str, Any], column: str) -> bool:
    """Whether a row's cell in a column of marks lets it be trained. A blank cell does."""
    value = record.get(column)
    if _is_blank(value):
        return True
    mark = read_mark(value)
    if mark is None:
        raise InputError(
            f"the column {column!r} has {str(value)[:60]!r}. It says which rows are trained, so give 1 or 0, or true "
            "or false. If it means something else, rename it."
        )
    return _is_trained(column, mark)


def with_message_marks(turns: Sequence[Turn], marks: Sequence[Any], column: str) -> list[Turn]:
    """Apply a list that has a mark for each message of a conversation."""
    read = [read_mark(mark) for mark in marks]
    if len(read) != len(turns) or None in read:
        raise InputError(
            f"the column {column!r} has {str(marks)[:60]!r}, and the conversation has {len(turns)} messages. "
            "Give a 1 or a 0 for each message, or one for the whole row."
        )
    are_trained = [_is_trained(column, bool(mark)) for mark in read]
    return [turn if is_trained else turn | {"weight": 0} for turn, is_trained in zip(turns, are_trained, strict=True)]


def mark_columns(table: Table, unused: Sequence[str], response_column: str | None) -> list[str]:
    """Find the columns, among the ``unused`` ones, that say which rows are trained.

    Args:
        table: The rows, of which the first thousand that have a value in a column are looked at.
        unused: The columns that have no other role.
        response_column: The column of responses or conversations, if there is one. Only those can be rated.
    """
    names = _MARKS if response_column is None else (*_MARKS, *_RATINGS)
    found = []
    for name in [name for name in names if name in unused]:
        cells = (record.get(name) for record in table.records())
        values = [item for cell in islice(filterfalse(_is_blank, cells), _SAMPLED_CELLS) for item in _items(cell)]
        if name in _SURE_COLUMNS or (_are_ratings(values) if name == "label" else _are_marks(values)):
            if name == "label" and response_column not in ("completion", "messages"):
                _require_booleans(table, values)
            found.append(name)
    return found


def listed_marks(cell: Any) -> list[Any] | None:
    """The marks in a cell that has one for each message, as a list or as that list in JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell.casefold())
    return cell if isinstance(cell, list) else None


def _is_trained(name: str, mark: bool) -> bool:
    """torchtune's ``masked`` says what is not trained."""
    return not mark if name == "masked" else mark


def _items(cell: Any) -> list[Any]:
    return listed_marks(cell) or [cell]


def _are_marks(values: Sequence[Any]) -> bool:
    """A column that turns rows off is one of marks even with odd values, which are then refused by line."""
    marks = [read_mark(value) for value in values]
    are_numbers = all(_NUMBER.fullmatch(str(value).strip()) for value in values)
    is_mostly_marks = 2 * marks.count(None) < len(marks)
    return bool(marks) and (None not in marks or (False in marks and (are_numbers or is_mostly_marks)))


def _are_ratings(labels: Sequence[Any]) -> bool:
    """Labels that number three or more classes are no ratings."""
    texts = {str(label).strip().casefold() for label in labels}
    is_binary = all(read_mark(text) is not None or text == "-1" for text in texts)
    return bool(texts) and (is_binary or ("false" in texts and _are_marks(labels)))


def _require_booleans(table: Table, labels: Sequence[Any]) -> None:
    """Labels such as 0 and 1 beside a response may be ratings of it, or two classes of rows."""
    others = [label for label in labels if str(label).strip().casefold() not in ("true", "false")]
    if len(others) == len(labels) and not all(map(read_mark, labels)):
        raise InputError(
            f"{table.name} has a column 'label' with values such as {others[0]!r}, and it is not clear whether they "
            "say which responses are good. If they do, rename the column to loss_mask, and only the good ones will "
            "be trained. If they are classes of rows, set data.group_column to label."
        )


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
