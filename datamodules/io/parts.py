"""What passes between a source, the reader of its format, and the store."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

TextUnit = Literal["line", "paragraph", "file"]
Record = dict[str, Any]
NumberedRecords = Iterator[tuple[int | None, Record]]
"""Each record with the line that it starts on, counted from 1, where there are lines."""


@dataclass
class Reading:
    """One part's reading: what is asked for, and what its reader finds besides the records.

    Attributes:
        split: The split to take, if the part holds several.
        notes: What was passed over or guessed. They do not name the part, so they still hold after a file has moved.
        line_word: What the part's user calls a line.
        found_under: The sheet, or the key of a JSON file's outer object, that holds the rows.
        header_line: Where a grid's header is.
        totals: The positions of the rows that sum up other rows. They keep their ids, and their cells are blank.
    """

    split: str
    text_unit: TextUnit = "line"
    notes: list[str] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)
    line_word: str = "line"
    found_under: str | None = None
    header_line: int = 0
    totals: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """A file, or a data set. Parts with the same ``digest`` give the same records.

    Attributes:
        holder: The ``Path`` of the file or of the saved folder, or the ``datasets.Dataset``.
    """

    name: str
    digest: str
    records: Callable[[Reading], NumberedRecords]
    holder: Any = None


class ContentError(Exception):
    """A fault in a part. ``problem`` is a sentence without its subject, which is the part or its ``line``."""

    def __init__(self, problem: str, line: int | None = None, *, row: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.line, self.row = problem, line, row

    def message(self, name: str, line_word: str = "line") -> str:
        if self.line is not None:
            return f"{name}, {line_word} {self.line}, {self.problem}"
        return f"{name} {self.problem}" if self.row is None else f"{name}, row {self.row}, {self.problem}"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
