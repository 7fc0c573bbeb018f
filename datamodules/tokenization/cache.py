"""The format in which tokenised rows lie in the cache, and access to them by row id."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence

import pyarrow as pa

from lightning_lora.cache.arrow_files import ArrowFile
from lightning_lora.datamodules.tokenization.encoders.base import Encoded

_INTEGERS = pa.list_(pa.int32())
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "length": pa.int32(),
        "ids": _INTEGERS,
        "bounds": _INTEGERS,
        "prompt_length": pa.int32(),
        "second": _INTEGERS,
        "label": pa.float64(),
        "classes": _INTEGERS,
    }
)
"""The columns of the Arrow file: a row's id, its number of tokens, and the fields of ``Encoded``."""


def to_record_batch(rows: Sequence[tuple[int, int, Encoded]]) -> pa.RecordBatch:
    """Return a record batch for one or more rows, each given as its id, its length and its tokens."""
    columns = zip(*((row, length, *encoded) for row, length, encoded in rows), strict=True)
    return pa.record_batch(list(map(list, columns)), schema=SCHEMA)


class TokenCache:
    """Maps a row's id to its tokens, which stay on disk.

    Attributes:
        ids: The rows' ids, ascending.
        lengths: Each row's number of tokens, in the order of ``ids``.
    """

    def __init__(self, file: ArrowFile) -> None:
        self._file = file
        self.ids = array("q")
        self.lengths = array("i")
        for batch in file.batches():
            self.ids.extend(batch["row"].to_pylist())
            self.lengths.extend(batch["length"].to_pylist())

    def __getitem__(self, row: int) -> Encoded:
        position = bisect_right(self.ids, row) - 1
        if position < 0 or self.ids[position] != row:
            raise KeyError(row)
        return Encoded(*self._file.cells(position, *Encoded._fields))
