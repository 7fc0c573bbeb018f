"""Storage for a round's uploads, whose use of memory does not grow with the number of clients.

An *upload* holds the trained tensors that one client sends to the server.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.federated.arrays import Arrays, byte_count

_BYTES_IN_MEMORY = 2**26


class UploadBuffer:
    """Holds the first 64 MB of arrays in memory, and the rest in a hidden folder inside ``parent``."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._total_bytes = 0
        self._file_numbers = count()
        self._folder: TemporaryDirectory[str] | None = None

    def put(self, arrays: Arrays) -> Arrays:
        """Store the arrays, and return a mapping from which they can be read until :meth:`clear` is called."""
        self._total_bytes += byte_count(arrays)
        if self._total_bytes <= _BYTES_IN_MEMORY:
            return arrays
        if self._folder is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = TemporaryDirectory(prefix=".uploads.", suffix=".part", dir=self._parent)
        path = Path(self._folder.name, str(next(self._file_numbers)))
        save_file({name: array.contiguous().clone() for name, array in arrays.items()}, path)
        return _ArraysOnDisk(path, arrays.keys())

    def clear(self) -> None:
        """Delete the files, and start counting the bytes in memory again."""
        if self._folder is not None:
            self._folder.cleanup()
        self._folder = None
        self._total_bytes = 0


class _ArraysOnDisk(Mapping[str, Tensor]):
    """Reads an array from a safetensors file each time that it is asked for."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self._path = path
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
