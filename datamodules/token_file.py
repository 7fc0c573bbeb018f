"""Tokenised rows on disk: an Arrow file that is memory-mapped, and beside it a manifest with its checksum."""

import json
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_lora.datamodules.encoders.base import Encoded
from lightning_lora.files import atomic_path, write_json

_TOKENS = pa.list_(pa.int32())
_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "length": pa.int32(),
        "ids": _TOKENS,
        "bounds": _TOKENS,
        "prompt_length": pa.int32(),
        "second": _TOKENS,
        "label": pa.float64(),
    }
)
_BLOCK_BYTES = 1 << 20

Entry = tuple[int, int, Encoded]
"""A row's id, its length and its tokens."""


class TokenWriter:
    """Takes the rows a chunk at a time. ``summary`` goes into the manifest."""

    def __init__(self, writer: pa.ipc.RecordBatchFileWriter) -> None:
        self._writer = writer
        self.summary: dict[str, Any] = {}

    def write(self, entries: Sequence[Entry]) -> None:
        if entries:
            columns = zip(*((row, length, *encoded) for row, length, encoded in entries), strict=True)
            self._writer.write_batch(pa.record_batch(list(map(list, columns)), schema=_SCHEMA))


@contextmanager
def token_writer(path: Path) -> Iterator[TokenWriter]:
    with atomic_path(path) as temporary:
        with pa.ipc.new_file(str(temporary), _SCHEMA) as arrow:
            writer = TokenWriter(arrow)
            yield writer
        checksum = _checksum(temporary)
    write_json(path.with_suffix(".json"), {"checksum": checksum, "summary": writer.summary})


def saved_summary(path: Path) -> Mapping[str, Any] | None:
    """``None`` if the file is missing or damaged."""
    try:
        manifest = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
        return manifest["summary"] if manifest["checksum"] == _checksum(path) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def read_index(path: Path) -> tuple["array[int]", "array[int]"]:
    """The rows' ids and their lengths."""
    ids, lengths = array("q"), array("i")
    # Not through the map, whose pages would stay resident.
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            chunk = reader.get_batch(index)
            ids.extend(chunk["row"].to_pylist())
            lengths.extend(chunk["length"].to_pylist())
    return ids, lengths


class TokenFile:
    """Gives a row's tokens by its id. A pickle of it holds the path alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._map = pa.memory_map(str(path))  # At once, so that the rows outlast a clearing of the cache.

    def __reduce__(self) -> tuple[type["TokenFile"], tuple[Path]]:
        return TokenFile, (self._path,)

    def __getitem__(self, row: int) -> Encoded:
        chunks, firsts = self._chunks
        chunk = chunks[bisect_right(firsts, row) - 1]
        ids = np.from_dlpack(chunk["row"])
        position = int(ids.searchsorted(row))
        if position == len(ids) or ids[position] != row:
            raise KeyError(row)
        return Encoded(*(chunk[name][position].as_py() for name in Encoded._fields))

    @cached_property
    def _chunks(self) -> tuple[list[pa.RecordBatch], list[int]]:
        reader = pa.ipc.open_file(self._map)
        chunks = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        return chunks, [chunk["row"][0].as_py() for chunk in chunks]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
