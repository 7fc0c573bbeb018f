"""Writing the rows that annotators are to label, and reading their labels from a spreadsheet or Label Studio.

The *pool* is the set of training rows that active learning selects from. Label Studio is a labelling tool. Its JSON
export has one *task* for each row, with the row under ``data``, and its *flat* exports are ordinary tables.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_lora.core.class_names import class_name
from lightning_lora.core.files import spreadsheet_text, write_csv, write_text
from lightning_lora.core.text import listing, one_line
from lightning_lora.datamodules.annotation.pool import TextPoolRows
from lightning_lora.datamodules.formatting.example import cell_text, error_in_row
from lightning_lora.datamodules.formatting.labels import label_text
from lightning_lora.datamodules.io import Table, column_key, read_table
from lightning_lora.errors import InputError

LabelFormat = Literal["csv", "jsonl"]

LABELS_OPTION = "active_learning.labels"

_TEXT_FIELDS = ("text", "text_pair", "prompt")
_LABEL_STUDIO_COLUMNS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
_RESULT_TYPES = ("choices", "taxonomy", "text", "number", "rating")


class LabelCounts(NamedTuple):
    """How many labels were found in a file that the annotators filled in.

    Attributes:
        new: The ids of the rows that got their first label.
        filled: How many of the file's rows have a label.
        blank: How many of the file's rows have none.
    """

    new: list[int]
    filled: int
    blank: int


class _LabelEntry(NamedTuple):
    """One label in a filled-in file, with its position there, its row's id, and the texts that stand beside it."""

    position: int
    row: int
    label: str
    texts: Mapping[str, str]


def write_rows_to_label(path: Path, rows: TextPoolRows, ids: Sequence[int]) -> None:
    """Write each row's id, its texts, and its label if it has one, as CSV or JSONL according to the suffix."""
    lines = [{"row": row, **rows.example(row).fields, rows.answer_field: rows.label(row)} for row in ids]
    if path.suffix == ".csv":
        write_csv(path, lines)
    else:
        write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def read_labels(source: str, rows: TextPoolRows) -> LabelCounts:
    """Add the labels of a filled-in file to ``rows``. Raise ``InputError`` if a row gets two different labels."""
    table = read_table(source, LABELS_OPTION)
    entries = list(_read_entries(table, rows))
    _require_matching_texts(table, entries, rows)
    first_entries: dict[int, _LabelEntry] = {}
    labelled = [entry for entry in entries if entry.label]
    for entry in labelled:
        if earlier := rows.label(entry.row).strip():
            # The same label may come again, also with the apostrophe that `write_csv` puts before a formula.
            if entry.label.strip() not in (_match_class(earlier, rows), spreadsheet_text(earlier)):
                where = table.place(first_entries[entry.row].position) if entry.row in first_entries else "the pool"
                problem = f"row {entry.row} has the label {entry.label!r}, and {earlier!r} in {where}. Keep one."
                raise error_in_row(table, entry.position, InputError(problem))
            continue
        try:
            rows.add_label(entry.row, entry.label)
        except InputError as error:
            raise error_in_row(table, entry.position, error) from error
        first_entries[entry.row] = entry
    filled = {entry.row for entry in labelled}
    return LabelCounts(sorted(first_entries), len(filled), len({entry.row for entry in entries} - filled))


def _read_entries(table: Table, rows: TextPoolRows) -> Iterator[_LabelEntry]:
    """Yield an entry for each label in a table or a JSON export. A blank row gets an empty label."""
    is_task_export = "data" in table.columns and "row" not in table.columns
    label_column = "" if is_task_export else _label_column(table, rows.answer_field)
    is_multi_label = bool(rows.answered.settings.multi_label)
    known = set(rows.ids.tolist())
    for position, record in enumerate(table.records()):
        try:
            if is_task_export:
                labels = _annotation_values(record, rows.answer_field)
                data = record.get("data")
                record = {column_key(key): cell for key, cell in data.items()} if isinstance(data, dict) else {}
                labels = labels or [record.get(rows.answer_field)]
            else:
                labels = [record.get(label_column)]
            row = _row_id(record, known)
            texts = {name: text for name in _TEXT_FIELDS if _word_characters(text := cell_text(record, name))}
            labels = [_match_class(_label_text(label, is_multi_label), rows) for label in labels]
        except InputError as error:
            raise error_in_row(table, position, error) from error
        yield from (_LabelEntry(position, row, label, texts) for label in labels)


def _row_id(record: Mapping[str, Any], known: set[int]) -> int:
    """Return the id in a record's ``row`` column, which a spreadsheet may have written as ``12.0``."""
    cell = cell_text(record, "row").strip()
    match = re.fullmatch(r"(?P<id>\d{1,18})(\.0*)?", cell)
    if match is None or int(match["id"]) not in known:
        raise InputError(f"the row is {cell!r}, which is no id in the pool. Leave the column row as it was.")
    return int(match["id"])


def _label_column(table: Table, field: str) -> str:
    """Return the name of the column that holds the labels.

    This is normally ``field``. Label Studio's flat exports leave that column blank, and put the labels in a new column
    that is named after the input element of the labelling form.
    """
    others = [name for name in table.columns if name not in ("row", field, *_TEXT_FIELDS, *_LABEL_STUDIO_COLUMNS)]
    if "row" in table.columns:
        is_flat_export = "annotation_id" in table.columns and len(others) == 1
        if is_flat_export and not any(record.get(field) for record in table.records()):
            return others[0]
        if field in table.columns:
            return field
    raise InputError(
        f"{table.name} has the columns {listing(map(repr, table.columns), 20)}. Give the file that was written to be "
        f"labelled, with its columns row and {field}, or Label Studio's JSON export of it."
    )


def _annotation_values(task: Mapping[str, Any], field: str) -> list[Any]:
    """Return the values of a Label Studio task's annotations: texts for a response, and any kind for a label.

    Annotations that were skipped, and predictions, do not count.
    """
    try:
        annotations = (each for each in task.get("annotations") or () if not each.get("was_cancelled"))
        values = [dict(result["value"]) for annotation in annotations for result in annotation.get("result") or ()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("the annotations are not in the form of Label Studio's JSON export. Export again.") from error
    texts = [value for value in values if value.keys() == {"text"}]
    others = [value for value in values if value.keys() != {"text"}]
    if field == "response":
        return texts
    return others or texts  # A free text counts as the label only if there is no choice or number.


def _label_text(label: Any, multi_label: bool) -> str:
    """Return a label as text, from a cell or from the value of a Label Studio annotation."""
    if isinstance(label, dict):
        kind = next((kind for kind in _RESULT_TYPES if kind in label), None)
        if kind is None or "start" in label:  # A value with a start labels a span of the text, and not the row.
            raise InputError(f"the label is {one_line(str(label), 60)}. Give one choice, text or number for the row.")
        return _label_text(label[kind], multi_label)
    if isinstance(label, list) and multi_label:
        return label_text({"label": label}, "label")
    if isinstance(label, list):
        if len(label) > 1:
            raise InputError(f"there are several labels, {listing(map(repr, label))}. Keep one.")
        return _label_text(next(iter(label), None), multi_label)
    text = cell_text({"label": label}, "label")
    return text if text.strip() else ""


def _match_class(label: str, rows: TextPoolRows) -> str:
    """Return the class that a label stands for. A spreadsheet may turn ``true`` into ``TRUE``, or 1 into 1.0."""
    if rows.answer_field == "response":
        return label
    label = label.strip()
    classes = rows.answered.settings.labels or []
    if label in classes:
        return label
    matches = [name for name in classes if _fold(class_name(name)) == _fold(class_name(label))]
    return matches[0] if len(matches) == 1 else label


def _require_matching_texts(table: Table, entries: Sequence[_LabelEntry], rows: TextPoolRows) -> None:
    """Raise ``InputError`` if the file's ids do not belong to its texts.

    A spreadsheet may alter a text, so a difference counts only if the text is another row's, or if most texts differ.
    """
    changed = [
        (entry, name, original)
        for entry in entries
        for name, original in rows.example(entry.row).fields.items()
        if name in entry.texts and _word_characters(entry.texts[name]) != _word_characters(original)
    ]
    if not changed:
        return
    pool = (rows.example(row).fields.items() for row in rows.ids.tolist())
    # Only a hash of each text is kept, since the pool may be large.
    pool_hashes = {hash((name, _word_characters(text))) for fields in pool for name, text in fields}
    of_other_rows = [
        (entry, name) for entry, name, _ in changed if hash((name, _word_characters(entry.texts[name]))) in pool_hashes
    ]
    # A file that was saved in another encoding keeps only its ASCII.
    differing = [
        (entry, name)
        for entry, name, original in changed
        if _ascii_characters(entry.texts[name]) != _ascii_characters(original)
    ]
    do_most_differ = len(differing) > 1 and 2 * len(differing) > len(entries)
    if of_other_rows or do_most_differ:
        entry, name = (of_other_rows or differing)[0]
        problem = (
            f"the {name} is {one_line(entry.texts[name], 40)!r}, which is not that of row {entry.row}. Sort whole "
            "lines, leave the column row as it was, and give this pool's file."
        )
        raise error_in_row(table, entry.position, InputError(problem))


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _word_characters(text: str) -> str:
    return re.sub(r"\W", "", _fold(text))


def _ascii_characters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _fold(text))
