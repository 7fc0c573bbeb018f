"""Loss masks: the keys and columns with which a data set says that a message or a whole row is not to be trained."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any

from lightning_lora.datamodules.formatting.example import Turn
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

_MASK_NAMES = (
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
_RATING_NAMES = ("label", "kto_tag")
"""In data sets for Kahneman-Tversky Optimization (KTO), these keys say whether a reply is a good one.

Elsewhere a label may mean anything.
"""

_UNAMBIGUOUS_COLUMNS = ("loss_weight", "loss_mask", "kto_tag")
"""These columns are always loss masks. A column such as ``weight`` is one only if its values look like masks."""

_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
_NUMBER = re.compile(r"-?[\d.]+")
_SAMPLED_CELLS = 1000

MESSAGE_MASK_KEYS = (*_MASK_NAMES, *_RATING_NAMES)


def parse_mask(value: Any) -> bool | None:
    """Return the truth value of a loss mask, or ``None`` if the value is not one.

    >>> [parse_mask(value) for value in (0, "FALSE", 1.0, 0.5)]
    [False, False, True, None]
    """
    text = str(value).strip().casefold()
    return _WORDS.get(text, _NUMBERS.get(text))


def message_mask(message: Mapping[str, Any]) -> bool | None:
    """Return whether a message's masks let it be trained, or ``None`` if it has none. One mask that says no decides."""
    masks = []
    for key in MESSAGE_MASK_KEYS:
        if key not in message:
            continue
        mask = parse_mask(message[key])
        if mask is None and key != "label":  # A label that is no truth value means something else, and is ignored.
            raise InputError(f"has the {key} {message[key]!r:.60}. Give 1 or 0, or true or false.")
        if mask is not None:
            masks.append(_is_trained(key, mask))
    return all(masks) if masks else None


def row_mask(record: Mapping[str, Any], column: str) -> bool:
    """Return whether a row's cell in a mask column lets the row be trained. A blank cell does."""
    value = record.get(column)
    if _is_blank(value):
        return True
    mask = parse_mask(value)
    if mask is None:
        raise InputError(
            f"the column {column!r} has {str(value)[:60]!r}. It says which rows are trained, so give 1 or 0, or true "
            "or false. If it means something else, rename it."
        )
    return _is_trained(column, mask)


def apply_message_masks(turns: Sequence[Turn], masks: Sequence[Any], column: str) -> list[Turn]:
    """Return the turns with a ``weight`` of 0 wherever a list with one mask for each message turns them off."""
    parsed = [parse_mask(mask) for mask in masks]
    if len(parsed) != len(turns) or None in parsed:
        raise InputError(
            f"the column {column!r} has {str(masks)[:60]!r}, and the conversation has {len(turns)} messages. "
            "Give a 1 or a 0 for each message, or one for the whole row."
        )
    are_trained = [_is_trained(column, bool(mask)) for mask in parsed]
    return [turn if is_trained else turn | {"weight": 0} for turn, is_trained in zip(turns, are_trained, strict=True)]


def find_mask_columns(table: Table, unused: Sequence[str], response_column: str | None) -> list[str]:
    """Return those of the ``unused`` columns that say which rows are trained.

    Args:
        table: The rows. The first 1,000 values of each column are examined.
        unused: The columns that have no other role.
        response_column: The column of responses or conversations, if there is one. Without one, the columns
            that rate a response, such as ``label``, are not taken for masks.
    """
    names = _MASK_NAMES if response_column is None else (*_MASK_NAMES, *_RATING_NAMES)
    columns = []
    for name in names:
        if name not in unused:
            continue
        cells = (record.get(name) for record in table.records())
        sample = islice(filterfalse(_is_blank, cells), _SAMPLED_CELLS)
        values = [value for cell in sample for value in _cell_values(cell)]
        look_like_masks = _are_ratings(values) if name == "label" else _are_masks(values)
        if name in _UNAMBIGUOUS_COLUMNS or look_like_masks:
            # KTO data sets have their replies in `completion` or `messages`. Only there is 0 surely a bad rating.
            if name == "label" and response_column not in ("completion", "messages"):
                _require_booleans(table, values)
            columns.append(name)
    return columns


def parse_mask_list(cell: Any) -> list[Any] | None:
    """Return the list in a cell that has one mask for each message, also as JSON text, or else ``None``."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell.casefold())  # Lower case turns Python's True and False into JSON's.
    return cell if isinstance(cell, list) else None


def _is_trained(name: str, mask: bool) -> bool:
    """Return whether a mask of this name means training. torchtune's ``masked`` has the opposite sense."""
    return not mask if name == "masked" else mask


def _cell_values(cell: Any) -> list[Any]:
    return parse_mask_list(cell) or [cell]


def _are_masks(values: Sequence[Any]) -> bool:
    """Return whether a column's values are loss masks.

    They are if every value is true or false. They also are if some value is false, and the values are all numbers or
    mostly masks. The other values are then refused when their rows are read, rather than the column being ignored.
    """
    masks = [parse_mask(value) for value in values]
    are_numbers = all(_NUMBER.fullmatch(str(value).strip()) for value in values)
    are_mostly_masks = 2 * masks.count(None) < len(masks)
    return bool(masks) and (None not in masks or (False in masks and (are_numbers or are_mostly_masks)))


def _are_ratings(labels: Sequence[Any]) -> bool:
    """Return whether labels rate responses as good or bad. Labels that number three or more classes do not."""
    texts = {str(label).strip().casefold() for label in labels}
    is_binary = all(parse_mask(text) is not None or text == "-1" for text in texts)  # Ratings may be 1 and -1.
    return bool(texts) and (is_binary or ("false" in texts and _are_masks(labels)))


def _require_booleans(table: Table, labels: Sequence[Any]) -> None:
    """Raise ``InputError`` for labels such as 0 and 1, which may rate the response or may be two classes of rows."""
    others = [label for label in labels if str(label).strip().casefold() not in ("true", "false")]
    # One true or false shows that the labels are ratings. If all labels say yes, both readings train every row.
    if len(others) == len(labels) and not all(map(parse_mask, labels)):
        raise InputError(
            f"{table.name} has a column 'label' with values such as {others[0]!r}, and it is not clear whether they "
            "say which responses are good. If they do, rename the column to loss_mask, and only the good ones will "
            "be trained. If they are classes of rows, set data.group_column to label."
        )


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
