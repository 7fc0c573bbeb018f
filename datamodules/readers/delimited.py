"""CSV and TSV, with whichever delimiter and quoting the file turns out to have."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from lightning_lora.datamodules.readers import limits
from lightning_lora.datamodules.readers.grids import GridRow, grid_records, take_sample
from lightning_lora.datamodules.readers.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.readers.streams import numbered_lines, open_text

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_NEEDS_QUOTES = re.compile(r'"|,')
_QUOTING = 'End a quoted cell with a quote, and double the quotes inside it: "say ""hi""".'


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False


def read_csv(path: Path, reading: Reading, usual: str = ",") -> NumberedRecords:
    with open_text(path, reading.notes) as text, _cells_of_any_length():
        dialect = _detect(text, usual)
        yield from grid_records(_rows(text, dialect), reading, dialect.delimiter)


def read_tsv(path: Path, reading: Reading) -> NumberedRecords:
    return read_csv(path, reading, usual="\t")


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The ``csv`` module has one limit for the whole process. The limit on a row takes its place."""
    before = csv.field_size_limit(2 * limits.ROW_CHARACTERS)
    try:
        yield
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

    quoting = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.spaced, strict=strict
    )
    try:
        for cells in reader:
            yield start, cells
            start, characters = reader.line_num + 1, 0
    except csv.Error as error:
        problem = "a quote that is never closed" if "end of data" in str(error) else "text after a closing quote"
        where = f", on line {reader.line_num}" if reader.line_num > start and "after" in problem else ""
        raise ContentError(f"has {problem}{where}. {_QUOTING}", start) from error


def _detect(text: TextIO, usual: str) -> _Dialect:
    """``csv.Sniffer`` goes by how often characters occur, which prose with commas and apostrophes defeats."""
    if hint := _EXCEL_HINT.fullmatch(next(numbered_lines(text), (1, ""))[1]):
        dialect = _Dialect(hint[1])
    else:
        candidates = [_Dialect(delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)]
        dialect = max([*candidates, _Dialect("\t", quoted=False)], key=lambda each: _fit(text, each, usual))
    sample = _sample(text, dialect)
    width = _usual_width(sample)
    if dialect.delimiter == "\t":
        return replace(dialect, quoted=not _has_bare_quotes(text, width))
    header = next((cells for _, cells in sample if len(cells) == width), [])
    return replace(dialect, spaced=width > 1 and all(name.startswith(" ") for name in header[1:]))


def _sample(text: TextIO, dialect: _Dialect) -> list[GridRow]:
    with suppress(ContentError):  # Under the wrong dialect, a quote may never close.
        return take_sample(row for row in _rows(text, dialect, strict=False) if "".join(row[1]).strip())
    return []


def _usual_width(sample: list[GridRow]) -> int:
    counts = Counter(len(cells) for _, cells in sample)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _fit(text: TextIO, dialect: _Dialect, usual: str) -> tuple[bool, float]:
    """Whether the dialect makes columns of most rows, and the share of the rows that then have the same width."""
    sample = _sample(text, dialect)
    width = _usual_width(sample)
    if width == 1 or not sample:
        return False, dialect.delimiter == usual
    return True, sum(len(cells) == width for _, cells in sample) / len(sample)


def _has_bare_quotes(text: TextIO, width: int) -> bool:
    """Whether a TSV's quotes are part of its text, as in MRPC, and not a writer's, as from pandas or Excel.

    A writer quotes every name, or else just the cells that need it, and leaves no quote outside a quoted cell.
    """
    is_header, written, stray = True, False, False
    for _, line in numbered_lines(text):
        if '"' in line:
            cells = line.split("\t")
            if len(cells) != width:  # A quoted cell holds a tab or a line break, or this is a title.
                if not is_header:
                    return False
                continue
            for cell in cells:
                if _QUOTED_CELL.fullmatch(cell):
                    written |= is_header or bool(_NEEDS_QUOTES.search(cell, 1, len(cell) - 1))
                elif '"' in cell:
                    stray = True
        is_header &= line.count("\t") + 1 != width or not line.strip()
    return (stray or not written) and not _spans_lines(text)


def _spans_lines(text: TextIO) -> bool:
    """Whether quoting is flawless, and some cell has a line break: all that shows it in a file of one column."""
    with suppress(ContentError):
        rows = _rows(text, _Dialect("\t"))
        return sum(len(cells) == 1 and "\n" in cells[0] for _, cells in rows) > 0
    return False
