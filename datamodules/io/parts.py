"""The types that pass between a source, the reader and writer of its format, and the cache.

A *source* is the value of an option such as ``data.train``. Its *parts* are its files or data sets, and a *record* is
one of their rows as a dict.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

TextUnit = Literal["line", "paragraph", "file"]
Record = dict[str, Any]
NumberedRecords = Iterator[tuple[int | None, Record]]
"""Pairs of the line on which a record starts, counted from 1, and the record. A format without lines gives ``None``."""


@dataclass
class ReadContext:
    """The options for reading one part, and what its reader finds out besides the records.

    Attributes:
        split: The split to read, if the part holds several.
        text_unit: How much of a plain text file makes one row.
        warnings: Clauses on what the reader skipped or guessed. They do not name the part, so that a cached warning
            is still right after the file has moved.
        class_names: The class names of each ``ClassLabel`` column.
        line_word: What messages call a line of this part: ``line``, or ``row`` for a spreadsheet.
        rows_key: The name of the sheet, or the key of a JSON file's outer object, that holds the rows.
        header_line: The line of the header in a CSV file or a sheet.
        header_keys: The column key of each cell of that header. It is empty for a cell without a name.
        totals: The positions of the rows that sum up other rows. They keep their ids, and their cells are blank.
    """

    split: str
    text_unit: TextUnit = "line"
    warnings: list[str] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)
    line_word: str = "line"
    rows_key: str | None = None
    header_line: int = 0
    header_keys: list[str] = field(default_factory=list)
    totals: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class CellEdits:
    """New values for some cells of one column.

    A value that another row of the column has is written as that row has it. Any other takes the column's type.

    Attributes:
        column: The column's key, as in ``Table.columns``.
        values: The new cell for each row id, in the form that ``Table.record`` gives: a string for a text, a number or
            the name of a ``ClassLabel``, and otherwise a ``bool``, a list or a dict.
    """

    column: str
    values: Mapping[int, Any]


@dataclass(frozen=True)
class FilterJob:
    """A request to copy one file without some of its rows, and with new values in some of its cells.

    Attributes:
        source: The file to copy.
        output: The open file to write to.
        keep_mask: One byte for each row of the source, which is 1 if the row stays and 0 if not.
        edits: For each column that changes, the new cells of rows that stay, by each row's position in the source.
        context: The options for reading the source.
        warnings: The writer's clauses on how the output differs from the source, apart from what was asked for.
    """

    source: Path
    output: BinaryIO
    keep_mask: bytes
    edits: Sequence[CellEdits]
    context: ReadContext
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FileFormat:
    """The reader and the writers of one file format.

    Attributes:
        read: Yields the records of a file.
        writers: Functions that carry out a ``FilterJob``. They are tried in order until the output reads back as the
            kept rows. A reader infers things such as the quoting from the rows, and may infer something else from
            fewer rows, so a later writer makes those things explicit.
    """

    read: Callable[[Path, ReadContext], NumberedRecords]
    writers: Sequence[Callable[[FilterJob], None]]


@dataclass(frozen=True)
class Part:
    """One file, saved folder or Python object of a source.

    Attributes:
        name: What messages call the part.
        digest: A digest of the content. Parts with equal digests give equal records.
        records: A function that reads the part.
        container: The ``Path`` of the file or folder, or the ``datasets.Dataset``. Other objects have ``None``.
    """

    name: str
    digest: str
    records: Callable[[ReadContext], NumberedRecords]
    container: Any = None


class ContentError(Exception):
    """An error in a part's content, raised by code that does not know the part's name.

    Args:
        problem: The message without its subject, as in ``"has two columns named 'a'. Rename one."``.
        line: The line that the problem is on, counted from 1.
        row: The position of the row that has the problem, counted from 0, for a format without lines.
    """

    def __init__(self, problem: str, line: int | None = None, *, row: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.line = line
        self.row = row

    def message(self, name: str, line_word: str = "line") -> str:
        """Return the whole message, with the part's ``name`` and the line as its subject.

        Example:
            >>> ContentError("is not valid JSON.", 3).message("train.jsonl")
            'train.jsonl, line 3, is not valid JSON.'
        """
        if self.line is not None:
            return f"{name}, {line_word} {self.line}, {self.problem}"
        if self.row is not None:
            return f"{name}, row {self.row}, {self.problem}"
        return f"{name} {self.problem}"


def file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
