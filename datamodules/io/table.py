"""A source's rows, as they lie in the cache."""

import copy
import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from lightning_lora.cache import VARIABLE, Lease, cache_folder
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.permissions import SourceFiles
from lightning_lora.datamodules.io.parts import Record
from lightning_lora.errors import InputError

SCHEMA = pa.schema([("record", pa.string()), ("underlying", pa.string()), ("line", pa.int64())])
"""Rows differ in their keys and types, so each is kept as JSON text. Line 0 stands for none.

``underlying`` is empty unless the row has ``Shown`` cells. It then has the record as ``stored``, and their ``numbers``.
"""


@dataclass(frozen=True)
class Manifest:
    """What is known about an Arrow file of rows.

    Attributes:
        names: The columns' names as they were written, where those are not their keys.
        numbers: The columns whose texts were all numbers.
        formatted: The columns with a number that a workbook shows in a format.
        totals: The ids of the rows that sum up other rows.
        batch_starts: The first row of each of the file's batches.
        part_starts: The first row of each part. ``line_words`` and ``notes`` also go by part.
    """

    rows: int
    columns: list[str]
    names: dict[str, str]
    numbers: list[str]
    formatted: list[str]
    totals: list[int]
    class_names: dict[str, list[str]]
    batch_starts: list[int]
    part_starts: list[int]
    line_words: list[str]
    notes: list[list[str]]


class Table:
    """Rows by id, which is their position in the whole source. A pickled table holds a path and no rows.

    Attributes:
        name: What messages call the source.
        columns: The rows' column keys, in order of first appearance.
        cache_key: Changes when the files or the readers do, so it must not be stored with a run.
        class_names: The classes of each ``ClassLabel`` column, whose cells hold those names.
        totals: The ids of a spreadsheet's rows that sum up other rows. Their cells are blank.
    """

    def __init__(self, name: str, part_names: list[str], lease: Lease, manifest: Manifest, files: SourceFiles) -> None:
        self.name, self.cache_key = name, lease.path.stem
        self.columns, self.class_names, self.totals = manifest.columns, manifest.class_names, manifest.totals
        self._number_column: str | None = None
        self._part_names, self._path, self._manifest = part_names, lease.path, manifest
        self._lease, self._files = lease, files
        self._derived: dict[Path, Lease] = {}
        # Once it is mapped, the file outlasts even the deletion of the cache's folder.
        _ = self._mapped

    def __len__(self) -> int:
        return self._manifest.rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the records as the source stores them. Runs record it, so this form has to stay."""
        digest = hashlib.sha256()
        for record in self.stored_records():
            digest.update(json.dumps(record, sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def cache_entry(self, kind: str, *settings: str, suffix: str = "") -> Lease:
        """Lease the cache's entry for something that is made from these rows, for as long as the table lives.

        Args:
            kind: The cache's folder for such entries: ``tokens``, ``labels`` or ``pieces``.
            settings: Everything besides the rows that decides the entry's content.
            suffix: That of the entry's main file.
        """
        path = cache_folder() / kind / f"{fingerprint(self.cache_key, *settings)}{suffix}"
        if path not in self._derived:
            self._derived[path] = Lease(path, self._lease.origin)
        return self._derived[path]

    def keep_cached(self) -> None:
        """Leave the parsed rows in the cache for later jobs. Call this only if the job uses all their columns."""
        self._lease.keep()

    def with_numbers(self, column: str) -> Self:
        """Return these rows with the exact numbers of ``column``, where a workbook shows them in a format.

        A cell that shows ``26%`` then reads ``0.255``. If the column has no such cell, this is the table itself.
        """
        if column not in self._manifest.formatted:
            return self
        table = copy.copy(self)
        table._number_column, table.cache_key = column, fingerprint(self._path.stem, column)
        return table

    def record(self, row: int) -> Record:
        record = json.loads(self._cell(row, "record"))
        return record if self._number_column is None else self._with_number(record, self._cell(row, "underlying"))

    def records(self) -> Iterator[Record]:
        """Yield the rows, with a spreadsheet's cells as it shows them."""
        for record, underlying in self._rows():
            yield record if self._number_column is None else self._with_number(record, underlying)

    def stored_records(self) -> Iterator[Record]:
        """Yield the rows, with a spreadsheet's cells as its file stores them: unformatted, with errors and totals."""
        for record, underlying in self._rows():
            yield json.loads(underlying)["stored"] if underlying else record

    def as_written(self, record: Record) -> Record:
        """With the columns' own names, and with numbers as numbers."""
        cells = dict(record)
        for key in cells.keys() & self._manifest.numbers:
            with suppress(TypeError, ValueError, OverflowError):
                cells[key] = number if math.isfinite(number := json.loads(cells[key])) else cells[key]
        return {self._manifest.names.get(key, key): cell for key, cell in cells.items()}

    def part_rows(self) -> list[range]:
        """The ids of each part's rows."""
        return [range(*ends) for ends in pairwise([*self._manifest.part_starts, len(self)])]

    def origin(self, row: int) -> tuple[str, int | None]:
        """The row's file, and its line or its row in a sheet, counted from 1, where there are such."""
        return self._part_names[self._part(row)], self._cell(row, "line") or None

    def place(self, row: int) -> str:
        """Where the user finds the row: its line, or else its position in its file, counted from 0."""
        part, (name, line) = self._part(row), self.origin(row)
        position = f"row {row - self._manifest.part_starts[part]}"
        place = position if line is None else f"{self._manifest.line_words[part]} {line}"
        neighbours = (other for other in (row - 1, row + 1) if 0 <= other < len(self) and self._part(other) == part)
        if line is not None and any(self._cell(other, "line") == line for other in neighbours):
            place += f" ({position})"
        return place if len(self._part_names) == 1 else f"{name} {place}"

    def _rows(self) -> Iterator[tuple[Record, str]]:
        # Read, not mapped: the pages of a mapped file would count towards the process's memory.
        with self._open(pa.OSFile) as file:
            reader = pa.ipc.open_file(file)
            for index in range(reader.num_record_batches):
                yield from _parsed(reader.get_batch(index))

    def _with_number(self, record: Record, underlying: str) -> Record:
        numbers = json.loads(underlying)["numbers"] if underlying else {}
        return record | {key: number for key, number in numbers.items() if key == self._number_column}

    def _part(self, row: int) -> int:
        return bisect_right(self._manifest.part_starts, row) - 1

    def _cell(self, row: int, column: str) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(f"{self.name} has no row {row}.")
        index = bisect_right(self._manifest.batch_starts, row) - 1
        return self._mapped.get_batch(index)[column][row - self._manifest.batch_starts[index]].as_py()

    @cached_property
    def _mapped(self) -> pa.RecordBatchFileReader:
        return pa.ipc.open_file(self._open(pa.memory_map))

    def _open(self, opener: Callable[[str], pa.NativeFile]) -> pa.NativeFile:
        try:
            return opener(str(self._path))
        except FileNotFoundError as error:
            raise InputError(
                f"The rows of {self.name} are no longer in the cache, at {self._path}. Start again, "
                f"with {VARIABLE} set to a folder that nothing clears during a run."
            ) from error


def _parsed(batch: pa.RecordBatch) -> Iterator[tuple[Record, str]]:
    """Parse a batch's records in one call. Neither the batch nor its text stays in memory while they are used."""
    records = json.loads(f"[{','.join(batch['record'].to_pylist())}]")
    return zip(records, batch["underlying"].to_pylist(), strict=True)
