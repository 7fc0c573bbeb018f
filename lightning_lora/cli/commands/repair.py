"""The ``repair`` command, which writes a run's training data again with wrong labels corrected and bad rows dropped."""

import json
import os
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_lora.audit.files import VALIDATION_FRACTION
from lightning_lora.cli.usage import REPAIR_OPTIONS, add_options
from lightning_lora.cli.writing_back import train_option, writing_parser
from lightning_lora.core.files import remove_path, write_csv_rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.formatting.labels import label_text
from lightning_lora.datamodules.io import CellEdits, FilterResult, Table, require_unused, write_rows
from lightning_lora.datamodules.io.filtering import without_suffix
from lightning_lora.errors import InputError
from lightning_lora.results.flags import FlaggedRows, find_results, read_flags
from lightning_lora.results.repairs import Change, RunLabels, plan_repairs
from lightning_lora.results.training_data import find_training_data

_COLUMNS = ("row", "file", "line", "action", "old_label", "new_label", "finding", "decided_by")
_DECIDERS = {"audit": "by the audit", "table": "by the table's flags", "review": "by your review"}


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    parser = writing_parser("repair")
    add_options(parser, REPAIR_OPTIONS)
    options = parser.parse_args(args)
    output = Path(options.output).expanduser()
    require_unused(output)
    changes_path = _changes_path(output)
    flags = read_flags(options.run)
    source, data = find_training_data(flags, options.run, options.data)
    labels = RunLabels(flags, data)
    changes = plan_repairs(flags, labels, options.review, options.deduplicate)

    new_labels = {row: label for row, (label, _) in changes.items() if label is not None}
    cells = {}
    edits = _swaps(data, labels.swapped_columns, new_labels)
    if labels.column is not None:
        cells = {row: labels.column.cell(row, label) for row, label in new_labels.items()}
        edits = [CellEdits(flags.manifest["label_column"], cells)]
    lines = list(_change_table(flags, data, labels, changes, cells))
    text_unit = flags.manifest["source"]["text_unit"]
    written = write_rows(source, lambda row: row not in changes or row in new_labels, output, text_unit, edits)
    try:
        write_csv_rows(changes_path, lines)
    except BaseException:
        remove_path(output)  # Without the list, nothing would say how the output differs from the data.
        raise

    if changes:
        print(f"Wrote {output} with {written.kept:,} of {counted(len(data), 'row')}.")
        _print_counts("Swapped" if labels.swapped_columns else "Relabelled", [changes[row] for row in new_labels])
        _print_counts("Dropped", [change for change in changes.values() if change.label is None])
        print(f"The changes are listed in {changes_path}.")
    else:
        print(f"There is nothing to change. Wrote {output} with all {counted(written.kept, 'row')} as they are.")
    _print_next_steps(options, flags, written, has_changes=bool(changes))


def _swaps(data: Table, columns: Sequence[Sequence[str]], rows: Collection[int]) -> list[CellEdits]:
    """Return the edits by which each two of the ``columns`` exchange their cells in these rows."""
    directions = [direction for first, second in columns for direction in ((first, second), (second, first))]
    edits = []
    for source, destination in directions:
        exact = data.with_exact_numbers(source)
        edits.append(CellEdits(destination, {row: exact.record(row).get(source) for row in rows}))
    return edits


def _changes_path(output: Path) -> Path:
    """Return where the list of changes goes, or raise ``InputError`` if that path is in use."""
    path = output.with_name(f"{without_suffix(output).name}.changes.csv")
    if os.path.lexists(path):
        raise InputError(
            f"--output is {str(output)!r}, whose list of changes would be {path}, which exists. Name another output."
        )
    return path


def _change_table(
    flags: FlaggedRows, data: Table, labels: RunLabels, changes: Mapping[int, Change], cells: Mapping[int, Any]
) -> Iterator[Sequence[Any]]:
    """Yield the header, and then a line for each change, which ends with the row's other columns."""
    fields = [name for name in data.columns if name != flags.manifest.get("label_column")]
    # A user's data set may have a column with the name of one of these, such as "action".
    yield [*_COLUMNS, *(f"text_{name}" if name in _COLUMNS else name for name in fields)]
    findings = flags.table.cells("finding") if flags.audit is not None and "finding" in flags.table.columns else {}
    change_name = "swap" if labels.swapped_columns else "relabel"
    for row, change in changes.items():
        record = data.record(row)
        yield [
            row,
            *data.origin(row),
            "drop" if change.label is None else change_name,
            None if labels.column is None else labels.text(row),
            label_text({"label": cells.get(row)}, "label"),
            findings.get(row),
            change.decided_by,
            *(_plain_cell(record.get(name)) for name in fields),
        ]


def _plain_cell(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _print_counts(verb: str, changes: Sequence[Change]) -> None:
    counts = Counter[str](change.decided_by for change in changes)
    if counts:
        parts = [f"{counts[decider]:,} {phrase}" for decider, phrase in _DECIDERS.items() if counts[decider]]
        print(f"{verb} {counted(len(changes), 'row')}: {', '.join(parts)}.")


def _print_next_steps(options: Namespace, flags: FlaggedRows, written: FilterResult, has_changes: bool) -> None:
    if flags.audit is not None and flags.audit.redundant and not options.deduplicate:
        print(
            f"The audit also found repeats, or leaks into the validation or test rows, in "
            f"{counted(len(flags.audit.redundant), 'row')}. To drop those, add --deduplicate."
        )
    print(f"\nTo train on the new rows, give fit {train_option(written.source)}")
    if has_changes and (find_results(options.run).run / "config.yaml").is_file():
        arguments = [options.run, *(part for review in options.review for part in ("--review", review))]
        if options.deduplicate:
            arguments.append("--deduplicate")
        if flags.manifest.get("has_evaluation_rows") is False:
            arguments += ["--data.validation", VALIDATION_FRACTION]
        moved = f" {train_option(options.data)}" if options.data else ""
        print("To check that the repair helps, run this, with --data.test FILE if you have rows that you trust:")
        print(f"\n  lightning-lora retrain {shlex.join(arguments)}{moved}")
