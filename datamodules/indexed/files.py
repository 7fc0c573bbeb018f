"""The binary format of token files, which docs/files.md specifies.

A split is a series of shards: ``{split}_0.bin`` with the tokens and ``{split}_0.idx`` with their index, then
``{split}_1``, and so on. A record is a prompt, a separator and a response, or else a plain text.
"""

import operator
import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_lora.cache import cache_folder
from lightning_lora.core.permissions import SourceFiles
from lightning_lora.errors import InputError

SHARD_TOKENS = 2**30
"""The default number of tokens after which a new shard is started."""

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
"""The start of an index: the magic bytes, the version, the type's code, and the numbers of records and documents."""
_DTYPE_OF_CODE = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_UINT16_CODE = 8
_UINT32_CODE = 9
_REPAIR = "Copy it again, or make it with lightning-lora tokenize."

Tokens = NDArray[np.integer[Any]]


class TokenRecord(NamedTuple):
    """The tokens of one record. A plain text is a response whose prompt is ``None``."""

    prompt: Sequence[int] | None
    response: Sequence[int]


def separator_id(dtype: np.dtype[Any]) -> int | None:
    """Return the id between a prompt and its response: -1 in the file's type. A file of bytes has no id to spare."""
    return None if dtype == np.uint8 else int(np.array(-1).astype(dtype))


def has_split(folder: Path, split: str) -> bool:
    """Return whether a folder has any token file of this split."""
    return bool(_shard_numbers(folder, split))


def write_split(
    folder: Path, split: str, records: Iterable[TokenRecord], vocabulary_size: int, shard_tokens: int = SHARD_TOKENS
) -> None:
    """Write records as a split's shards. A new shard is started once one has ``shard_tokens`` tokens.

    A token takes 16 bits if that leaves an id for the separator, and otherwise 32.
    """
    code = _UINT16_CODE if vocabulary_size <= 65535 else _UINT32_CODE
    dtype = np.dtype(_DTYPE_OF_CODE[code])
    remaining = iter(records)
    # Both loops draw on one iterator, so each shard starts with the record after the previous shard's last.
    for number, first in zip(count(), remaining):
        lengths = array("i")
        total = 0
        with (folder / f"{split}_{number}.bin").open("wb") as file:
            for prompt, response in chain([first], remaining):
                tokens = np.array([*(prompt or ()), *response], dtype=np.int64)
                invalid = tokens[(tokens < 0) | (tokens >= vocabulary_size)]
                if len(invalid):
                    raise InputError(f"The token id {invalid[0]} is outside the vocabulary of {vocabulary_size:,}.")
                if prompt is not None:
                    tokens = np.insert(tokens, len(prompt), -1)
                file.write(tokens.astype(dtype).tobytes())
                lengths.append(len(tokens))
                total += len(tokens)
                if total >= shard_tokens:
                    break
        sizes = np.array(lengths, dtype="<i4")
        starts = ((sizes.cumsum(dtype=np.int64) - sizes) * dtype.itemsize).astype("<i8")
        # The index ends with a table of 8-byte document starts. It has one entry here, which is zero.
        header = _HEADER.pack(_MAGIC, _VERSION, code, len(sizes), 1)
        (folder / f"{split}_{number}.idx").write_bytes(header + sizes.tobytes() + starts.tobytes() + bytes(8))


class Shard:
    """One pair of token files. It is checked when opened and mapped when first read. A pickle holds no tokens.

    Attributes:
        path: The ``.bin`` file.
        dtype: The type of a token.
        lengths: Each record's number of tokens, including any separator.
        starts: The position of each record's first token.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.with_suffix(".bin")
        index_path = path.with_suffix(".idx")
        for file in (index_path, self.path):
            if not file.is_file():
                raise InputError(f"{file} is missing. {_REPAIR}")
        data = index_path.read_bytes()
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise InputError(f"{index_path} is not the index of a token file. {_REPAIR}")
        _, version, code, records, documents = _HEADER.unpack_from(data)
        if version != _VERSION:
            raise InputError(f"{index_path} has format version {version}, and only {_VERSION} is known. {_REPAIR}")
        if code not in _DTYPE_OF_CODE:
            raise InputError(f"{index_path} has the type code {code}, which is not one of integers. {_REPAIR}")
        size = _HEADER.size + 12 * records + 8 * documents  # A record has a 4-byte length and an 8-byte offset.
        if len(data) != size:
            raise InputError(f"{index_path} has {len(data):,} bytes, where its header needs {size:,}. {_REPAIR}")
        self.dtype = np.dtype(_DTYPE_OF_CODE[code])
        self.lengths = np.frombuffer(data, "<i4", records, _HEADER.size).astype(np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        offsets = np.frombuffer(data, "<i8", records, _HEADER.size + 4 * records)
        is_wrong = (self.lengths < 0) | (offsets != self.starts * self.dtype.itemsize)
        if is_wrong.any():
            record = is_wrong.argmax()
            raise InputError(f"{index_path} is damaged: record {record} does not follow the one before. {_REPAIR}")
        actual = self.path.stat().st_size
        expected = int(self.lengths.sum()) * self.dtype.itemsize
        if actual != expected:
            raise InputError(f"{self.path} has {actual:,} bytes, where its index needs {expected:,}. {_REPAIR}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokens"}

    @cached_property
    def tokens(self) -> Tokens:
        """All the shard's tokens, as a memory-mapped array."""
        return np.memmap(self.path, self.dtype, "r") if self.lengths.any() else np.empty(0, self.dtype)

    def blocks(self, size: int = 2**22) -> Iterator[tuple[int, Tokens]]:
        """Yield ``(start, tokens)`` for consecutive blocks of at most ``size`` tokens.

        The blocks are read rather than memory-mapped, so they do not stay in memory.
        """
        for start in range(0, int(self.lengths.sum()), size):
            yield start, np.fromfile(self.path, self.dtype, size, offset=start * self.dtype.itemsize)


class IndexedFiles(Sequence[Tokens]):
    """A split's records as they are stored, numbered across its shards."""

    def __init__(self, folder: Path, split: str) -> None:
        numbers = _shard_numbers(folder, split)
        if not numbers:
            raise InputError(
                f"{folder} has no {split}_0.bin and {split}_0.idx. Make them with lightning-lora tokenize."
            )
        self.shards = [Shard(folder / f"{split}_{number}.bin") for number in range(max(numbers) + 1)]
        # While this object lives, files that are written are no more widely readable than these shards. Shards in the
        # cache do not count, because they are always private, whoever may read the data that they came from.
        self._sources = SourceFiles(shard.path for shard in self.shards if cache_folder() not in folder.parents)
        self._shard_starts = list(accumulate((len(shard.lengths) for shard in self.shards), initial=0))

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def __getitem__(self, record: Any) -> Any:
        shard, position = self.locate(record)
        return shard.tokens[shard.starts[position] : shard.starts[position] + shard.lengths[position]]

    def locate(self, record: int) -> tuple[Shard, int]:
        """Return the shard that holds a record, and the record's position in it."""
        if not 0 <= operator.index(record) < len(self):
            raise IndexError(f"There is no record {record} among {len(self):,}.")
        number = bisect_right(self._shard_starts, record) - 1
        return self.shards[number], record - self._shard_starts[number]


def _shard_numbers(folder: Path, split: str) -> list[int]:
    if not folder.is_dir():
        return []
    matches = (re.fullmatch(rf"{split}_(0|[1-9]\d*)\.(bin|idx)", path.name) for path in folder.iterdir())
    return [int(match[1]) for match in matches if match]
