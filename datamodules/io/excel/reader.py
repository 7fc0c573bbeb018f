"""Reading one sheet of an Excel workbook."""

import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.excel.number_formats import format_cell
from lightning_lora.datamodules.io.grids import GridRow, LineCounter, filled_width, grid_records
from lightning_lora.datamodules.io.parts import ContentError, ReadContext, Record
from lightning_lora.datamodules.io.records import DisplayedText, NumberText, to_cell
from lightning_lora.datamodules.io.splits import choose_split, recognize_split
from lightning_lora.datamodules.io.streams import open_bytes

_SAMPLE_ROWS = 1000
# A number format such as 00000 shows 42 as 00042.
_ZERO_PADDED_FORMAT = re.compile(r"00+")
# This matches a carriage return, which a workbook may store as _x000D_, together with any line feed after it.
_ESCAPED_RETURN = re.compile(r"(_x000D_|\r)\n?")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_CHUNK_BYTES = 1 << 20
# openpyxl lets through whatever its zip and XML parsers raise.
_PARSER_ERRORS = (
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


def read_workbook(path: Path, context: ReadContext) -> Iterator[tuple[int, Record]]:
    """Yield a record for each row under the header of the sheet that holds the data."""
    context.line_word = "row"
    with open_bytes(path) as file:
        try:
            _require_size_within_limit(file)
            with closing(_load(file, data_only=True)) as results, closing(_load(file, data_only=False)) as formulas:
                name = _choose_sheet(results, context)
                context.rows_key = name
                if name is not None:
                    rows = _displayed_rows(results[name], formulas[name], context)
                    yield from grid_records(_fill_merged_cells(rows, merged_ranges(file, name)), context)
        except _PARSER_ERRORS as error:
            raise ContentError(f"is not a whole xlsx workbook: {first_line(error)}. Save it again.") from error


def sheet_members(file: BinaryIO) -> dict[str, str]:
    """Map each sheet's name to its member of the workbook's zip archive."""
    from openpyxl.reader.excel import ExcelReader

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        reader: Any = ExcelReader(file, read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        return {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}


def merged_ranges(file: BinaryIO, sheet: str) -> set[str]:
    """Return a sheet's merged ranges, such as ``A2:A5``, which openpyxl does not report in its read-only mode."""
    ranges: set[bytes] = set()
    overlap = b""
    with zipfile.ZipFile(file) as archive, archive.open(sheet_members(file)[sheet]) as member:
        for chunk in iter(partial(member.read, _CHUNK_BYTES), b""):
            ranges.update(_MERGED_RANGE.findall(overlap + chunk))
            overlap = chunk[-200:]  # An element may lie across the boundary of two chunks.
    return {area.decode() for area in ranges}


@contextmanager
def number_formats(file: BinaryIO, sheet: str) -> Iterator[Callable[[int], str]]:
    """Yield a function that returns the number format for the index of a cell's style."""
    from openpyxl.cell.read_only import ReadOnlyCell

    with closing(_load(file, data_only=True)) as workbook:
        yield lambda style: ReadOnlyCell(workbook[sheet], 1, 1, None, style_id=style).number_format or "General"


def _require_size_within_limit(file: BinaryIO) -> None:
    """Refuse a very large workbook. Sheets are read as a stream, but their shared strings are held in memory."""
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > limits.WORKBOOK_BYTES:
        raise ContentError(f"unpacks to {size:,} bytes, and the limit is {limits.WORKBOOK_BYTES:,}. Save it as CSV.")


def _load(file: BinaryIO, data_only: bool) -> Any:
    """Open a workbook with the saved results of its formulas if ``data_only``, and otherwise with the formulas."""
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns about styles and extensions.
        workbook: Any = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a size that is too small.
    return workbook


def _choose_sheet(workbook: Any, context: ReadContext) -> str | None:
    """Return the sheet that is named after the split, or else the first visible one that holds a table."""
    widths = {sheet.title: _row_widths(sheet) for sheet in workbook.worksheets}
    filled = [name for name in widths if widths[name]]
    visible = [name for name in filled if workbook[name].sheet_state == "visible"] or filled
    if not visible:
        return None
    if len(filled) > 1 and any(map(recognize_split, visible)):
        chosen = choose_split(visible, context.split, context.warnings, f"Name a sheet {context.split!r}.")
    else:
        # A sheet holds a table if at least two of its rows are more than one column wide.
        tables = (name for name in visible if sum(width > 1 for width in widths[name]) > 1)
        chosen = next(tables, visible[0])
        header = _header_names(workbook[chosen])
        alike = [name for name in visible if _header_names(workbook[name]) == header]
        if len(alike) > 1:
            raise ContentError(
                f"has the same columns in the sheets {listing(map(repr, alike))}, and only one sheet is read. Put all "
                f"the rows in one sheet, or rename the sheet to read to {context.split!r}."
            )
    if others := [repr(name) for name in filled if name != chosen]:
        skipped = f"{counted(len(others), 'sheet')}: {listing(others)}"
        context.warnings.append(f"read the sheet {chosen!r}, and skipped {skipped}")
    return chosen


def _row_widths(sheet: Any) -> list[int]:
    """Return the filled width of each of the sheet's first rows that is not blank."""
    sample = islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS)
    return list(filter(None, map(filled_width, sample)))


def _header_names(sheet: Any) -> set[str]:
    """Return the texts of the likely header, which is the first sampled row with the most different texts."""
    sample = islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS)
    return max(({str(value).strip().casefold() for value in row if value is not None} for row in sample), key=len)


def _displayed_rows(results: Any, formulas: Any, context: ReadContext) -> Iterator[GridRow]:
    """Yield a sheet's rows as Excel displays them, and warn about formulas that have no saved result."""
    # Only the formulas tell a blank cell from one without a result. They are read no further than the last blank.
    formula_rows = formulas.iter_rows()
    formula_rows_read = 0
    without_result = LineCounter()
    for number, row in enumerate(results.iter_rows(), start=1):
        # openpyxl gives an empty cell the data type "n", and a formula the type "f".
        if blanks := [index for index, cell in enumerate(row) if cell.value is None and cell.data_type == "n"]:
            rows_to_skip = number - formula_rows_read - 1
            formula_row = next(islice(formula_rows, rows_to_skip, None))
            formula_rows_read = number
            if any(formula_row[index].data_type == "f" for index in blanks):
                without_result.add(number)
        yield number, [_displayed_cell(cell.value, cell.number_format or "General") for cell in row]
    without_result.report(context, "found a formula with no result, which saving in Excel would add, in {}")


def _displayed_cell(value: Any, number_format: str) -> Any:
    if value is None:
        return None
    stored = _stored_cell(value, number_format)
    text = format_cell(stored if isinstance(value, str) else value, number_format)
    if text == stored:
        return stored
    return DisplayedText(text, stored, number=stored if isinstance(stored, NumberText) else None)


def _stored_cell(value: Any, number_format: str) -> Any:
    """Return a cell without its formatting. Runs record a fingerprint of these values, so they must not change."""
    if isinstance(value, str):
        return _ESCAPED_RETURN.sub("\n", value)
    if type(value) is int and _ZERO_PADDED_FORMAT.fullmatch(number_format):
        return str(value).zfill(len(number_format))
    # Excel works with 15 digits, so that 0.1 + 0.2 is 0.3.
    return to_cell(float(f"{value:.15g}") if isinstance(value, float) else value)


def _fill_merged_cells(rows: Iterable[GridRow], ranges: Iterable[str]) -> Iterator[GridRow]:
    """Repeat the value of a merged cell in each of its rows. The file stores it in the top row alone."""
    from openpyxl.utils import range_boundaries

    merges_by_top_row = defaultdict(list)
    for left, top, _, bottom in map(range_boundaries, ranges):
        # openpyxl counts columns from 1. It gives None only for an open range such as A:A, which no merge is.
        merges_by_top_row[top].append(((left or 1) - 1, bottom or 0))
    open_merges: dict[int, tuple[int, Any]] = {}  # Maps a column to the last row and the value of its merged cell.
    for number, original in rows:
        cells = list(original)
        for column, (bottom, value) in open_merges.items():
            if number <= bottom:
                # An ellipsis as the stored value means that the file has no cell at that place.
                stored = original[column] if column < len(original) else ...
                cells += [DisplayedText("", ...)] * (column + 1 - len(cells))
                cells[column] = DisplayedText(value, stored, getattr(value, "number", None))
        for column, bottom in merges_by_top_row.get(number, ()):
            if column < len(cells) and cells[column] is not None:
                open_merges[column] = bottom, cells[column]
        yield number, cells
