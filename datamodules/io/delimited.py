"""CSV and TSV, with whichever delimiter and quoting the file turns out to have."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.grids import GridRow, grid_records, take_sample, usual_width
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.io.quoting import is_quoted
from lightning_lora.datamodules.io.streams import numbered_lines, open_text

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
_QUOTING = 'End a quoted cell with a quote, and double the quotes inside it: "say ""hi""".'
_START_CHARACTERS = 1 << 21
"""How much of a file is parsed under each delimiter. One very long row would otherwise be in memory several times."""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False


def read_csv(path: Path, reading: Reading, usual: str = ",") -> NumberedRecords:
    with open_grid(path, reading, usual) as (rows, delimiter):
        yield from grid_records(rows, reading, delimiter)


def read_tsv(path: Path, reading: Reading) -> NumberedRecords:
    return read_csv(path, reading, usual="\t")


@contextmanager
def open_grid(path: Path, reading: Reading, usual: str) -> Iterator[tuple[Iterator[GridRow], str]]:
    """Every row of cells, with the header and what is above it, and their delimiter."""
    with open_text(path, reading.notes) as text:
        dialect = _detect(text, usual)
        yield _rows(text, dialect), dialect.delimiter


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """``csv`` has one limit on a cell for the whole process. It is lifted row by row, as files may be read in turns."""
    before = csv.field_size_limit(2 * limits.ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(before)


def _rows(text: TextIO, dialect: _Dialect, strict: bool = True) -> Iterator[GridRow]:
    start, characters = 1, 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for number, line in numbered_lines(text):
            characters += len(line) + 1
            if characters > limits.ROW_CHARACTERS + 1:
                raise limits.too_long(start, "Look for a quote that is not closed.")
            yield "\n" if number == 1 and _EXCEL_HINT.fullmatch(line) else line + "\n"

    reader = csv.reader(
        lines(),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )
    try:
        while (cells := _next_cells(reader)) is not None:
            yield start, cells
            start, characters = reader.line_num + 1, 0
    except csv.Error as error:
        problem = "a quote that is never closed" if "end of data" in str(error) else "text after a closing quote"
        where = f", on line {reader.line_num}" if reader.line_num > start and "after" in problem else ""
        raise ContentError(f"has {problem}{where}. {_QUOTING}", start) from error


def _detect(text: TextIO, usual: str) -> _Dialect:
    hint = _EXCEL_HINT.fullmatch(next(numbered_lines(text), (1, ""))[1])
    text.seek(0)
    start = io.StringIO(text.read(_START_CHARACTERS), newline="\n")
    delimiter = hint[1] if hint else _delimiter(start, usual)
    sample = _sample(start, delimiter)
    width = usual_width(len(cells) for _, cells in sample)
    if delimiter == "\t":
        return _Dialect(delimiter, quoted=is_quoted((line for _, line in numbered_lines(text)), width))
    header = next((cells for _, cells in sample if len(cells) == width), [])
    return _Dialect(delimiter, spaced=width > 1 and all(name.startswith(" ") for name in header[1:]))


def _delimiter(text: TextIO, usual: str) -> str:
    """``csv.Sniffer`` goes by how often characters occur, which prose with commas and apostrophes defeats."""
    samples = {delimiter: _sample(text, delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)}
    if _is_one_column(samples[usual]):
        return usual
    return max(samples, key=lambda delimiter: _fit(samples[delimiter]))


def _is_one_column(sample: list[GridRow]) -> bool:
    """A name with texts right below it, whatever punctuation they share."""
    if len(sample) < 2 or any(len(cells) > 1 for _, cells in sample):
        return False
    (line, (name,)), (next_line, _) = sample[:2]
    return name.strip().isidentifier() and next_line == line + 1


def _fit(sample: list[GridRow]) -> tuple[float, float, int]:
    """The share of the rows that a delimiter splits, the share with the usual width, and that width."""
    widths = [len(cells) for _, cells in sample]
    width = usual_width(widths)
    if width == 1:
        return 0, 0, 0
    return sum(each > 1 for each in widths) / len(widths), widths.count(width) / len(widths), width


def _sample(text: TextIO, delimiter: str) -> list[GridRow]:
    """The first rows, leniently: under the wrong delimiter, or in a TSV, a quote may never close."""
    samples = []
    for quoted in (True, False) if delimiter == "\t" else (True,):
        with suppress(ContentError):
            rows = _rows(text, _Dialect(delimiter, quoted), strict=False)
            samples.append(take_sample(row for row in rows if "".join(row[1]).strip()))
    return max(samples, key=_fit, default=[])
