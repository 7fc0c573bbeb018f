"""Access to a source's rows in the cache.

A *source* is the value of an option such as ``data.train``, and its *parts* are its files or data sets. A *lease*
protects an entry of the cache from removal.

Each cached row has a ``record``, which is JSON text, a ``line``, and an ``underlying`` text. That text is empty unless
a spreadsheet displays other values than it stores. It is then JSON, with the stored record under ``stored`` and the
exact values of formatted numbers under ``numbers``.
"""

import copy
import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from lightning_lora.cache import Lease, cache_folder
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.permissions import SourceFiles
from lightning_lora.datamodules.io.parts import Record
from lightning_lora.datamodules.io.store import StoredRows


class Table:
    """The rows of a source by their ids, which are their positions in the whole source, counted from 0.

    The rows stay on disk, and a pickle of a table holds only their path.

    Attributes:
        name: What messages call the source.
        columns: The column keys, in order of first appearance.
        cache_key: A digest that changes when the files or the readers do. It must not be stored with a run.
        class_names: The class names of each ``ClassLabel`` column, whose cells hold those names.
        totals: The ids of a spreadsheet's rows that sum up other rows. Their cells are blank.
    """

    def __init__(self, name: str, part_names: list[str], stored: StoredRows, source_files: SourceFiles) -> None:
        self.name = name
        self.columns = stored.metadata.columns
        self.cache_key = stored.lease.path.stem
        self.class_names = stored.metadata.class_names
        self.totals = stored.metadata.totals
        self._part_names = part_names
        self._file, self._metadata, self._lease = stored
        self._source_files = source_files  # While this object lives, results get the permissions of these files.
        self._derived_leases: dict[Path, Lease] = {}
        self._exact_column: str | None = None

    def __len__(self) -> int:
        return self._metadata.rows

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the records as the source stores them. Runs record it, so its definition must not change."""
        digest = hashlib.sha256()
        for record in self.stored_records():
            digest.update(json.dumps(record, sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def cache_entry(self, folder: str, *settings: str, suffix: str = "") -> Lease:
        """Lease the cache entry for something that is derived from these rows, for as long as the table lives.

        Args:
            folder: The cache's folder for such entries: ``tokens``, ``labels`` or ``pieces``.
            settings: Everything besides the rows that decides the entry's content.
            suffix: The suffix of the entry's main file.
        """
        path = cache_folder() / folder / f"{fingerprint(self.cache_key, *settings)}{suffix}"
        if path not in self._derived_leases:
            self._derived_leases[path] = Lease(path, self._lease.origin)
        return self._derived_leases[path]

    def keep_cached(self) -> None:
        """Leave the parsed rows in the cache for later jobs. Call this only if the job uses all their columns."""
        self._lease.keep()

    def with_exact_numbers(self, column: str) -> Self:
        """Return a view of the table in which ``column`` has a workbook's exact numbers, and not their formatted text.

        A cell that displays ``26%`` then reads ``0.255``. If the column has no such cell, the table itself is returned.
        """
        if column not in self._metadata.formatted_columns:
            return self
        view = copy.copy(self)
        view._exact_column = column
        view.cache_key = fingerprint(self._lease.path.stem, column)
        return view

    def record(self, row: int) -> Record:
        """Return the row with this id, with a spreadsheet's cells as it displays them."""
        record = json.loads(self._cell(row, "record"))
        if self._exact_column is None:
            return record
        return self._with_exact_number(record, self._cell(row, "underlying"))

    def records(self) -> Iterator[Record]:
        """Yield all the rows, with a spreadsheet's cells as it displays them."""
        for record, underlying in self._rows():
            yield record if self._exact_column is None else self._with_exact_number(record, underlying)

    def stored_records(self) -> Iterator[Record]:
        """Yield all the rows, with a spreadsheet's cells as it stores them: unformatted, with errors and totals."""
        for record, underlying in self._rows():
            yield json.loads(underlying)["stored"] if underlying else record

    def in_original_form(self, record: Record) -> Record:
        """Return a record with the file's own column names, and with the numbers of numeric columns as numbers."""
        cells = dict(record)
        for key in cells.keys() & self._metadata.number_columns:
            with suppress(TypeError, ValueError, OverflowError):
                number = json.loads(cells[key])
                if math.isfinite(number):
                    cells[key] = number
        return {self._metadata.original_names.get(key, key): cell for key, cell in cells.items()}

    def part_rows(self) -> list[range]:
        """Return the range of row ids of each part."""
        return [range(start, stop) for start, stop in pairwise([*self._metadata.part_starts, len(self)])]

    def origin(self, row: int) -> tuple[str, int | None]:
        """Return a row's file, and its line or spreadsheet row counted from 1, if the format has those."""
        return self._part_names[self._part_index(row)], self._cell(row, "line") or None

    def place(self, row: int) -> str:
        """Return where the user finds a row, for a message: ``line 7``, or ``row 6`` in a format without lines.

        Both are given if several rows share the line, and the file is named if the source has several.
        """
        part = self._part_index(row)
        name, line = self.origin(row)
        place = f"row {row - self._metadata.part_starts[part]}"
        if line is not None:
            line_place = f"{self._metadata.line_words[part]} {line}"
            place = f"{line_place} ({place})" if self._shares_line(row, line) else line_place
        return place if len(self._part_names) == 1 else f"{name} {place}"

    def _shares_line(self, row: int, line: int) -> bool:
        neighbours = [other for other in (row - 1, row + 1) if 0 <= other < len(self)]
        part = self._part_index(row)
        return any(self._part_index(other) == part and self._cell(other, "line") == line for other in neighbours)

    def _rows(self) -> Iterator[tuple[Record, str]]:
        return chain.from_iterable(map(_parse_batch, self._file.batches()))

    def _with_exact_number(self, record: Record, underlying: str) -> Record:
        numbers = json.loads(underlying)["numbers"] if underlying else {}
        return record | {key: number for key, number in numbers.items() if key == self._exact_column}

    def _part_index(self, row: int) -> int:
        return bisect_right(self._metadata.part_starts, row) - 1

    def _cell(self, row: int, column: str) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(f"{self.name} has no row {row}.")
        (cell,) = self._file.cells(row, column)
        return cell


def _parse_batch(batch: pa.RecordBatch) -> Iterator[tuple[Record, str]]:
    """Parse a batch's records in one call. Neither the batch nor its text stays in memory while they are used."""
    records = json.loads(f"[{','.join(batch['record'].to_pylist())}]")
    return zip(records, batch["underlying"].to_pylist(), strict=True)
