"""Cache entries that are Arrow files: written once, verified by a checksum, and read through a memory map.

An entry is ``<key>.arrow`` with ``<key>.json``, which holds the writer's metadata and a checksum of both. A
*lease* is a process's claim on an entry, which keeps other jobs from removing it.
"""

import json
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_lora.cache.entries import VARIABLE
from lightning_lora.cache.leases import lock_for_writing
from lightning_lora.core.files import atomic_path, write_text
from lightning_lora.errors import InputError

AppendBatch = Callable[[pa.RecordBatch], None]
"""A function that adds a batch of rows to the file that is being written."""

_BLOCK_BYTES = 1 << 20


class ArrowFile:
    """An Arrow file in the cache, whose rows can be read by position. A pickle of this object holds no rows.

    Args:
        path: The file.
        source_name: What error messages call the data that the file was made from.
        batch_starts: The position of the first row of each record batch.
    """

    def __init__(self, path: Path, source_name: str, batch_starts: list[int]) -> None:
        self._path = path
        self._source_name = source_name
        self._batch_starts = batch_starts
        # A file that is mapped stays readable even if the cache's folder is deleted, so it is mapped at once.
        self._mapped = pa.ipc.open_file(self._open(pa.memory_map))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def cells(self, position: int, *columns: str) -> list[Any]:
        """Return the given columns of the row at ``position``, as Python values."""
        if self._mapped is None:
            self._mapped = pa.ipc.open_file(self._open(pa.memory_map))
        index = bisect_right(self._batch_starts, position) - 1
        batch = self._mapped.get_batch(index)
        offset = position - self._batch_starts[index]
        return [batch[column][offset].as_py() for column in columns]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield all the record batches. They are read and not mapped, since mapped pages would stay resident."""
        with self._open(pa.OSFile) as file:
            reader = pa.ipc.open_file(file)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index)

    def _open(self, opener: Callable[[str], pa.NativeFile]) -> pa.NativeFile:
        try:
            return opener(str(self._path))
        except FileNotFoundError as error:
            raise InputError(
                f"The rows of {self._source_name} are no longer in the cache, at {self._path}. Start again, "
                f"with {VARIABLE} set to a folder that nothing clears during a run."
            ) from error


def open_or_write(
    path: Path,
    schema: pa.Schema,
    write: Callable[[AppendBatch], dict[str, Any]],
    *,
    source_name: str,
    is_temporary: bool = False,
) -> tuple[ArrowFile, dict[str, Any]]:
    """Open a cache entry, after writing it if it is missing or damaged.

    If several processes ask at once, one writes the entry while the others wait.

    Args:
        path: The Arrow file, on which the caller holds a lease.
        schema: The file's columns.
        write: A function that passes every batch to its argument, and returns metadata that JSON can hold.
        source_name: What error messages call the data that the file is made from.
        is_temporary: Whether a new entry is removed when its last lease ends.

    Returns:
        The file, and the metadata that ``write`` returned when the file was made.
    """
    index = _read_index(path)
    if index is None:
        with lock_for_writing(path, is_temporary):
            index = _read_index(path) or _write_entry(path, schema, write)
    return ArrowFile(path, source_name, index["batch_starts"]), index["metadata"]


def _read_index(path: Path) -> dict[str, Any] | None:
    """Return an entry's batch starts and metadata, or ``None`` if either of its files is missing or damaged."""
    try:
        saved = json.loads(path.with_suffix(".json").read_bytes())
        return saved["index"] if saved["checksum"] == _checksum(path, saved["index"]) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _write_entry(path: Path, schema: pa.Schema, write: Callable[[AppendBatch], dict[str, Any]]) -> dict[str, Any]:
    """Write an entry's two files, and return what :func:`_read_index` would."""
    bounds = [0]
    with atomic_path(path) as temporary, temporary.open("wb") as file, pa.ipc.new_file(file, schema) as writer:

        def append(batch: pa.RecordBatch) -> None:
            writer.write_batch(batch)
            bounds.append(bounds[-1] + len(batch))

        metadata = write(append)
    index = {"batch_starts": bounds[:-1], "metadata": metadata}
    text = json.dumps({"checksum": _checksum(path, index), "index": index})
    write_text(path.with_suffix(".json"), text)
    return json.loads(text)["index"]  # The writer gets what later readers do, such as lists in place of tuples.


def _checksum(path: Path, index: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(index).encode())
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
