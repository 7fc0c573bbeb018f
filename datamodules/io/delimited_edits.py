"""Changing cells in the text of a row of a CSV or TSV file, and leaving every other character as it is."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from lightning_lora.datamodules.io.edits import cell_text, cells_of_row
from lightning_lora.datamodules.io.grids import column_indices
from lightning_lora.datamodules.io.parts import FilterJob
from lightning_lora.datamodules.io.streams import BOM


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    has_quoting: bool = True
    has_space_after_delimiter: bool = False

    def split(self, row: str) -> list[tuple[str, str]]:
        """Return, for each cell of a row, the spaces that a reader skips and the cell's text with its quotes.

        Example:
            >>> Dialect(",", has_space_after_delimiter=True).split('a, "b, c",')
            [('', 'a'), (' ', '"b, c"'), ('', '')]
        """
        return self._cell_pattern.findall(row + self.delimiter)

    def quote(self, text: str, always: bool) -> str:
        """Put a cell in quotes if it needs them, or ``always``, provided that the file has quoting."""
        if self.has_quoting and (always or self.needs_quotes(text)):
            return '"' + text.replace('"', '""') + '"'
        return text

    def needs_quotes(self, text: str) -> bool:
        """Return whether a cell would be misread without quotes."""
        would_lose_space = self.has_space_after_delimiter and text.startswith(" ")
        return would_lose_space or any(character in text for character in f'{self.delimiter}"\r\n')

    @cached_property
    def _cell_pattern(self) -> re.Pattern[str]:
        delimiter = re.escape(self.delimiter)
        spaces = " *+" if self.has_space_after_delimiter else ""
        quoted = '"(?:[^"]++|"")*+"|' if self.has_quoting else ""
        return re.compile(f"({spaces})({quoted}[^{delimiter}]*+){delimiter}")


def edited_lines(job: FilterJob, rows: Iterable[tuple[range, Sequence[str], str]], dialect: Dialect) -> dict[int, str]:
    """Return the new text of each line of the rows that get a new cell.

    A value that another row has is written as that row has it. A row's whole text goes to its first line.

    Args:
        job: The edits, and the context that reading ``rows`` fills in.
        rows: The line numbers, the cells and the text of each row of the file.
        dialect: The file's dialect.
    """
    wanted = {cell_text(value) for edits in job.edits for value in edits.values.values()}
    text_of_cell: dict[str, str] = {}
    is_always_quoted = None  # The first cell of those columns that needs no quotes shows this.
    rows_to_edit = []
    indices: dict[str, list[int]] = {}
    for position, (lines, cells, text) in enumerate(rows):
        indices = indices or {edits.column: column_indices(job.context, edits.column) for edits in job.edits}
        for index in chain.from_iterable(indices.values()):
            cell = cells[index] if index < len(cells) else ""
            shows_quoting = is_always_quoted is None and not dialect.needs_quotes(cell)
            if cell and (cell in wanted or shows_quoting):
                wanted.discard(cell)
                _, row, _ = _strip(text)
                _, text_of_cell[cell] = dialect.split(row)[index]
                if shows_quoting:
                    is_always_quoted = text_of_cell[cell] != cell
        if new_cells := cells_of_row(job.edits, position).items():
            by_index = {index: cell_text(value) for column, value in new_cells for index in indices[column]}
            rows_to_edit.append((lines, text, by_index))

    new_lines: dict[int, str] = {}
    for lines, text, by_index in rows_to_edit:
        before, row, after = _strip(text)
        pieces = dialect.split(row)
        pieces += [(" " if dialect.has_space_after_delimiter else "", "")] * (max(by_index) + 1 - len(pieces))
        for index, cell in by_index.items():
            spaces, _ = pieces[index]
            pieces[index] = spaces, text_of_cell.get(cell) or dialect.quote(cell, always=bool(is_always_quoted))
        new_lines |= dict.fromkeys(lines, "")
        new_lines[lines.start] = before + dialect.delimiter.join(map("".join, pieces)) + after
    return new_lines


def _strip(text: str) -> tuple[str, str, str]:
    """Split a row's text into any byte-order mark, its cells, and any Ctrl-Z with the line ending."""
    start = len(text) - len(text.lstrip(BOM))
    end = len(text.rstrip("\r\n").rstrip("\x1a"))
    return text[:start], text[start:end], text[end:]
