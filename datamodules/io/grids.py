"""Rows of cells under a header, as CSV, TSV and spreadsheets have them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading, Record
from lightning_lora.datamodules.io.records import Shown, as_stored, column_key, make_record
from lightning_lora.datamodules.io.totals import mark_totals

GridRow = tuple[int, Sequence[Any]]
"""The line that a row starts on, and its cells."""

_FENCE = re.compile(r"```\w*")
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 1 << 20


@dataclass
class Tally:
    """Counts the rows that something holds for, and remembers the first few."""

    count: int = 0
    lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.lines) < 3:
            self.lines.append(line)

    def note(self, reading: Reading, what: str) -> None:
        """``what`` has ``{}`` where the count of rows goes."""
        if self.count:
            places = listing((f"{reading.line_word} {line}" for line in self.lines), total=self.count)
            reading.notes.append(f"{what.format(counted(self.count, 'row'))}: {places}")


def grid_records(rows: Iterable[GridRow], reading: Reading, delimiter: str | None = None) -> NumberedRecords:
    """Yield the rows under the header, with blanks in place of a spreadsheet's errors and of whole rows of totals.

    Args:
        rows: All the rows of the file or the sheet.
        reading: Takes the notes.
        delimiter: That of a text file, where a row of another length than the header points to a misplaced one.
    """
    totals, errors = Tally(), Tally()
    for position, (line, record, is_total) in enumerate(mark_totals(_records(rows, reading, delimiter))):
        if is_total:
            totals.add(line)
            reading.totals.append(position)
            record = {key: _blanked(cell) for key, cell in record.items()}
        elif not _ERRORS.isdisjoint(record.values()):
            errors.add(line)
            record = {key: _blanked(cell) if cell in _ERRORS else cell for key, cell in record.items()}
        yield line, record
    totals.note(reading, "passed over a total in {}")
    errors.note(reading, "took a spreadsheet's error, such as #N/A, for a blank cell in {}")


def _records(rows: Iterable[GridRow], reading: Reading, delimiter: str | None) -> Iterator[tuple[int, Record]]:
    filled = _filled(rows, reading)
    sample = take_sample(filled)
    if not sample:
        return
    start = _header_position(sample)
    header_line, header = sample[start]
    reading.header_line = header_line
    titles, repeats, short = Tally(), Tally(), Tally()
    for line, _ in sample[:start]:
        titles.add(line)

    keys = ["" if _is_blank(name) else column_key(str(as_stored(name))) for name in header]
    width, lone_cell_line = extent(header), None
    for line, cells in chain(sample[start + 1 :], filled):
        if cells == header and width > 1:
            repeats.add(line)
            continue
        if line == header_line + 1 and any(map(_is_merged_with, cells, header)):
            reading.notes.append(f"passed over the header's second row, {reading.line_word} {line}")
            cells = list(map(_blanked, cells))
        if len(cells) > len(keys) and delimiter and extent(cells) > len(keys):
            raise ContentError(
                f"has {extent(cells)} cells, and the header on line {header_line} has {len(keys)}. "
                f"Put double quotes round a cell that has {delimiter!r} in it, or name every column.",
                line,
            )
        if len(cells) < width and delimiter:
            short.add(line)
            lone_cell_line = line if len(cells) == 1 else None
        elif lone_cell_line is not None:
            raise ContentError(
                f"has one cell where the header has {width}, so it may be part of a cell that has a line break. Put "
                f"double quotes round such a cell. If the other cells are blank, end the line with {delimiter!r}.",
                lone_cell_line,
            )
        yield line, make_record(_named(keys, cells), line)

    titles.note(reading, "passed over {} above the header")
    repeats.note(reading, "passed over the header's repeat in {}")
    short.note(reading, "found fewer cells than the header has in {}")


def _filled(rows: Iterable[GridRow], reading: Reading) -> Iterator[GridRow]:
    fences = Tally()
    for line, cells in rows:
        if len(cells) == 1 and _FENCE.fullmatch(str(cells[0])):
            fences.add(line)
        elif not all(map(_is_blank, cells)):
            yield line, cells
    fences.note(reading, "passed over a Markdown fence in {}")


def take_sample(rows: Iterator[GridRow]) -> list[GridRow]:
    sample, characters = [], 0
    for row in rows:
        sample.append(row)
        characters += sum(len(str(cell)) + 1 for cell in row[1])
        if len(sample) == _SAMPLE_ROWS or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def extent(cells: Sequence[Any]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((index for index in range(len(cells), 0, -1) if not _is_blank(cells[index - 1])), 0)


def usual_width(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _header_position(sample: list[GridRow]) -> int:
    """The first row that reaches as far to the right as most rows do, if all above it look like titles."""
    usual = usual_width(extent(cells) for _, cells in sample)
    position = next(index for index, (_, cells) in enumerate(sample) if extent(cells) >= usual)
    # A title fills one cell, or stands apart. A fuller row that touches the data is a header that lacks a name.
    above = position - 1
    while above >= 0 and sample[above][0] + 1 == sample[above + 1][0]:
        if sum(not _is_blank(cell) for cell in sample[above][1]) > max(1, usual // 2):
            return above
        above -= 1
    return position


def _named(keys: list[str], cells: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for index, cell in enumerate(cells):
        if index < len(keys) and keys[index]:
            yield keys[index], cell
        elif not _is_blank(cell):
            yield f"column {index + 1}", cell


def _is_merged_with(cell: Any, above: Any) -> bool:
    return isinstance(cell, Shown) and _is_blank(cell) and cell == above != ""


def _blanked(cell: Any) -> Shown:
    return Shown("", as_stored(cell))


def _is_blank(cell: Any) -> bool:
    cell = as_stored(cell)
    return cell is None or cell is ... or (isinstance(cell, str) and (not cell or cell.isspace()))
