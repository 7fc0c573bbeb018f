"""Making records from a grid: rows of cells under a header, as CSV files, TSV files and spreadsheets have them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io.edits import missing_column_error
from lightning_lora.datamodules.io.parts import ContentError, ReadContext, Record
from lightning_lora.datamodules.io.records import DisplayedText, column_key, make_record, stored_value
from lightning_lora.datamodules.io.totals import mark_totals

GridRow = tuple[int, Sequence[Any]]
"""The line on which a row starts, and the row's cells."""

_MARKDOWN_FENCE = re.compile(r"```\w*")
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 1 << 20
_LINES_NAMED = 3


@dataclass
class LineCounter:
    """A count of the rows that one warning is about, with the lines of the first few."""

    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        """Count the row that starts on ``line``."""
        self.count += 1
        if len(self.first_lines) < _LINES_NAMED:
            self.first_lines.append(line)

    def report(self, context: ReadContext, template: str) -> None:
        """Add a warning to ``context`` if any row was counted. ``{}`` in the template becomes, say, ``3 rows``."""
        if self.count:
            places = listing((f"{context.line_word} {line}" for line in self.first_lines), total=self.count)
            context.warnings.append(f"{template.format(counted(self.count, 'row'))}: {places}")


def grid_records(
    rows: Iterable[GridRow], context: ReadContext, delimiter: str | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield a record for each row under the header. Spreadsheet errors and whole rows of totals become blank.

    Args:
        rows: All the rows of the file or the sheet.
        context: Receives the warnings, the header's line and the positions of the totals.
        delimiter: The delimiter of a text file, in which a row of another length than the header is suspect.
    """
    totals = LineCounter()
    errors = LineCounter()
    records = _records_under_header(rows, context, delimiter)
    for position, (line, record, is_total) in enumerate(mark_totals(records)):
        if is_total:
            totals.add(line)
            context.totals.append(position)
            record = {key: _as_blank(cell) for key, cell in record.items()}
        elif not _ERRORS.isdisjoint(record.values()):
            errors.add(line)
            record = {key: _as_blank(cell) if cell in _ERRORS else cell for key, cell in record.items()}
        yield line, record
    totals.report(context, "skipped a total in {}")
    errors.report(context, "read a spreadsheet error, such as #N/A, as a blank cell in {}")


def column_indices(context: ReadContext, key: str) -> list[int]:
    """Return the index of each cell of a row that belongs to a column. ``context`` must have the grid's header."""
    if indices := [index for index, other in enumerate(context.header_keys) if other == key]:
        return indices
    if unnamed := re.fullmatch(r"column ([1-9]\d*)", key):
        return [int(unnamed[1]) - 1]
    raise missing_column_error(key)


def take_sample(rows: Iterator[GridRow]) -> list[GridRow]:
    """Take the first 100 rows from an iterator, or fewer if they are very long."""
    sample = []
    characters = 0
    for row in rows:
        sample.append(row)
        _, cells = row
        characters += sum(len(str(cell)) + 1 for cell in cells)
        if len(sample) == _SAMPLE_ROWS or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def filled_width(cells: Sequence[Any]) -> int:
    """Return the number of cells up to and including the last one that is not blank.

    Example:
        >>> filled_width(["a", "", "b", " ", None])
        3
    """
    return next((width for width in range(len(cells), 0, -1) if not _is_blank(cells[width - 1])), 0)


def most_common_width(widths: Iterable[int]) -> int:
    """Return the width that occurs most often. A tie goes to the larger width, and no widths give 1."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _records_under_header(
    rows: Iterable[GridRow], context: ReadContext, delimiter: str | None
) -> Iterator[tuple[int, Record]]:
    filled_rows = _filled_rows(rows, context)
    sample = take_sample(filled_rows)
    if not sample:
        return
    header_position = _find_header(sample)
    header_line, header = sample[header_position]
    context.header_line = header_line
    keys = ["" if _is_blank(name) else column_key(str(stored_value(name))) for name in header]
    context.header_keys = keys
    width = filled_width(header)

    titles = LineCounter()
    for line, _ in sample[:header_position]:
        titles.add(line)
    repeated_headers = LineCounter()
    short_rows = LineCounter()
    # This is the line of the previous row, if that had a single cell. It is an error once a full row follows it.
    lone_cell_line = None
    for line, cells in chain(sample[header_position + 1 :], filled_rows):
        if cells == header and width > 1:
            repeated_headers.add(line)
            continue
        if line == header_line + 1 and any(map(_is_merged_with, cells, header)):
            context.warnings.append(f"skipped the header's second row, {context.line_word} {line}")
            cells = list(map(_as_blank, cells))
        if len(cells) > len(keys) and delimiter and filled_width(cells) > len(keys):
            raise ContentError(
                f"has {filled_width(cells)} cells, and the header on line {header_line} has {len(keys)}. "
                f"Put double quotes round a cell that has {delimiter!r} in it, or name every column.",
                line,
            )
        if len(cells) < width and delimiter:
            short_rows.add(line)
            lone_cell_line = line if len(cells) == 1 else None
        elif lone_cell_line is not None:
            raise ContentError(
                f"has one cell where the header has {width}, so it may be part of a cell that has a line break. Put "
                f"double quotes round such a cell. If the other cells are blank, end the line with {delimiter!r}.",
                lone_cell_line,
            )
        yield line, make_record(_name_cells(keys, cells), line)

    titles.report(context, "skipped {} above the header")
    repeated_headers.report(context, "skipped a repeated header in {}")
    short_rows.report(context, "found fewer cells than the header has in {}")


def _filled_rows(rows: Iterable[GridRow], context: ReadContext) -> Iterator[GridRow]:
    """Yield the rows that are neither blank nor a Markdown code fence."""
    fences = LineCounter()
    for line, cells in rows:
        if len(cells) == 1 and _MARKDOWN_FENCE.fullmatch(str(cells[0])):
            fences.add(line)
        elif not all(map(_is_blank, cells)):
            yield line, cells
    fences.report(context, "skipped a Markdown fence in {}")


def _find_header(sample: list[GridRow]) -> int:
    """Return the position of the first row that is as wide as most rows, provided that only titles are above it."""
    width = most_common_width(filled_width(cells) for _, cells in sample)
    position = next(index for index, (_, cells) in enumerate(sample) if filled_width(cells) >= width)
    # A title fills one cell, or has a blank line below it. A fuller row that touches the data is a header that lacks
    # its last names.
    for above in reversed(range(position)):
        line, cells = sample[above]
        next_line, _ = sample[above + 1]
        if next_line != line + 1:
            break
        if sum(not _is_blank(cell) for cell in cells) > max(1, width // 2):
            return above
    return position


def _name_cells(keys: list[str], cells: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each cell with its column's key. A filled cell in a column without a name gets ``column <n>``."""
    for index, cell in enumerate(cells):
        if index < len(keys) and keys[index]:
            yield keys[index], cell
        elif not _is_blank(cell):
            yield f"column {index + 1}", cell


def _is_merged_with(cell: Any, above: Any) -> bool:
    """Return whether a cell stores nothing itself, and shows the text of the cell ``above`` that it is merged with."""
    return isinstance(cell, DisplayedText) and _is_blank(cell) and cell == above != ""


def _as_blank(cell: Any) -> DisplayedText:
    """Return a cell that reads as empty, but keeps its stored value, which the table's fingerprint covers."""
    return DisplayedText("", stored_value(cell))


def _is_blank(cell: Any) -> bool:
    """Return whether a cell stores nothing but white space. ``...`` means that the workbook has no cell there."""
    cell = stored_value(cell)
    return cell is None or cell is ... or (isinstance(cell, str) and (not cell or cell.isspace()))
