"""Excel workbooks."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from lightning_lora.datamodules.readers import limits
from lightning_lora.datamodules.readers.grids import GridRow, Tally, extent, grid_records
from lightning_lora.datamodules.readers.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.readers.records import cell
from lightning_lora.datamodules.readers.splits import choose_split, split_named
from lightning_lora.datamodules.readers.streams import open_bytes
from lightning_lora.errors import counted, first_line, listing

_SAMPLE_ROWS = 1000
_ZERO_PADDED = re.compile(r"00+")
_ESCAPED_RETURN = re.compile(r"(_x000D_|\r)\n?")
# openpyxl lets through whatever its zip and XML parsers raise.
_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, IndexError, SyntaxError, OSError)


def read_workbook(path: Path, reading: Reading) -> NumberedRecords:
    reading.line_word = "row"
    with open_bytes(path) as file:
        try:
            _require_bounded(file)
            with closing(_load(file, results=True)) as results, closing(_load(file, results=False)) as formulas:
                name = reading.found_under = _choose_sheet(results, reading)
                if name is not None:
                    yield from grid_records(_rows(results[name], formulas[name], reading), reading)
        except _DAMAGE as error:
            raise ContentError(f"is not a whole xlsx workbook: {first_line(error)}. Save it again.") from error


def _require_bounded(file: BinaryIO) -> None:
    """Sheets are read in a stream, but the texts that their cells share are held in memory."""
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > limits.WORKBOOK_BYTES:
        raise ContentError(f"unpacks to {size:,} bytes, and the limit is {limits.WORKBOOK_BYTES:,}. Save it as CSV.")


def _load(file: BinaryIO, results: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About styles and extensions.
        workbook: Any = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a size that is too small.
    return workbook


def _choose_sheet(workbook: Any, reading: Reading) -> str | None:
    """The sheet named after the split, or else the first visible one that holds a table."""
    extents = {sheet.title: _extents(sheet) for sheet in workbook.worksheets}
    filled = [name for name in extents if extents[name]]
    visible = [name for name in filled if workbook[name].sheet_state == "visible"] or filled
    if not visible:
        return None
    if len(filled) > 1 and any(map(split_named, visible)):
        name = choose_split(visible, reading.split, reading.notes, f"Name a sheet {reading.split!r}.")
    else:
        name = next((name for name in visible if sum(width > 1 for width in extents[name]) > 1), visible[0])
    if others := [repr(other) for other in filled if other != name]:
        passed = f"{counted(len(others), 'sheet')}: {listing(others)}"
        reading.notes.append(f"read the sheet {name!r}, and passed over {passed}")
    return name


def _extents(sheet: Any) -> list[int]:
    return list(filter(None, map(extent, islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS))))


def _rows(results: Any, formulas: Any, reading: Reading) -> Iterator[GridRow]:
    # Only a second reading tells a blank cell from a formula without a result, so it goes no further than it must.
    second, second_at = formulas.iter_rows(), 0
    errors, uncomputed = Tally(), Tally()
    for number, row in enumerate(results.iter_rows(), start=1):
        if any(each.data_type == "e" for each in row):
            errors.add(number)
        if blanks := [index for index, each in enumerate(row) if each.value is None and each.data_type == "n"]:
            typed, second_at = next(islice(second, number - second_at - 1, None)), number
            if any(typed[index].data_type == "f" for index in blanks):
                uncomputed.add(number)
        yield number, [_shown(each.value, each.number_format) for each in row]
    errors.note(reading, "read an error such as #N/A as text in {}")
    uncomputed.note(reading, "found a formula with no result, which saving in Excel would add, in {}")


def _shown(value: Any, number_format: str | None) -> Any:
    if isinstance(value, str):
        return _ESCAPED_RETURN.sub("\n", value)
    if type(value) is int and _ZERO_PADDED.fullmatch(number_format or ""):
        return str(value).zfill(len(number_format or ""))
    # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
    return cell(float(f"{value:.15g}") if isinstance(value, float) else value)
