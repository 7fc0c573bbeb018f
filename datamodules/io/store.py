"""Writing a source's records to the cache once, and finding them there again by their content."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from lightning_lora.cache import Lease, Origin, cache_folder, writing
from lightning_lora.core.files import atomic_path, write_text
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress
from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, Part, Reading, Record, TextUnit, file_digest
from lightning_lora.datamodules.io.records import Key, Number, Shown, as_stored
from lightning_lora.datamodules.io.table import SCHEMA, Manifest
from lightning_lora.errors import InputError

VERSION = 2
"""Goes up when the files change, and also when a reader would give other records for the same input."""

_BATCH_CHARACTERS = 1 << 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_Row = tuple[str, str, int | None]
"""The cells of a row of the Arrow file."""


def stored(
    parts: Sequence[Part], source: str, split: str, text_unit: TextUnit, progress: Progress
) -> tuple[Lease, Manifest]:
    """Return a lease on the Arrow file with the records of ``parts``, which is written if it is missing or damaged.

    The file has all the columns, so it is removed when the job ends, unless the job says that it used them all.

    Args:
        parts: The files or data sets to read.
        source: Says where they are, so that an edited file's entries replace its earlier ones. It may be empty.
        split: The split to take from a part that has several.
        text_unit: What makes a row of plain text.
        progress: Shows the parsing.
    """
    key = fingerprint(str(VERSION), split, text_unit, *(part.digest for part in parts))
    path = cache_folder() / "rows" / f"v{VERSION}" / f"{key}.arrow"
    lease = Lease(path, Origin(source and fingerprint(source, split, text_unit), key))
    if manifest := _intact(path):
        return lease, manifest
    with writing(path, is_temporary=True):
        # Another process may have written it while this one waited.
        return lease, _intact(path) or _write(path, _Collector(split, text_unit), parts, progress)


def _intact(path: Path) -> Manifest | None:
    try:
        saved = json.loads(path.with_suffix(".json").read_bytes())
        manifest = Manifest(**saved["manifest"])
        return manifest if saved["checksum"] == _checksum(path, manifest) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(path: Path, manifest: Manifest) -> str:
    return fingerprint(file_digest(path), json.dumps(asdict(manifest)))


class _Collector:
    """Turns parts into rows of the Arrow file, and gathers what its manifest says about them."""

    def __init__(self, split: str, text_unit: TextUnit) -> None:
        self._split, self._text_unit = split, text_unit
        self._rows = 0
        self._columns: dict[str, object] = {}
        self._kinds: set[tuple[str, type]] = set()
        self._formatted: set[str] = set()
        self._readings: list[Reading] = []
        self._starts: list[int] = []

    def rows(self, parts: Sequence[Part]) -> Iterator[_Row]:
        for part in parts:
            reading = Reading(self._split, self._text_unit)
            self._readings.append(reading)
            self._starts.append(self._rows)
            try:
                yield from self._rows_of(part, reading)
            except ContentError as error:
                raise InputError(error.message(part.name, reading.line_word)) from error
            except OSError as error:
                raise InputError(f"{part.name} could not be read: {first_line(error)}") from error
            if self._rows == self._starts[-1]:
                reading.notes.append("it has no rows")

    def _rows_of(self, part: Part, reading: Reading) -> Iterator[_Row]:
        for row, (line, record) in enumerate(part.records(reading)):
            text = _encode(record)
            # Escapes lengthen the text, so the second measure is the one that counts.
            if (
                len(text) > limits.ROW_CHARACTERS
                and sum(len(str(cell)) for cell in record.values()) > limits.ROW_CHARACTERS
            ):
                raise limits.too_long(line, row=row)
            self._columns |= dict.fromkeys(record)
            self._kinds.update(zip(record, map(type, record.values()), strict=True))
            if len(self._columns) > limits.COLUMNS:
                problem = f"brings the columns to more than {limits.COLUMNS:,}. Give every row the same keys."
                raise ContentError(problem, line, row=row)
            self._rows += 1
            yield text, self._underlying(record) if Shown in map(type, record.values()) else "", line

    def _underlying(self, record: Record) -> str:
        cells = {key: value for key, cell in record.items() if (value := as_stored(cell)) is not ...}
        numbers = {key: cell.number for key, cell in record.items() if isinstance(cell, Shown) and cell.number}
        self._formatted.update(map(str, numbers))
        return _encode({"stored": cells, "numbers": numbers})

    def manifest(self, batch_starts: list[int]) -> Manifest:
        classes: dict[str, list[str]] = {}
        for reading in self._readings:
            for column, names in reading.class_names.items():
                classes[column] = list(dict.fromkeys(classes.get(column, []) + names))
        columns = list(map(str, self._columns))
        parts = zip(self._starts, self._readings, strict=True)
        return Manifest(
            rows=self._rows,
            columns=columns,
            names={str(key): key.written for key in self._columns if isinstance(key, Key)},
            numbers=[key for key in columns if (key, Number) in self._kinds and (key, str) not in self._kinds],
            formatted=sorted(self._formatted),
            totals=[start + position for start, reading in parts for position in reading.totals],
            class_names=classes,
            batch_starts=batch_starts,
            part_starts=self._starts,
            line_words=[reading.line_word for reading in self._readings],
            notes=[reading.notes for reading in self._readings],
        )


def _write(path: Path, collector: _Collector, parts: Sequence[Part], progress: Progress) -> Manifest:
    batch_starts, written = [], 0
    with atomic_path(path) as temporary, temporary.open("wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for batch in _batches(progress(collector.rows(parts), "Reading")):
            writer.write_batch(_record_batch(batch))
            batch_starts.append(written)
            written += len(batch)
    manifest = collector.manifest(batch_starts)
    saved = {"version": VERSION, "checksum": _checksum(path, manifest), "manifest": asdict(manifest)}
    write_text(path.with_suffix(".json"), json.dumps(saved))
    return manifest


def _batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    batch: list[_Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row[0]) + len(row[1])
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _record_batch(rows: list[_Row]) -> pa.RecordBatch:
    """From buffers, because ``pa.array`` imports pandas. The texts are ASCII, so their lengths count bytes."""
    records, underlying, lines = zip(*rows, strict=True)
    numbers = np.array([line or 0 for line in lines], dtype=np.int64)
    line_column = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(numbers)])
    return pa.RecordBatch.from_arrays([_strings(records), _strings(underlying), line_column], schema=SCHEMA)


def _strings(texts: Sequence[str]) -> pa.StringArray:
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer("".join(texts).encode()))
