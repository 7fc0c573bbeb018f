"""A place for a round's uploads, whose memory does not grow with the number of clients."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.federated.arrays import Arrays, byte_count

_BYTES_IN_MEMORY = 2**26


class UploadBuffer:
    """Holds arrays in memory up to a limit, and then in files in a hidden folder, until :meth:`clear`."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._held, self._numbers = parent, 0, count()
        self._folder: TemporaryDirectory[str] | None = None

    def put(self, arrays: Arrays) -> Arrays:
        self._held += byte_count(arrays)
        if self._held <= _BYTES_IN_MEMORY:
            return arrays
        self._parent.mkdir(parents=True, exist_ok=True)
        self._folder = self._folder or TemporaryDirectory(".part", ".uploads.", self._parent)
        path = Path(self._folder.name, str(next(self._numbers)))
        save_file({name: array.contiguous().clone() for name, array in arrays.items()}, path)
        return _Filed(path, dict.fromkeys(arrays))

    def clear(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
        self._held, self._folder = 0, None


class _Filed(Mapping[str, Tensor]):
    def __init__(self, path: Path, names: Mapping[str, None]) -> None:
        self._path, self._names = path, names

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
