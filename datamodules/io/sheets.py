"""Excel workbooks."""

import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.grids import GridRow, Tally, extent, grid_records
from lightning_lora.datamodules.io.number_formats import format_cell
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.io.records import Number, Shown, cell
from lightning_lora.datamodules.io.splits import choose_split, split_named
from lightning_lora.datamodules.io.streams import open_bytes

_SAMPLE_ROWS = 1000
_ZERO_PADDED = re.compile(r"00+")
_ESCAPED_RETURN = re.compile(r"(_x000D_|\r)\n?")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_CHUNK_BYTES = 1 << 20
# openpyxl lets through whatever its zip and XML parsers raise.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    KeyError,
    ValueError,
    TypeError,
    IndexError,
    SyntaxError,
    OSError,
    ArithmeticError,
)


def read_workbook(path: Path, reading: Reading) -> NumberedRecords:
    reading.line_word = "row"
    with open_bytes(path) as file:
        try:
            _require_bounded(file)
            with closing(_load(file, results=True)) as results, closing(_load(file, results=False)) as formulas:
                name = reading.found_under = _choose_sheet(results, reading)
                if name is not None:
                    rows = _rows(results[name], formulas[name], reading)
                    yield from grid_records(_with_merged_cells(rows, merged_ranges(file, name)), reading)
        except _DAMAGE as error:
            raise ContentError(f"is not a whole xlsx workbook: {first_line(error)}. Save it again.") from error


def sheet_parts(file: BinaryIO) -> dict[str, str]:
    """Map each sheet's name to its file in the workbook's archive."""
    from openpyxl.reader.excel import ExcelReader

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        reader: Any = ExcelReader(file, read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        return {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}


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
        if len(alike := [other for other in visible if _header(workbook[other]) == _header(workbook[name])]) > 1:
            raise ContentError(
                f"has the same columns in the sheets {listing(map(repr, alike))}, and only one sheet is read. Put all "
                f"the rows in one sheet, or rename the sheet to read to {reading.split!r}."
            )
    if others := [repr(other) for other in filled if other != name]:
        passed = f"{counted(len(others), 'sheet')}: {listing(others)}"
        reading.notes.append(f"read the sheet {name!r}, and passed over {passed}")
    return name


def _extents(sheet: Any) -> list[int]:
    return list(filter(None, map(extent, islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS))))


def _header(sheet: Any) -> set[str]:
    """Return the names in the first of the sheet's fullest rows."""
    sample = islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS)
    return max(({str(value).strip().casefold() for value in row if value is not None} for row in sample), key=len)


def _rows(results: Any, formulas: Any, reading: Reading) -> Iterator[GridRow]:
    # Only a second reading tells a blank cell from a formula without a result, so it goes no further than it must.
    second, second_at = formulas.iter_rows(), 0
    uncomputed = Tally()
    for number, row in enumerate(results.iter_rows(), start=1):
        if blanks := [index for index, each in enumerate(row) if each.value is None and each.data_type == "n"]:
            typed, second_at = next(islice(second, number - second_at - 1, None)), number
            if any(typed[index].data_type == "f" for index in blanks):
                uncomputed.add(number)
        yield number, [_shown(each.value, each.number_format or "General") for each in row]
    uncomputed.note(reading, "found a formula with no result, which saving in Excel would add, in {}")


def _shown(value: Any, number_format: str) -> Any:
    if value is None:
        return None
    stored = _stored(value, number_format)
    text = format_cell(stored if isinstance(value, str) else value, number_format)
    return stored if text == stored else Shown(text, stored, stored if isinstance(stored, Number) else None)


def _stored(value: Any, number_format: str) -> Any:
    """Return the cell apart from its format. Runs record a fingerprint of these, so this form has to stay."""
    if isinstance(value, str):
        return _ESCAPED_RETURN.sub("\n", value)
    if type(value) is int and _ZERO_PADDED.fullmatch(number_format):
        return str(value).zfill(len(number_format))
    # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
    return cell(float(f"{value:.15g}") if isinstance(value, float) else value)


def merged_ranges(file: BinaryIO, sheet: str) -> set[str]:
    """Find the sheet's merged cells, which openpyxl does not report when it reads in a stream."""
    ranges, tail = set[bytes](), b""
    with zipfile.ZipFile(file) as archive, archive.open(sheet_parts(file)[sheet]) as part:
        for chunk in iter(partial(part.read, _CHUNK_BYTES), b""):
            ranges.update(_MERGED.findall(tail + chunk))
            tail = chunk[-200:]
    return {area.decode() for area in ranges}


def _with_merged_cells(rows: Iterable[GridRow], ranges: Iterable[str]) -> Iterator[GridRow]:
    """Give each row the cells that are merged down into it. The file has their values in the top row alone."""
    from openpyxl.utils import range_boundaries

    starting = defaultdict(list)
    for left, top, _, bottom in map(range_boundaries, ranges):
        starting[top].append(((left or 1) - 1, bottom or 0))
    reaching: dict[int, tuple[int, Any]] = {}
    for number, given in rows:
        cells = list(given)
        for column, (bottom, above) in reaching.items():
            if number <= bottom:
                stored = given[column] if column < len(given) else ...
                cells += [Shown("", ...)] * (column + 1 - len(cells))
                cells[column] = Shown(above, stored, getattr(above, "number", None))
        for column, bottom in starting.get(number, ()):
            if column < len(cells) and cells[column] is not None:
                reaching[column] = bottom, cells[column]
        yield number, cells
