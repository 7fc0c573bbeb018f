"""Writing a source's records to the cache once, and finding them there again by their content.

``parts.py`` defines *source*, *part* and *record*.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_lora.cache import Lease, Origin, cache_folder
from lightning_lora.cache.arrow_files import AppendBatch, ArrowFile, open_or_write
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress
from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, Part, ReadContext, Record, TextUnit
from lightning_lora.datamodules.io.records import DisplayedText, NormalizedKey, NumberText, stored_value
from lightning_lora.errors import InputError

VERSION = 3
"""Increase this when the cached files change, and also when a reader would give other records for the same input."""

_SCHEMA = pa.schema([("record", pa.string()), ("underlying", pa.string()), ("line", pa.int64())])
"""The columns of the Arrow file.

Rows differ in their keys and types, so ``record`` is JSON text. ``underlying`` is empty unless the record has
``DisplayedText`` cells. It is then a JSON object with the record as the file stores it under ``stored``, and the exact
values of formatted numbers under ``numbers``. ``line`` is 0 for a format without lines.
"""

_BATCH_CHARACTERS = 1 << 20
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_ArrowRow = tuple[str, str, int | None]


@dataclass(frozen=True)
class TableMetadata:
    """What was found out about a source while its rows were stored.

    Attributes:
        rows: The number of rows.
        columns: The column keys, in order of first appearance.
        original_names: The name that the file has for each column key, where the two differ.
        number_columns: The columns in which every cell with text was a number.
        formatted_columns: The columns with a number that a workbook displays in a format.
        totals: The ids of the rows that sum up other rows.
        class_names: The class names of each ``ClassLabel`` column.
        part_starts: The id of the first row of each part.
        line_words: For each part, what messages call one of its lines.
        warnings: For each part, its reader's warnings.
    """

    rows: int
    columns: list[str]
    original_names: dict[str, str]
    number_columns: list[str]
    formatted_columns: list[str]
    totals: list[int]
    class_names: dict[str, list[str]]
    part_starts: list[int]
    line_words: list[str]
    warnings: list[list[str]]


class StoredRows(NamedTuple):
    """A source's Arrow file in the cache, its metadata, and the lease that keeps it there."""

    file: ArrowFile
    metadata: TableMetadata
    lease: Lease


def store_rows(
    parts: Sequence[Part], name: str, location: str, split: str, text_unit: TextUnit, progress: Progress
) -> StoredRows:
    """Find the records of ``parts`` in the cache, or parse them into it.

    The file has every column, including any with private data that the job does not use. It is therefore removed when
    the job ends, unless the job calls ``Table.keep_cached``.

    Args:
        parts: The files or data sets to read.
        name: What messages call the source.
        location: A text that identifies the source's paths, so that the entries of an edited file replace its earlier
            ones. It is empty for rows from Python.
        split: The split to take from a part that has several.
        text_unit: How much of a plain text file makes one row.
        progress: Shows the progress of parsing.
    """

    def write(append: AppendBatch) -> dict[str, Any]:
        encoder = _RowEncoder(split, text_unit)
        for batch in _batches(progress(encoder.encode(parts), "Reading")):
            append(_to_record_batch(batch))
        return asdict(encoder.metadata())

    key = fingerprint(str(VERSION), split, text_unit, *(part.digest for part in parts))
    path = cache_folder() / "rows" / f"v{VERSION}" / f"{key}.arrow"
    location_digest = fingerprint(location, split, text_unit) if location else ""
    lease = Lease(path, Origin(location_digest, key))
    file, metadata = open_or_write(path, _SCHEMA, write, source_name=name, is_temporary=True)
    return StoredRows(file, TableMetadata(**metadata), lease)


class _RowEncoder:
    """Turns parts into rows of the Arrow file, and collects the metadata about them."""

    def __init__(self, split: str, text_unit: TextUnit) -> None:
        self._split = split
        self._text_unit = text_unit
        self._rows = 0
        self._columns: dict[str, object] = {}  # Only the keys are used, as an ordered set.
        self._column_types: set[tuple[str, type]] = set()  # Each column, with each type that its cells have had.
        self._formatted_columns: set[str] = set()
        self._contexts: list[ReadContext] = []
        self._part_starts: list[int] = []

    def encode(self, parts: Sequence[Part]) -> Iterator[_ArrowRow]:
        """Read the parts in order, and yield the three cells of each row of the Arrow file."""
        for part in parts:
            context = ReadContext(self._split, self._text_unit)
            self._contexts.append(context)
            self._part_starts.append(self._rows)
            try:
                yield from self._encode_part(part, context)
            except ContentError as error:
                raise InputError(error.message(part.name, context.line_word)) from error
            except OSError as error:
                raise InputError(f"{part.name} could not be read: {first_line(error)}") from error
            if self._rows == self._part_starts[-1]:
                context.warnings.append("it has no rows")

    def metadata(self) -> TableMetadata:
        """Return the metadata of the rows that were encoded."""
        class_names: dict[str, list[str]] = {}
        totals = []
        for start, context in zip(self._part_starts, self._contexts, strict=True):
            totals += [start + position for position in context.totals]
            for column, names in context.class_names.items():
                class_names[column] = list(dict.fromkeys(class_names.get(column, []) + names))
        columns = list(map(str, self._columns))
        types = self._column_types
        return TableMetadata(
            rows=self._rows,
            columns=columns,
            original_names={str(key): key.original for key in self._columns if isinstance(key, NormalizedKey)},
            number_columns=[key for key in columns if (key, NumberText) in types and (key, str) not in types],
            formatted_columns=sorted(self._formatted_columns),
            totals=totals,
            class_names=class_names,
            part_starts=self._part_starts,
            line_words=[context.line_word for context in self._contexts],
            warnings=[context.warnings for context in self._contexts],
        )

    def _encode_part(self, part: Part, context: ReadContext) -> Iterator[_ArrowRow]:
        for row, (line, record) in enumerate(part.records(context)):
            text = _to_json(record)
            # Escapes lengthen the JSON text, so its length is only a quick first test.
            may_be_too_long = len(text) > limits.ROW_CHARACTERS
            if may_be_too_long and sum(len(str(cell)) for cell in record.values()) > limits.ROW_CHARACTERS:
                raise limits.too_long_error(line, row=row)
            self._columns |= dict.fromkeys(record)
            self._column_types.update(zip(record, map(type, record.values()), strict=True))
            if len(self._columns) > limits.COLUMNS:
                problem = f"brings the columns to more than {limits.COLUMNS:,}. Give every row the same keys."
                raise ContentError(problem, line, row=row)
            self._rows += 1
            underlying = self._encode_underlying(record) if DisplayedText in map(type, record.values()) else ""
            yield text, underlying, line

    def _encode_underlying(self, record: Record) -> str:
        """Return a record's cell in the column ``underlying``, which ``_SCHEMA`` describes."""
        # A stored value of `...` means that the file has no cell at that place.
        stored = {key: value for key, cell in record.items() if (value := stored_value(cell)) is not ...}
        numbers = {key: cell.number for key, cell in record.items() if isinstance(cell, DisplayedText) and cell.number}
        self._formatted_columns.update(map(str, numbers))
        return _to_json({"stored": stored, "numbers": numbers})


def _batches(rows: Iterable[_ArrowRow]) -> Iterator[list[_ArrowRow]]:
    batch: list[_ArrowRow] = []
    characters = 0
    for row in rows:
        batch.append(row)
        record, underlying, _line = row
        characters += len(record) + len(underlying)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _to_record_batch(rows: list[_ArrowRow]) -> pa.RecordBatch:
    """Build a record batch from buffers, because ``pa.array`` imports pandas, which is slow to load."""
    records, underlying, lines = zip(*rows, strict=True)
    line_numbers = np.array([line or 0 for line in lines], dtype=np.int64)
    line_column = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(line_numbers)])
    return pa.RecordBatch.from_arrays([_ascii_array(records), _ascii_array(underlying), line_column], schema=_SCHEMA)


def _ascii_array(texts: Sequence[str]) -> pa.StringArray:
    """Build an Arrow array of ASCII strings, whose lengths in characters are their lengths in bytes."""
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer("".join(texts).encode()))
