"""Files for annotators: the rows to label, and what comes back from a spreadsheet or from Label Studio."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_lora.core.data_settings import class_name
from lightning_lora.core.files import spreadsheet_text, write_csv, write_text
from lightning_lora.core.text import listing, one_line
from lightning_lora.datamodules.annotation.pool import TextPoolRows
from lightning_lora.datamodules.formatting.example import cell_text, fault_in
from lightning_lora.datamodules.formatting.layouts import label_text
from lightning_lora.datamodules.io import Table, column_key, read_table
from lightning_lora.errors import InputError

LabelFormat = Literal["csv", "jsonl"]

LABELS_OPTION = "active_learning.labels"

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
    texts: Mapping[str, str]


def write_rows_to_label(path: Path, rows: TextPoolRows, ids: Sequence[int]) -> None:
    """Each row's id, its text, and its label if it has one. The suffix says whether as CSV or as JSONL."""
    lines = [{"row": row, **rows.example(row).fields, rows.answer_field: rows.label(row)} for row in ids]
    if path.suffix == ".csv":
        write_csv(path, lines)
    else:
        write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def read_labels(source: str, rows: TextPoolRows) -> Returned:
    """Give ``rows`` the labels of a filled-in file."""
    table = read_table(source, LABELS_OPTION)
    entries = list(_entries(table, rows))
    _require_own_texts(table, entries, rows)
    first: dict[int, _Entry] = {}
    for entry in (entry for entry in entries if entry.label):
        if earlier := rows.label(entry.row).strip():
            if entry.label.strip() not in (_as_class(earlier, rows), spreadsheet_text(earlier)):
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
    columns = [] if is_tasks else [_label_column(table, rows.answer_field)]
    known = set(rows.ids.tolist())
    for position, record in enumerate(table.records()):
        try:
            if is_tasks:
                labels, data = _results(record, rows.answer_field), record.get("data")
                record = {column_key(key): cell for key, cell in data.items()} if isinstance(data, dict) else {}
                labels = labels or [record.get(rows.answer_field)]
            else:
                labels = [record.get(column) for column in columns]
            given = re.fullmatch(r"(\d{1,18})(\.0*)?", cell := cell_text(record, "row").strip())
            if given is None or int(given[1]) not in known:
                raise InputError(f"the row is {cell!r}, which is no id in the pool. Leave the column row as it was.")
            texts = {name: text for name in _TEXTS if _gist(text := cell_text(record, name))}
            found = [_as_class(_label_text(label, bool(rows.answered.settings.multi_label)), rows) for label in labels]
        except InputError as error:
            raise fault_in(table, position, error) from error
        yield from (_Entry(position, int(given[1]), label, texts) for label in found)


def _label_column(table: Table, field: str) -> str:
    """Label Studio's flat exports name it after their own control, and leave ours blank."""
    others = [name for name in table.columns if name not in ("row", field, *_TEXTS, *_LABEL_STUDIO)]
    if "row" in table.columns:
        if "annotation_id" in table.columns and len(others) == 1 and not any(r.get(field) for r in table.records()):
            return others[0]
        if field in table.columns:
            return field
    raise InputError(
        f"{table.name} has the columns {listing(map(repr, table.columns), 20)}. Give the file that was written to be "
        f"labelled, with its columns row and {field}, or Label Studio's JSON export of it."
    )


def _results(task: Mapping[str, Any], field: str) -> list[Any]:
    """The values of a Label Studio task's annotations: texts for a response, and anything else for a label.

    Annotations that were skipped, and predictions, do not count.
    """
    try:
        annotations = (found for found in task.get("annotations") or () if not found.get("was_cancelled"))
        values = [dict(result["value"]) for found in annotations for result in found.get("result") or ()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("the annotations are not in the form of Label Studio's JSON export. Export again.") from error
    texts, others = ([value for value in values if (value.keys() == {"text"}) == is_text] for is_text in (True, False))
    return texts if field == "response" else others or texts


def _label_text(label: Any, multi_label: bool) -> str:
    if isinstance(label, dict):
        kind = next((kind for kind in _KINDS_OF_RESULT if kind in label), None)
        if kind is None or "start" in label:
            raise InputError(f"the label is {one_line(str(label), 60)}. Give one choice, text or number for the row.")
        return _label_text(label[kind], multi_label)
    if isinstance(label, list) and multi_label:
        return label_text({"label": label}, "label")
    if isinstance(label, list):
        if len(label) > 1:
            raise InputError(f"there are several labels, {listing(map(repr, label))}. Keep one.")
        return _label_text(next(iter(label), None), multi_label)
    return text if (text := cell_text({"label": label}, "label")).strip() else ""


def _as_class(label: str, rows: TextPoolRows) -> str:
    """A spreadsheet may change the case of a class, as of ``true``, and adds or drops a point."""
    classes = rows.answered.settings.labels or []
    if rows.answer_field == "response" or (label := label.strip()) in classes:
        return label
    alike = [name for name in classes if _folded(class_name(name)) == _folded(class_name(label))]
    return alike[0] if len(alike) == 1 else label


def _require_own_texts(table: Table, entries: Sequence[_Entry], rows: TextPoolRows) -> None:
    """A spreadsheet may mangle a text. If it is another row's, or most differ, the ids are not these rows'."""
    changed = [
        (entry, name, own)
        for entry in entries
        for name, own in rows.example(entry.row).fields.items()
        if name in entry.texts and _gist(entry.texts[name]) != _gist(own)
    ]
    pool = (rows.example(row).fields.items() for row in rows.ids.tolist()) if changed else ()
    known = {hash((name, _gist(text))) for fields in pool for name, text in fields}
    wrong = [(entry, name) for entry, name, _ in changed if hash((name, _gist(entry.texts[name]))) in known]
    # A file that was saved in another encoding keeps only its ASCII.
    unlike = [(entry, name) for entry, name, own in changed if _ascii(entry.texts[name]) != _ascii(own)]
    if wrong or 2 * len(unlike) > max(len(entries), 2):
        entry, name = (wrong or unlike)[0]
        problem = (
            f"the {name} is {one_line(entry.texts[name], 40)!r}, which is not that of row {entry.row}. Sort whole "
            "lines, leave the column row as it was, and give this pool's file."
        )
        raise fault_in(table, entry.position, InputError(problem))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _gist(text: str) -> str:
    return re.sub(r"\W", "", _folded(text))


def _ascii(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _folded(text))
