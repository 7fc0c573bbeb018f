"""Reading the ``rows.csv`` of an audit or of influence scoring, as the user has edited and saved it."""

import math
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lightning_lora.core.files import original_text
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError, InputWarning, warn

TABLE_NAMES = ("rows.csv", "rows.xlsx", "rows.xls", "rows.ods", "rows.numbers")
# Spreadsheets save TRUE and FALSE in their user's language.
TRUE_WORDS = {"true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"}
FALSE_WORDS = {"false", "falsch", "faux", "falso", "onwaar"}

_YES = {"1", "t", "yes", "y", "x", "✓", "✔", *TRUE_WORDS}
_NO = {"", "0", "f", "no", "n", *FALSE_WORDS}
# A spreadsheet may add decimals to an id, as in 12.0. Exactly three zeros are refused, since 12.000 may be 12,000.
_WHOLE_NUMBER = re.compile(r"(?P<digits>[0-9]{1,18})(?:[.,](?:00?|0{4,}))?")


class RowTable:
    """A result's table, which has a line for each of the data's rows that the result is about.

    Args:
        path: The table's file.
        manifest: The manifest of the result.
        scored_ids: The ids of the rows that the table was written with, or ``None`` if those are not known.

    Attributes:
        name: What messages call the table.
        columns: The table's columns.
        positions: The position in the table of each row that it lists, by the row's id.
    """

    def __init__(self, path: Path, manifest: dict[str, Any], scored_ids: Collection[int] | None) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*spreadsheet error", InputWarning)  # One in a used cell is refused.
            self._table = read_table(path, "RUN")
        self.manifest = manifest
        self.name = self._table.name
        self.columns = self._table.columns
        self.positions = self._find_positions(scored_ids)
        self.scored_ids = set(self.positions if scored_ids is None else scored_ids)
        if missing := sorted(self.scored_ids - self.positions.keys()):
            warn(f"{self.name} lacks {counted(len(missing), 'scored row')}, taken as not scored: {listing(missing)}.")

    def cells(self, column: str) -> dict[int, str]:
        """Return the text of each row's cell in a column, by the row's id."""
        return dict(zip(self.positions, self._column(column), strict=True))

    def location(self, row: int) -> str:
        """Return the table's name and the line that lists a row, as the subject of a message."""
        return self._location(self.positions[row])

    def flagged(self) -> set[int]:
        """Return the ids of the rows that the column ``flagged`` marks."""
        rows = set()
        for row, cell in self.cells("flagged").items():
            # A spreadsheet may save 1 as 1.0 or 1,00.
            word = re.sub(r"(?<=\d)[.,]0+$", "", cell.removeprefix("'").casefold())
            if word in _YES:
                rows.add(row)
            elif word not in _NO:
                raise InputError(
                    f"{self.location(row)} has {cell!r} in the column flagged. Write 1 for yes or 0 for no."
                )
        return rows

    def highest(self, column: str, count: int, may_be_blank: bool = False) -> set[int]:
        """Return the ids of the ``count`` rows with the highest numbers in a column."""
        cells = {row: cell for row, cell in self.cells(column).items() if cell or not may_be_blank}
        if count > len(cells):
            raise InputError(
                f"--count is {count}, and {self.name} has {counted(len(cells), 'row')} with a {column}. Give no more."
            )
        # The numbers have decimal points or decimal commas. A column with both is ambiguous, and is refused.
        has_points = any("." in cell for cell in cells.values())
        numbers = {row: self._parse_number(row, column, cell, has_points) for row, cell in cells.items()}
        return set(sorted(numbers, key=lambda row: (-numbers[row], row))[:count])

    def require_ids_below(self, row_count: int) -> None:
        """Raise ``InputError`` if the table lists a row that data of ``row_count`` rows does not have."""
        for row, position in self.positions.items():
            if row >= row_count:
                raise self._unknown_id_error(position, str(row))

    def _column(self, column: str) -> list[str]:
        if column not in self.columns:
            raise InputError(f"{self.name} has no column {column!r}, only {listing(self.columns)}. Put it back.")
        cells = (record.get(column) for record in self._table.stored_records())
        return ["" if cell is None else original_text(str(cell).strip()) for cell in cells]

    def _location(self, position: int) -> str:
        return f"{self.name}, {self._table.place(position)},"

    def _find_positions(self, scored_ids: Collection[int] | None) -> dict[int, int]:
        positions: dict[int, int] = {}
        for position, cell in enumerate(self._column("row")):
            number = _WHOLE_NUMBER.fullmatch(cell.removeprefix("'"))
            if number is None or (scored_ids is not None and int(number["digits"]) not in scored_ids):
                raise self._unknown_id_error(position, cell)
            row = int(number["digits"])
            if row in positions:
                earlier = self._table.place(positions[row])
                raise InputError(f"{self._location(position)} repeats the row {cell} of {earlier}. Keep one.")
            positions[row] = position
        return positions

    def _unknown_id_error(self, position: int, cell: str) -> InputError:
        return InputError(
            f"{self._location(position)} has {cell!r} in the column row, which is not the id of a scored row. "
            "Put the id back, in digits alone, or delete the line."
        )

    def _parse_number(self, row: int, column: str, cell: str, has_points: bool) -> float:
        text = cell if has_points else cell.replace(",", ".")
        try:
            number = float(text.removeprefix("'").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise InputError(
                f"{self.location(row)} has {cell!r} in the column {column}. "
                "Write plain numbers, with one kind of decimal mark and no mark for thousands."
            )
        return number


def edited_table(folder: Path, given: Path) -> Path:
    """Choose among the copies of ``rows.csv`` that a spreadsheet has saved: the ``given`` one, or else the newest."""
    copies = [folder / name for name in TABLE_NAMES if (folder / name).exists()]
    newest = max(copies, key=lambda copy: copy.stat().st_mtime_ns)
    path = given if given in copies else newest
    if path.suffix not in (".csv", ".xlsx"):
        raise InputError(
            f"{path} may have your flags, and its format cannot be read. Save it as rows.csv or rows.xlsx. "
            f"To use the flags of rows.csv as they are, give {folder / 'rows.csv'} as RUN."
        )
    if len(copies) > 1:
        print(f"The flags are those of {path}.")
    return path
