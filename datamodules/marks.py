"""The marks with which data sets say that a message or a whole row is not to be trained."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from lightning_lora.datamodules.example import Turn
from lightning_lora.datamodules.readers import Table
from lightning_lora.errors import InputError

_MARKS = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "train", "training")
_RATINGS = ("label", "kto_tag")
"""In KTO's layouts, these say whether a reply is a good one. Elsewhere a label may mean anything."""

_SURE_COLUMNS = ("loss_weight", "loss_mask", "kto_tag")
"""These columns can only be marks. A column such as ``weight`` is one only if its values say so."""

_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
_SAMPLED_ROWS = 1000

MESSAGE_KEYS = (*_MARKS, *_RATINGS, "masked")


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
            marks.append(not mark if key == "masked" else mark)  # torchtune says which messages are not trained.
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
    return mark


def with_message_marks(turns: Sequence[Turn], marks: Sequence[Any], column: str) -> list[Turn]:
    """Apply a list that has a mark for each message of a conversation."""
    read = [read_mark(mark) for mark in marks]
    if len(read) != len(turns) or None in read:
        raise InputError(
            f"the column {column!r} has {str(marks)[:60]!r}, and the conversation has {len(turns)} messages. "
            "Give a 1 or a 0 for each message, or one for the whole row."
        )
    return [turn if is_trained else turn | {"weight": 0} for turn, is_trained in zip(turns, read, strict=True)]


def mark_columns(table: Table, unused: Sequence[str], response_column: str | None) -> list[str]:
    """Find the columns, among the ``unused`` ones, that say which rows are trained.

    Args:
        table: The rows, of which the first thousand are looked at.
        unused: The columns that have no other role.
        response_column: The column of responses or conversations, if there is one. Only those can be rated.
    """
    names = _MARKS if response_column is None else (*_MARKS, *_RATINGS)
    candidates = [name for name in names if name in unused]
    records = list(islice(table.records(), _SAMPLED_ROWS)) if candidates else []
    found = []
    for name in candidates:
        values = [record.get(name) for record in records if not _is_blank(record.get(name))]
        are_marks = all(read_mark(value) is not None for value in values)
        if name == "label" and are_marks and response_column not in ("completion", "messages"):
            _require_booleans(table, values)
        if name in _SURE_COLUMNS or (values and are_marks):
            found.append(name)
    return found


def _require_booleans(table: Table, labels: Sequence[Any]) -> None:
    """Labels such as 0 and 1 beside a response may be ratings of it, or two classes of rows."""
    others = [label for label in labels if str(label).strip().casefold() not in ("true", "false")]
    if others and not all(map(read_mark, labels)):
        raise InputError(
            f"{table.name} has a column 'label' with values such as {others[0]!r}, and it is not clear whether they "
            "say which responses are good. If they do, rename the column to loss_mask, and only the good ones will "
            "be trained. If they are classes of rows, set data.group_column to label."
        )


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
