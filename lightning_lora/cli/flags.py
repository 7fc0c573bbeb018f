"""Reading which rows an influence run has flagged, from its ``rows.csv`` as the user has edited and saved it.

A row's *harm* is its score for how much it hurts the model on the queries. The run *flags* suspect rows by putting a 1
in the column ``flagged``.
"""

import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.errors import InputError, InputWarning, warn
from lightning_lora.influence.files import read_result_manifest, read_scored_ids

_TABLE_NAMES = ("rows.csv", "rows.xlsx", "rows.xls", "rows.ods", "rows.numbers")
# Spreadsheets save TRUE and FALSE in their user's language.
_YES = {"1", "true", "t", "yes", "y", "x", "✓", "✔", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"}
_NO = {"", "0", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"}
# A spreadsheet may add decimals to an id, as in 12.0. Exactly three zeros are refused, since 12.000 may be 12,000.
_WHOLE_NUMBER = re.compile(r"(?P<digits>[0-9]{1,18})(?:[.,](?:00?|0{4,}))?")


class FlaggedRows(NamedTuple):
    """The flags of a run.

    Attributes:
        ids: The ids of the flagged rows, in ascending order.
        manifest: The manifest of the run's influence results.
        table: The table that the flags were read from.
        positions: The position in ``table`` of each row that it lists, by the row's id.
    """

    ids: list[int]
    manifest: dict[str, Any]
    table: Table
    positions: dict[int, int]


def read_flags(run: str, count: int | None) -> FlaggedRows:
    """Read the column ``flagged`` of a run's ``rows.csv``.

    Args:
        run: A run's folder, its ``influence/`` folder, a folder of results inside that, or the table itself.
        count: If set, the flags are ignored, and this many rows with the highest harm count as flagged.
    """
    require_positive("--count", count)
    folder = _results_folder(run)
    manifest = read_result_manifest(folder)
    path = _table_with_flags(folder, Path(run).name) if count is None else folder / "rows.csv"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*spreadsheet error", InputWarning)  # One in a flag is refused below.
        table = read_table(path, "RUN")
    column = "flagged" if count is None else "harm"
    for needed in ("row", column):
        if needed not in table.columns:
            raise InputError(f"{table.name} has no column {needed!r}, only {listing(table.columns)}. Put it back.")

    positions = _row_positions(table, read_scored_ids(folder))
    cells = _column_cells(table, column)
    if count is None:
        ids = [row for row, position in positions.items() if _parse_flag(table, position, cells[position])]
    elif count > len(positions):
        raise InputError(f"--count is {count}, and {table.name} has {counted(len(positions), 'row')}. Give no more.")
    else:
        harm = _parse_harm(table, cells)
        ids = sorted(positions, key=lambda row: (-harm[positions[row]], row))[:count]
    return FlaggedRows(sorted(ids), manifest, table, positions)


def unknown_id_error(table: Table, position: int, cell: str) -> InputError:
    """Return the error for a line whose column ``row`` does not hold the id of a scored row."""
    return InputError(
        f"{_location(table, position)} has {cell!r} in the column row, which is not the id of a scored row. "
        "Put the id back, in digits alone, or delete the line."
    )


def _results_folder(run: str) -> Path:
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(
            f"RUN is {run!r}, which does not exist. Give a run's folder, such as lightning_logs/version_0."
        )
    named_folder = path.parent if path.name in _TABLE_NAMES else path
    for folder in (path / "influence", named_folder):
        if (folder / "manifest.json").is_file() and (folder / "rows.csv").is_file():
            return folder
    runs = sorted(table.parents[1] for table in path.glob("*/influence/rows.csv"))
    fix = f"Name one of its runs: {listing(runs)}." if runs else "Give the folder of a run that scored influence."
    raise InputError(f"RUN is {run!r}, which has no rows.csv with a manifest.json, in itself or in influence/. {fix}")


def _table_with_flags(folder: Path, given_name: str) -> Path:
    """Choose among the copies of ``rows.csv`` that a spreadsheet has saved: the one named, or else the newest."""
    copies = [folder / name for name in _TABLE_NAMES if (folder / name).exists()]
    newest = max(copies, key=lambda copy: copy.stat().st_mtime_ns)
    path = folder / given_name if given_name in _TABLE_NAMES else newest
    if path.suffix not in (".csv", ".xlsx"):
        raise InputError(
            f"{path} may have your flags, and its format cannot be read. Save it as rows.csv or rows.xlsx. "
            f"To use the flags of rows.csv as they are, give {folder / 'rows.csv'} as RUN."
        )
    if len(copies) > 1:
        print(f"The flags are those of {path}.")
    return path


def _column_cells(table: Table, column: str) -> list[str]:
    """Return a column as text, without the apostrophe that keeps a spreadsheet from reading a cell as a formula."""
    cells = (record.get(column) for record in table.stored_records())
    return ["" if cell is None else str(cell).strip().removeprefix("'") for cell in cells]


def _location(table: Table, position: int) -> str:
    return f"{table.name}, {table.place(position)},"


def _row_positions(table: Table, scored_ids: set[int] | None) -> dict[int, int]:
    """Return the position of each row id in the table. ``scored_ids`` is ``None`` if only the table was copied."""
    positions: dict[int, int] = {}
    for position, cell in enumerate(_column_cells(table, "row")):
        number = _WHOLE_NUMBER.fullmatch(cell)
        if number is None or (scored_ids is not None and int(number["digits"]) not in scored_ids):
            raise unknown_id_error(table, position, cell)
        row = int(number["digits"])
        if row in positions:
            raise InputError(
                f"{_location(table, position)} repeats the row {cell} of {table.place(positions[row])}. Keep one."
            )
        positions[row] = position
    missing = sorted((scored_ids or set()) - positions.keys())
    if missing:
        warn(f"{table.name} lacks {counted(len(missing), 'scored row')}, taken as not scored: {listing(missing)}.")
    return positions


def _parse_flag(table: Table, position: int, cell: str) -> bool:
    word = re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold())  # A spreadsheet may save 1 as 1.0 or 1,00.
    if word not in _YES and word not in _NO:
        raise InputError(
            f"{_location(table, position)} has {cell!r} in the column flagged. Write 1 for yes or 0 for no."
        )
    return word in _YES


def _parse_harm(table: Table, cells: list[str]) -> list[float]:
    """Parse numbers that have decimal points, or decimal commas. A column with both is ambiguous, and is refused."""
    has_points = any("." in cell for cell in cells)
    numbers = []
    for position, cell in enumerate(cells):
        text = cell if has_points else cell.replace(",", ".")
        try:
            number = float(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise InputError(
                f"{_location(table, position)} has {cell!r} in the column harm. "
                "Write plain numbers, with one kind of decimal mark and no mark for thousands."
            )
        numbers.append(number)
    return numbers
