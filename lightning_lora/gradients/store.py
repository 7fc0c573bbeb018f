"""One rank's gradients on disk, as safetensors shards, so that memory does not grow with the number of rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.files import write_json
from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.collection import RowGradients
from lightning_lora.ranks import Ranks

VERSION = 1
_FORMAT = "lightning_lora.gradients"
_SHARD_BYTES = 2**25


class GradientStore:
    """Filled by :meth:`append` and :meth:`finish`, and then a stream of gradients, a shard at a time.

    The shards lie in a temporary folder under ``parent``, which :meth:`close` removes. :meth:`save` keeps them.
    """

    def __init__(self, parent: Path, ranks: Ranks) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self._scratch = TemporaryDirectory(prefix=".gradients.", suffix=".part", dir=parent)
        self._folder, self._ranks = Path(self._scratch.name), ranks
        self._waiting: list[RowGradients] = []
        self._shards: dict[str, RowGradients] = {}
        self._shapes: dict[str, list[int]] = {}

    def append(self, gradients: RowGradients) -> None:
        self._waiting.append(gradients)
        if sum(block.nbytes for part in self._waiting for block in part.blocks.values()) >= _SHARD_BYTES:
            self.finish()

    def finish(self) -> None:
        """Write what is waiting as one more shard."""
        if not self._waiting:
            return
        shard, self._waiting = RowGradients.joined(self._waiting), []
        name = f"shard_{self._ranks.index}_{len(self._shards)}.safetensors"
        tensors = {"rows": shard.rows, "losses": shard.losses, "targets": shard.targets}
        tensors |= {f"blocks/{block}": values for block, values in shard.blocks.items()}
        save_file(tensors, self._folder / name, {"format": _FORMAT, "version": str(VERSION)})
        self._shards[name] = replace(shard, blocks={})
        self._shapes = {block: list(values.shape[1:]) for block, values in shard.blocks.items()}

    def index(self) -> RowGradients:
        """The rows in the order of the stream, without their blocks."""
        return RowGradients.joined(list(self._shards.values()))

    def __len__(self) -> int:
        return len(self._shards)

    def __iter__(self) -> Iterator[Blocks]:
        return (_Shard(self._folder / name, list(self._shapes)) for name in self._shards)

    def save(self, folder: Path, notes: Mapping[str, Any]) -> None:
        """Move the shards to ``folder``, and write its manifest last. All ranks must call this."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in self._shards:
            (self._folder / name).rename(folder / name)
        self._folder = folder
        parts = self._ranks.gather([{"file": name, "rows": len(shard.rows)} for name, shard in self._shards.items()])
        if self._ranks.index == 0:
            contents = {"blocks": self._shapes, "shards": [shard for part in parts for shard in part]}
            write_json(folder / "manifest.json", {"format": _FORMAT, "version": VERSION, **notes, **contents})

    def close(self) -> None:
        self._scratch.cleanup()


class _Shard(Mapping[str, Tensor]):
    """Maps a block only when it is asked for, and only for as long as it is used."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self._path, self._names = path, names

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(f"blocks/{name}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
