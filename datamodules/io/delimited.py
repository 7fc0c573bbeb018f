"""Reading and filtering CSV and TSV files, whichever delimiter and quoting they have."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import TextIO

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.delimited_edits import Dialect, edited_lines
from lightning_lora.datamodules.io.edits import cell_text, cells_of_row
from lightning_lora.datamodules.io.grids import GridRow, column_indices, grid_records, most_common_width, take_sample
from lightning_lora.datamodules.io.parts import ContentError, FileFormat, FilterJob, NumberedRecords, ReadContext
from lightning_lora.datamodules.io.plain_text import copy_kept_lines, line_range
from lightning_lora.datamodules.io.streams import numbered_lines, open_for_copying, open_text, open_verbatim

_DELIMITERS = ",;\t|"
_EXCEL_LIST_SEPARATORS = ",;"
# Excel lets a first line such as sep=; name the delimiter.
_EXCEL_DELIMITER_HINT = re.compile(r'"?sep=(?P<delimiter>[^"\n])"?\s*', re.IGNORECASE)
# A cell is either in quotes, with each quote inside it doubled, or has no quote at all.
_TSV_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_WELL_QUOTED_TSV_LINE = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+")
_QUOTING_ADVICE = 'End a quoted cell with a quote, and double the quotes inside it: "say ""hi""".'
_START_CHARACTERS = 1 << 21
"""How much of a file is parsed under each delimiter. One very long row would otherwise be in memory several times."""


def read_delimited(path: Path, context: ReadContext, default_delimiter: str) -> NumberedRecords:
    """Yield a record for each row under the header of a CSV or TSV file."""
    with _open_grid(path, context, default_delimiter) as (rows, dialect):
        yield from grid_records(rows, context, dialect.delimiter)


def filter_delimited(job: FilterJob, default_delimiter: str) -> None:
    """Copy a CSV or TSV file without the lines of the unwanted rows, and with the new cells."""
    new_lines = {}
    if job.edits:
        with _open_grid(job.source, job.context, default_delimiter) as (grid, dialect):
            new_lines = edited_lines(job, _with_text(job.source, _data_rows(grid, job.context)), dialect)
    with _open_grid(job.source, job.context, default_delimiter) as (grid, _):
        copy_kept_lines(job, (line_range(line, cells) for line, cells in _data_rows(grid, job.context)), new_lines)


def filter_delimited_with_quotes(job: FilterJob, default_delimiter: str) -> None:
    """Write only the header and the kept rows, with every cell in quotes, which leaves a reader nothing to infer."""
    with (
        _open_grid(job.source, job.context, default_delimiter) as (grid, dialect),
        open_for_copying(job) as (original, output),
    ):
        first_line = original.readline()
        ending = first_line[len(first_line.rstrip("\r\n")) :]
        writer = csv.writer(output, delimiter=dialect.delimiter, quoting=csv.QUOTE_ALL, lineterminator=ending)
        rows = _data_rows(grid, job.context, with_header=True)
        # The extra byte in front of the mask keeps the header.
        for position, (_, cells) in compress(enumerate(rows, start=-1), b"\1" + job.keep_mask):
            writer.writerow(_with_new_cells(job, position, cells))
    job.warnings.append(
        "every cell was put in quotes, and any title left out, because the remaining rows would otherwise be misread"
    )


def _with_new_cells(job: FilterJob, position: int, cells: Sequence[str]) -> list[str]:
    cells = list(cells)
    for column, value in cells_of_row(job.edits, position).items():
        for index in column_indices(job.context, column):
            cells += [""] * (index + 1 - len(cells))
            cells[index] = cell_text(value)
    return cells


def _with_text(path: Path, rows: Iterable[GridRow]) -> Iterator[tuple[range, Sequence[str], str]]:
    """Yield each row's line numbers, its cells, and its text as the file has it."""
    next_line = 1
    with open_verbatim(path) as original:
        for line, cells in rows:
            lines = line_range(line, cells)
            yield lines, cells, "".join(islice(original, lines.start - next_line, lines.stop - next_line))
            next_line = lines.stop


def _data_rows(grid: Iterable[GridRow], context: ReadContext, with_header: bool = False) -> Iterator[GridRow]:
    """Yield the original cells of each row that the reader makes a record of, after the header if asked."""
    cells_by_line: dict[int, Sequence[str]] = {}  # The reader looks some rows ahead before it yields a record.

    def remember_cells() -> Iterator[GridRow]:
        for line, cells in grid:
            if cells:
                cells_by_line[line] = cells
            yield line, cells

    for position, (line, _) in enumerate(grid_records(remember_cells(), context)):
        if with_header and position == 0:
            yield context.header_line, cells_by_line[context.header_line]
        yield line, cells_by_line.pop(line)


@contextmanager
def _open_grid(path: Path, context: ReadContext, default_delimiter: str) -> Iterator[tuple[Iterator[GridRow], Dialect]]:
    """Yield an iterator over all rows of cells, including the header and any titles, and the file's dialect."""
    with open_text(path, context.warnings) as text:
        dialect = _detect_dialect(text, default_delimiter)
        yield _parse_rows(text, dialect), dialect


def _parse_rows(text: TextIO, dialect: Dialect, strict: bool = True) -> Iterator[GridRow]:
    row_start = 1
    row_characters = 0

    def lines() -> Iterator[str]:
        nonlocal row_characters
        for number, line in numbered_lines(text):
            row_characters += len(line) + 1
            if row_characters > limits.ROW_CHARACTERS + 1:
                raise limits.too_long_error(row_start, "Look for a quote that is not closed.")
            yield "\n" if number == 1 and _EXCEL_DELIMITER_HINT.fullmatch(line) else line + "\n"

    reader = csv.reader(
        lines(),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        skipinitialspace=dialect.has_space_after_delimiter,
        strict=strict,
    )
    try:
        while (cells := _next_cells(reader)) is not None:
            yield row_start, cells
            row_start = reader.line_num + 1
            row_characters = 0
    except csv.Error as error:
        if "end of data" in str(error):
            problem = "a quote that is never closed"
        elif reader.line_num > row_start:
            problem = f"text after a closing quote, on line {reader.line_num}"
        else:
            problem = "text after a closing quote"
        raise ContentError(f"has {problem}. {_QUOTING_ADVICE}", row_start) from error


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """Read one row with the ``csv`` module's limit on a cell raised. That limit is global, so it is restored."""
    previous_limit = csv.field_size_limit(2 * limits.ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous_limit)


def _detect_dialect(text: TextIO, default_delimiter: str) -> Dialect:
    _, first_line = next(numbered_lines(text), (1, ""))
    hint = _EXCEL_DELIMITER_HINT.fullmatch(first_line)
    del first_line  # It may be very long.
    text.seek(0)
    start = io.StringIO(text.read(_START_CHARACTERS), newline="\n")
    delimiter = hint["delimiter"] if hint else _detect_delimiter(start, default_delimiter)
    sample = _sample_rows(start, delimiter)
    width = most_common_width(len(cells) for _, cells in sample)
    if delimiter == "\t":
        lines = (line for _, line in numbered_lines(text))
        return Dialect(delimiter, has_quoting=_has_tsv_quoting(lines, width))
    header = next((cells for _, cells in sample if len(cells) == width), [])
    has_spaces = width > 1 and all(name.startswith(" ") for name in header[1:])
    return Dialect(delimiter, has_space_after_delimiter=has_spaces)


def _detect_delimiter(text: TextIO, default: str) -> str:
    """Return the delimiter that splits the first rows most evenly.

    ``csv.Sniffer`` goes by how often characters occur, and is misled by prose with commas and apostrophes.
    """
    samples = {delimiter: _sample_rows(text, delimiter) for delimiter in dict.fromkeys(default + _DELIMITERS)}
    if _is_one_column(samples[default]):
        return default
    return max(samples, key=lambda delimiter: _evenness(samples[delimiter]))


def _is_one_column(sample: list[GridRow]) -> bool:
    """Return whether the rows are a single column name with texts right below it."""
    if len(sample) < 2 or any(len(cells) > 1 for _, cells in sample):
        return False
    header_line, (name,) = sample[0]
    first_row_line, _ = sample[1]
    return name.strip().isidentifier() and first_row_line == header_line + 1


def _evenness(sample: list[GridRow]) -> tuple[float, float, int]:
    """Return the fraction of rows with several cells, the fraction with the commonest width, and that width."""
    widths = [len(cells) for _, cells in sample]
    width = most_common_width(widths)
    if width == 1:
        return 0, 0, 0
    return sum(each > 1 for each in widths) / len(widths), widths.count(width) / len(widths), width


def _sample_rows(text: TextIO, delimiter: str) -> list[GridRow]:
    """Parse the first rows leniently, since a quote may never close under the wrong delimiter, or in a TSV file."""
    dialects = [Dialect(delimiter)]
    if delimiter == "\t":
        dialects.append(Dialect(delimiter, has_quoting=False))
    samples = []
    for dialect in dialects:
        with suppress(ContentError):
            rows = _parse_rows(text, dialect, strict=False)
            samples.append(take_sample((line, cells) for line, cells in rows if "".join(cells).strip()))
    return max(samples, key=_evenness, default=[])


def _has_tsv_quoting(lines: Iterable[str], width: int) -> bool:
    """Return whether a TSV file's quotes enclose cells, as when pandas or Excel wrote it.

    Otherwise they are part of the text, as in the files of the GLUE benchmark.
    A program that quotes cells either quotes the header too, or quotes only the cells that need it, and it leaves no
    stray quote. Each line with quotes votes for or against those rules.

    Args:
        lines: All the lines of the file.
        width: The number of cells in most rows.
    """
    votes = 0
    starts_in_cell = False
    has_seen_header = False
    # Excel also quotes every cell that has its list separator, so one such cell without quotes rules Excel out.
    lines_quoted_for: Counter[str] = Counter()
    seen_unquoted: set[str] = set()
    for line in lines:
        is_whole_row = line.count("\t") + 1 == width
        is_header = is_whole_row and not has_seen_header and bool(line.strip())
        has_seen_header |= is_header
        for separator in _EXCEL_LIST_SEPARATORS:
            if not starts_in_cell and separator not in seen_unquoted and _occurs_unquoted(separator, line):
                seen_unquoted.add(separator)
        if '"' not in line:
            continue

        # A line that starts or ends within a cell is judged with the quotes that it lacks.
        ends_in_cell = (line.count('"') + starts_in_cell) % 2 == 1
        opening = '"' if starts_in_cell else ""
        closing = '"' if ends_in_cell else ""
        if not _WELL_QUOTED_TSV_LINE.fullmatch(opening + line + closing):
            votes -= 1
            starts_in_cell = False
            continue
        spans_lines = starts_in_cell or ends_in_cell
        if is_header and not spans_lines:
            return True
        if '""' in line or not is_whole_row:
            votes += 1
        elif not spans_lines:
            quoted = [cell for cell in line.split("\t") if '"' in cell]
            lines_quoted_for.update(each for each in _EXCEL_LIST_SEPARATORS if all(each in cell for cell in quoted))
            votes -= 1  # No program quotes a cell without a reason. Excel's reason is counted at the end.
        elif width == 1 and not ends_in_cell:  # In a file of one column, a cell of several lines ends here.
            votes += 1
        starts_in_cell = ends_in_cell
    excel_votes = [count for separator, count in lines_quoted_for.items() if separator not in seen_unquoted]
    # Each line that Excel's rule explains counts twice: once to undo its vote against, and once in favour.
    return votes + 2 * max(excel_votes, default=0) > 0


def _occurs_unquoted(character: str, line: str) -> bool:
    return character in line and any(character in cell and '"' not in cell for cell in line.split("\t"))


def _delimited_format(default_delimiter: str) -> FileFormat:
    writers = (filter_delimited, filter_delimited_with_quotes)
    return FileFormat(
        partial(read_delimited, default_delimiter=default_delimiter),
        [partial(writer, default_delimiter=default_delimiter) for writer in writers],
    )


CSV = _delimited_format(",")
TSV = _delimited_format("\t")
