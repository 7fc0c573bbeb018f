"""Files for annotators: the rows to label, and what comes back from a spreadsheet or from Label Studio."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_lora.datamodules import readers
from lightning_lora.datamodules.example import cell_text, fault_in
from lightning_lora.datamodules.labels import class_name
from lightning_lora.datamodules.pool import TextPoolRows
from lightning_lora.datamodules.readers import Table, column_key
from lightning_lora.errors import InputError, counted, listing, one_line
from lightning_lora.files import atomic_path, spreadsheet_text

Format = Literal["csv", "jsonl"]

OPTION = "active_learning.labels"

_TEXTS = ("text", "text_pair", "prompt")
_LABEL_STUDIO = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
_KINDS_OF_RESULT = ("choices", "taxonomy", "text", "number", "rating")


class Returned(NamedTuple):
    """The rows that got their first label, and how many of the file's rows have a label and have none."""

    new: list[int]
    filled: int
    blank: int


class _Entry(NamedTuple):
    position: int
    row: int
    label: str
    text: str


def write_rows_to_label(path: Path, rows: TextPoolRows, ids: Sequence[int]) -> None:
    """Each row's id, its text, and its label if it has one. The suffix says whether as CSV or as JSONL."""
    lines = [{"row": row, **rows.example(row).fields, rows.answer_field: rows.label(row)} for row in ids]
    is_csv = path.suffix == ".csv"
    # Excel needs the byte-order mark to take a file as UTF-8.
    with atomic_path(path) as part, part.open("w", encoding="utf-8-sig" if is_csv else "utf-8", newline="") as file:
        if is_csv:
            csv.writer(file).writerows([lines[0], *(map(spreadsheet_text, line.values()) for line in lines)])
        else:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def read_labels(source: str, rows: TextPoolRows) -> Returned:
    """Give ``rows`` the labels of a filled-in file."""
    table = readers.read(source, OPTION)
    entries = list(_entries(table, rows))
    _require_own_texts(table, entries, rows)
    first: dict[int, _Entry] = {}
    for entry in (entry for entry in entries if entry.label):
        if earlier := rows.label(entry.row):
            if _as_class(earlier, rows) != entry.label:
                where = table.place(first[entry.row].position) if entry.row in first else "the pool"
                problem = f"row {entry.row} has the label {entry.label!r}, and {earlier!r} in {where}. Keep one."
                raise fault_in(table, entry.position, InputError(problem))
            continue
        try:
            rows.add_label(entry.row, entry.label)
        except InputError as error:
            raise fault_in(table, entry.position, error) from error
        first[entry.row] = entry
    filled = {entry.row for entry in entries if entry.label}
    return Returned(sorted(first), len(filled), len({entry.row for entry in entries} - filled))


def _entries(table: Table, rows: TextPoolRows) -> Iterator[_Entry]:
    is_tasks = "data" in table.columns and "row" not in table.columns
    columns = [] if is_tasks else _label_columns(table, rows.answer_field)
    known = set(rows.ids.tolist())
    for position, record in enumerate(table.records()):
        try:
            if is_tasks:
                labels, data = _results(record), record.get("data")
                record = {column_key(key): cell for key, cell in data.items()} if isinstance(data, dict) else {}
                labels = labels or [record.get(rows.answer_field)]
            else:
                labels = [record.get(column) for column in columns]
            given = re.fullmatch(r"(\d{1,18})(\.0*)?", cell := cell_text(record, "row").strip())
            if given is None or int(given[1]) not in known:
                raise InputError(f"the row is {cell!r}, which is no id in the pool. Leave the column row as it was.")
            text = cell_text(record, "text" if rows.answer_field == "label" else "prompt")
            found = [_as_class(_label_text(label), rows) for label in labels]
        except InputError as error:
            raise fault_in(table, position, error) from error
        yield from (_Entry(position, int(given[1]), label, text) for label in found)


def _label_columns(table: Table, field: str) -> list[str]:
    """Label Studio's flat exports name the label's column after their own control."""
    others = [name for name in table.columns if name not in ("row", field, *_TEXTS, *_LABEL_STUDIO)]
    columns = [field] * (field in table.columns) + others * ("annotation_id" in table.columns and len(others) == 1)
    if "row" not in table.columns or not columns:
        raise InputError(
            f"{table.name} has the columns {listing(map(repr, table.columns), 20)}. Give the file that was written "
            f"to be labelled, with its columns row and {field}, or Label Studio's JSON export of it."
        )
    return columns


def _results(task: Mapping[str, Any]) -> list[Any]:
    """The values of a Label Studio task's annotations. Those that were skipped, and predictions, do not count."""
    try:
        annotations = (found for found in task.get("annotations") or () if not found.get("was_cancelled"))
        return [dict(result["value"]) for found in annotations for result in found.get("result") or ()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("the annotations are not in the form of Label Studio's JSON export. Export again.") from error


def _label_text(label: Any) -> str:
    if isinstance(label, dict):
        kind = next((kind for kind in _KINDS_OF_RESULT if kind in label), None)
        if kind is None or "start" in label:
            raise InputError(f"the label is {one_line(str(label), 60)}. Give one choice, text or number for the row.")
        return _label_text(label[kind])
    if isinstance(label, list):
        if len(label) > 1:
            raise InputError(f"there are several labels, {listing(map(repr, label))}. Keep one.")
        return _label_text(next(iter(label), None))
    return cell_text({"label": label}, "label").strip()


def _as_class(label: str, rows: TextPoolRows) -> str:
    """A spreadsheet may change the case of a class, as of ``true``, and adds or drops a point."""
    classes = rows.answered.settings.labels or []
    if label in classes:
        return label
    alike = [name for name in classes if class_name(name).casefold() == class_name(label).casefold()]
    return alike[0] if len(alike) == 1 else label


def _require_own_texts(table: Table, entries: Sequence[_Entry], rows: TextPoolRows) -> None:
    """A spreadsheet may mangle a text. If it is another row's, or most differ, the ids are not these rows'."""

    def gist(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower()) or re.sub(r"\W", "", text)

    own = {entry.row: gist(next(iter(rows.example(entry.row).fields.values()))) for entry in entries}
    others, changed = set(own.values()), [e for e in entries if gist(e.text) not in ("", own[e.row])]
    swapped = [entry for entry in changed if gist(entry.text) in others]
    if swapped or 2 * len(changed) > max(len(entries), 2):
        first = (swapped or changed)[0]
        problem = (
            f"the text is {one_line(first.text, 40)!r}, which is not that of row {first.row} "
            f"({counted(len(changed), 'such line')}). Sort whole lines, not one column, and give this pool's file."
        )
        raise fault_in(table, first.position, InputError(problem))
