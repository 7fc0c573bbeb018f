"""A split is ``{split}_0.bin`` with ``{split}_0.idx``, then ``{split}_1``, and so on. docs/files.md has the layout."""

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, count
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_lora.cache import cache_folder
from lightning_lora.core.permissions import SourceFiles
from lightning_lora.errors import InputError

SHARD_TOKENS = 2**30

_MAGIC, _VERSION, _HEADER = b"MMIDIDX\0\0", 1, struct.Struct("<9sQBQQ")
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_AGAIN = "Copy it again, or make it with lightning-lora tokenize."

Tokens = NDArray[np.integer[Any]]


class Record(NamedTuple):
    """A plain text has no prompt."""

    prompt: Sequence[int] | None
    response: Sequence[int]


def separator_of(dtype: np.dtype[Any]) -> int | None:
    """-1 in the file's own type, so that 65535 is a token in a 32-bit file. Bytes have no id to spare."""
    return None if dtype == np.uint8 else int(np.array(-1).astype(dtype))


def has_split(folder: Path, split: str) -> bool:
    return bool(_numbers(folder, split))


def write_split(
    folder: Path, split: str, records: Iterable[Record], vocabulary: int, shard_tokens: int = SHARD_TOKENS
) -> None:
    """In 16 bits if that leaves an id for the separator, and else in 32. A shard ends once it has ``shard_tokens``."""
    code = 8 if vocabulary <= 65535 else 9
    dtype, waiting = np.dtype(_TYPES[code]), iter(records)
    for number, first in zip(count(), waiting):
        lengths, total = array("i"), 0
        with (folder / f"{split}_{number}.bin").open("wb") as file:
            for prompt, response in chain([first], waiting):
                tokens = np.array([*(prompt or ()), *response], dtype=np.int64)
                if len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]):
                    raise InputError(f"The token id {wrong[0]} is outside the vocabulary of {vocabulary:,}.")
                tokens = tokens if prompt is None else np.insert(tokens, len(prompt), -1)
                file.write(tokens.astype(dtype).tobytes())
                lengths.append(len(tokens))
                if (total := total + len(tokens)) >= shard_tokens:
                    break
        sizes = np.array(lengths, dtype="<i4")
        starts = ((sizes.cumsum(dtype=np.int64) - sizes) * dtype.itemsize).astype("<i8")
        header = _HEADER.pack(_MAGIC, _VERSION, code, len(sizes), 1)
        (folder / f"{split}_{number}.idx").write_bytes(header + sizes.tobytes() + starts.tobytes() + bytes(8))


class Shard:
    """Checked on opening, and mapped when it is first read. A pickle of it holds no tokens.

    Attributes:
        starts: Of the records, in tokens.
    """

    def __init__(self, path: Path) -> None:
        self.path, table = path.with_suffix(".bin"), path.with_suffix(".idx")
        for file in (table, self.path):
            if not file.is_file():
                raise InputError(f"{file} is missing. {_AGAIN}")
        data = table.read_bytes()
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise InputError(f"{table} is not the index of a token file. {_AGAIN}")
        _, version, code, records, documents = _HEADER.unpack_from(data)
        if version != _VERSION:
            raise InputError(f"{table} has format version {version}, and only {_VERSION} is known. {_AGAIN}")
        if code not in _TYPES:
            raise InputError(f"{table} has the type code {code}, which is not one of integers. {_AGAIN}")
        if len(data) != (size := _HEADER.size + 12 * records + 8 * documents):
            raise InputError(f"{table} has {len(data):,} bytes, where its header needs {size:,}. {_AGAIN}")
        self.dtype = np.dtype(_TYPES[code])
        self.lengths = np.frombuffer(data, "<i4", records, _HEADER.size).astype(np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        offsets = np.frombuffer(data, "<i8", records, _HEADER.size + 4 * records)
        if (is_wrong := (self.lengths < 0) | (offsets != self.starts * self.dtype.itemsize)).any():
            raise InputError(f"{table} is damaged: record {is_wrong.argmax()} does not follow the one before. {_AGAIN}")
        if (found := self.path.stat().st_size) != (size := int(self.lengths.sum()) * self.dtype.itemsize):
            raise InputError(f"{self.path} has {found:,} bytes, where its index needs {size:,}. {_AGAIN}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokens"}

    @cached_property
    def tokens(self) -> Tokens:
        return np.memmap(self.path, self.dtype, "r") if self.lengths.any() else np.empty(0, self.dtype)

    def blocks(self, size: int = 2**22) -> Iterator[tuple[int, Tokens]]:
        """All its tokens, with each block's start. Read and not mapped, since mapped pages would stay resident."""
        for start in range(0, int(self.lengths.sum()), size):
            yield start, np.fromfile(self.path, self.dtype, size, offset=start * self.dtype.itemsize)


class IndexedFiles(Sequence[Tokens]):
    """A split's records as they are stored, numbered across its shards."""

    def __init__(self, folder: Path, split: str) -> None:
        if not (numbers := _numbers(folder, split)):
            raise InputError(
                f"{folder} has no {split}_0.bin and {split}_0.idx. Make them with lightning-lora tokenize."
            )
        self.shards = [Shard(folder / f"{split}_{number}.bin") for number in range(max(numbers) + 1)]
        # The cache's own files are always private, and say nothing about the data that they came from.
        self._sources = SourceFiles(shard.path for shard in self.shards if cache_folder() not in folder.parents)
        self._firsts = list(accumulate((len(shard.lengths) for shard in self.shards), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, record: Any) -> Any:
        shard, place = self.locate(record)
        return shard.tokens[shard.starts[place] : shard.starts[place] + shard.lengths[place]]

    def locate(self, record: int) -> tuple[Shard, int]:
        if not 0 <= index(record) < len(self):
            raise IndexError(f"There is no record {record} among {len(self):,}.")
        number = bisect_right(self._firsts, record) - 1
        return self.shards[number], record - self._firsts[number]


def _numbers(folder: Path, split: str) -> list[int]:
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    return [int(found[1]) for name in names if (found := re.fullmatch(rf"{split}_(0|[1-9]\d*)\.(bin|idx)", name))]
