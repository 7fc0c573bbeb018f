"""Reading a *review*, which is the file of decisions that a person saves from the report.

It is a JSON object with ``format``, ``version``, the ``fingerprint`` of the audited data, and a list of ``decisions``.
Each decision has a ``row``, an ``action``, and for the action ``relabel`` a ``label``. This module does not import
torch.
"""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from lightning_lora.core.manifest import read_manifest, reporting_damage
from lightning_lora.errors import InputError

FORMAT = "lightning_lora.review"
VERSION = 1

Action = Literal["keep", "relabel", "drop"]

_REPAIR = "Save the decisions from the report again."
_HEAD_BYTES = 256


class Decision(NamedTuple):
    """What a person decided about a row.

    Attributes:
        action: ``keep`` if the row is right, ``relabel`` if it needs another label, or ``drop`` if it is to go.
        label: The new label, which is a class name, a JSON list of class names, a number, or ``swap`` for a pair.
    """

    action: Action
    label: str | None = None


def is_review(path: Path) -> bool:
    """Return whether ``path`` is a file that names the format of a review near its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(_HEAD_BYTES).replace(b"\0", b"")  # UTF-16 has zeros between the letters.


def read_review(path: Path, option: str, fingerprint: str, row_count: int) -> dict[int, Decision]:
    """Return a review's decisions by row id, or raise ``InputError`` if it is damaged or is about other data.

    Args:
        path: The file.
        option: The option that named the file, for messages.
        fingerprint: The digest of the data that the review has to be about.
        row_count: The number of rows in that data.
    """
    if not path.is_file():
        raise InputError(
            f"{option} is {str(path)!r}, which is not a file. Move the file that the report saved here from your "
            "browser's folder of downloads, or give its path."
        )
    review = read_manifest(path, newest_version=VERSION, repair=_REPAIR, formats=[FORMAT], other_format=_REPAIR)
    decisions: dict[int, Decision] = {}
    with reporting_damage(path, _REPAIR):
        if review["fingerprint"] != fingerprint:
            raise InputError(
                f"{option} is {str(path)!r}, a review of other data, so its ids may point to other rows. Use it with "
                "the unchanged file that its report was about."
            )
        for entry in review["decisions"]:
            decision = _parse_decision(entry, row_count)
            if decisions.setdefault(entry["row"], decision) != decision:
                raise ValueError(f"it has two decisions about row {entry['row']}")
    return decisions


def _parse_decision(entry: dict[str, Any], row_count: int) -> Decision:
    row = entry["row"]
    action = entry["action"]
    if type(row) is not int or not 0 <= row < row_count:
        raise ValueError(f"{json.dumps(row)} is not the id of a row")
    if action not in get_args(Action):
        raise ValueError(f"row {row} has the action {action!r}, and not keep, relabel or drop")
    if action != "relabel":
        return Decision(action)
    label = entry.get("label")
    if not isinstance(label, str) or not label.strip():
        raise ValueError(f"row {row} is to be relabelled, and has no text as its label")
    return Decision(action, label)
