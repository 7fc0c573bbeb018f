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

import pyarrow as pa

from lightning_lora.core.files import atomic_path, write_json
from lightning_lora.datamodules.tokenization.encoders.base import Encoded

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
        "classes": _TOKENS,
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


class TokenCache:
    """Gives a row's tokens by its id. A pickle of it holds no tokens.

    Attributes:
        ids: The rows' ids, ascending.
        lengths: Their lengths.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.ids, self.lengths = array("q"), array("i")
        self._chunk_starts: list[int] = []
        # Read, not mapped: the pages of a mapped file would stay resident.
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file)
            for chunk in map(reader.get_batch, range(reader.num_record_batches)):
                self._chunk_starts.append(len(self.ids))
                self.ids.extend(chunk["row"].to_pylist())
                self.lengths.extend(chunk["length"].to_pylist())
        _ = self._mapped  # Once it is mapped, the file outlasts even the deletion of the cache's folder.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    def __getitem__(self, row: int) -> Encoded:
        position = bisect_right(self.ids, row) - 1
        if position < 0 or self.ids[position] != row:
            raise KeyError(row)
        index = bisect_right(self._chunk_starts, position) - 1
        chunk, offset = self._mapped.get_batch(index), position - self._chunk_starts[index]
        return Encoded(*(chunk[name][offset].as_py() for name in Encoded._fields))

    @cached_property
    def _mapped(self) -> pa.RecordBatchFileReader:
        return pa.ipc.open_file(pa.memory_map(str(self._path)))


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
