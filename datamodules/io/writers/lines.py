"""The formats whose rows are whole lines: plain text, CSV and TSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from lightning_lora.datamodules.io.delimited import open_grid
from lightning_lora.datamodules.io.grids import GridRow, grid_records
from lightning_lora.datamodules.io.text import read_text
from lightning_lora.datamodules.io.writers.cuts import Cut


def cut_text(cut: Cut) -> None:
    _copy_lines(cut, (_lines(line, [record["text"]]) for line, record in read_text(cut.source, cut.reading)))


def cut_delimited(cut: Cut, usual: str) -> None:
    with open_grid(cut.source, cut.reading, usual) as (grid, _):
        _copy_lines(cut, (_lines(line, cells) for line, cells in _data_rows(grid, cut)))


def quote_delimited(cut: Cut, usual: str) -> None:
    """The header and the rows alone, with every cell in quotes, which leaves a reader nothing to guess."""
    with open_grid(cut.source, cut.reading, usual) as (grid, delimiter), cut.texts() as (original, output):
        first = original.readline()
        ending = first[len(first.rstrip("\r\n")) :]
        writer = csv.writer(output, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator=ending)
        rows = _data_rows(grid, cut, with_header=True)
        writer.writerows(cells for _, cells in compress(rows, b"\1" + cut.wanted))
    cut.notes.append("every cell was put in quotes, and any title left out, or these rows alone would be misread")


def _data_rows(grid: Iterable[GridRow], cut: Cut, with_header: bool = False) -> Iterator[GridRow]:
    """The cells behind each record. The reader looks some rows ahead, so they wait here until it has judged them."""
    waiting: dict[int, Sequence[str]] = {}

    def watched() -> Iterator[GridRow]:
        for line, cells in grid:
            if cells:
                waiting[line] = cells
            yield line, cells

    for position, (line, _) in enumerate(grid_records(watched(), cut.reading)):
        if with_header and position == 0:
            yield cut.reading.header_line, waiting[cut.reading.header_line]
        yield line or 0, waiting.pop(line or 0)


def _lines(start: int | None, cells: Sequence[str]) -> range:
    return range(start or 0, (start or 0) + 1 + sum(cell.count("\n") for cell in cells))


def _copy_lines(cut: Cut, rows: Iterable[range]) -> None:
    """A row that stood between blank lines takes those after it along, so that they do not pile up."""
    unwanted = (lines for lines, stays in zip(rows, cut.wanted, strict=True) if not stays)
    gap = next(unwanted, None)
    after_blank, after_gap = True, False
    with cut.texts() as (original, output):
        for number, line in enumerate(original, start=1):
            if gap and number in gap:
                after_gap = True
                if number == gap[-1]:
                    gap = next(unwanted, None)
            elif not (after_gap and after_blank and line.isspace()):
                output.write(line)
                after_blank, after_gap = line.isspace(), False
