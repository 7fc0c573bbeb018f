"""Gradients on disk, as safetensors shards, so that memory does not grow with the number of rows.

Each rank writes shards of its own, each whole or absent, so a pass that was killed can go on from what is there.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.files import atomic_path, write_json
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.chunks import RowGradients

VERSION = 1

_FORMAT = "lightning_lora.gradients"
_SHARD = re.compile(r"shard_(\d+)_(\d+)\.safetensors")
_COLUMNS = ("rows", "losses", "targets")


def read_manifest(folder: Path, ranks: DistributedContext = SINGLE_PROCESS) -> dict[str, Any] | None:
    """The first rank's, which is the only one where machines do not share a file system."""
    return ranks.all_gather_object(_own_manifest(folder))[0]


def _own_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / "manifest.json"
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        kind, version = manifest["format"], int(manifest["version"])
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again, or name a new folder.") from error
    if kind != _FORMAT:
        raise InputError(f"{folder} holds {kind}, and not gradients. Give a run's gradients/ folder.")
    require_version(str(folder), version, VERSION)
    return manifest


def read_gradients(path: str | os.PathLike[str]) -> list[RowGradients]:
    """The shards of a store, or of a run's. Each has ``rows``, ``losses``, ``targets``, ``blocks`` and ``columns``.

    ``blocks`` maps a parameter's name to float32 ``(rows, out, in)``, which is read when it is asked for.
    """
    place = Path(path).expanduser()
    for folder in (place, place / "gradients"):
        if (manifest := read_manifest(folder)) is not None:
            if manifest.get("emptied"):
                raise InputError(
                    f"{folder} was emptied to save disk. To keep a run's gradients, set influence.storage to float32, "
                    "or add GradientCapture."
                )
            return GradientStore(folder, manifest).read()
    raise InputError(f"{path} has no manifest.json. Give a run that has gradients/, or that folder.")


class GradientStore:
    """A folder of shards, of which this rank reads its share. Methods that write are for all ranks to call.

    Attributes:
        manifest: What made the gradients, with ``blocks``, their shapes, and ``dtype``. Its ``id`` is also in
            each of the store's files, since another machine's folder may hold those of another run.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], ranks: DistributedContext = SINGLE_PROCESS) -> None:
        self.folder, self.ranks = folder, ranks
        self.manifest = {"format": _FORMAT, "version": VERSION, "complete": False, **manifest}
        if "id" not in manifest:
            self.manifest["id"] = ranks.all_gather_object(uuid4().hex)[0]
        found = sorted((int(m[1]), int(m[2])) for path in folder.glob("*") if (m := _SHARD.fullmatch(path.name)))
        # A rank reads what it wrote, so that machines need not share a file system.
        names = (
            f"shard_{writer}_{number}.safetensors"
            for writer, number in found
            if writer % ranks.world_size == ranks.rank
        )
        self._shards = {name: self._rows_of(name) for name in names if self._is_own(name)}
        self._next = 1 + max((number for writer, number in found if writer == ranks.rank), default=-1)

    def held(self) -> Tensor:
        """The ids of all ranks' rows, ascending."""
        own = torch.cat([torch.empty(0, dtype=torch.int64), *self._shards.values()])
        return self.ranks.concatenate(own).sort().values

    def begin(self) -> None:
        self._write_manifest(complete=False)

    def write(self, chunk: RowGradients) -> None:
        name, dtype = f"shard_{self.ranks.rank}_{self._next}.safetensors", getattr(torch, self.manifest["dtype"])
        tensors = {column: getattr(chunk, column) for column in _COLUMNS} | dict(chunk.columns)
        self._save(name, tensors | {f"blocks/{key}": block.to(dtype) for key, block in chunk.blocks.items()})
        self._shards[name], self._next = chunk.rows, self._next + 1

    def finish(self, non_finite: Sequence[int]) -> None:
        parts = self.ranks.all_gather_object([{"file": name, "rows": len(rows)} for name, rows in self._shards.items()])
        shards = [shard for part in parts for shard in part]
        self._write_manifest(complete=True, non_finite_rows=list(non_finite), shards=shards)

    def read(self, among: Tensor | None = None) -> list[RowGradients]:
        """This rank's shards, or just their rows that are ``among`` these ids. Their blocks stay on disk."""
        shards = []
        for name, rows in self._shards.items():
            is_in = torch.ones_like(rows, dtype=torch.bool) if among is None else torch.isin(rows, among)
            if is_in.any():
                with self._opened(name) as file:
                    names = [key for key in file.keys() if not key.startswith("blocks/")]  # noqa: SIM118 (no mapping)
                    columns = {key: file.get_tensor(key)[is_in] for key in names}
                known = {column: columns.pop(column) for column in _COLUMNS}
                blocks = _MappedBlocks(
                    self.folder / name, self.manifest["blocks"], slice(None) if is_in.all() else is_in
                )
                shards.append(RowGradients(**known, blocks=blocks, columns=columns))
        return shards

    def recall(self, name: str) -> dict[str, Tensor] | None:
        """What was kept under this name, if every rank can see it."""
        path = self.folder / f"{name}.safetensors"
        if not all(self.ranks.all_gather_object(path.is_file() and self._is_own(path.name))):
            return None
        with _naming_damage(path):
            return load_file(path)

    def keep(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Keep what was worked out from the gradients, unless the folder can only be read."""
        if self.ranks.rank == 0 and os.access(self.folder, os.W_OK):
            self._save(f"{name}.safetensors", tensors)
        self.ranks.all_gather_object(None)

    def discard(self, name: str) -> None:
        if self.ranks.rank == 0 and os.access(self.folder, os.W_OK):
            (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def _write_manifest(self, **state: Any) -> None:
        self.manifest |= state
        if self.ranks.rank == 0:
            write_json(self.folder / "manifest.json", self.manifest)
        self.ranks.all_gather_object(None)

    def _save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        with atomic_path(self.folder / name) as temporary:
            contiguous = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            save_file(contiguous, temporary, {"format": _FORMAT, "version": str(VERSION), "id": self.manifest["id"]})

    def _is_own(self, name: str) -> bool:
        with self._opened(name) as file:
            return (file.metadata() or {}).get("id") == self.manifest["id"]

    def _rows_of(self, name: str) -> Tensor:
        with self._opened(name) as file:
            return file.get_tensor("rows").clone()

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        with _naming_damage(self.folder / name), safe_open(self.folder / name, "pt") as file:
            yield file


class _MappedBlocks(Mapping[str, Tensor]):
    """Maps a block only when it is asked for, and only for as long as it is used."""

    def __init__(self, path: Path, shapes: Mapping[str, Any], rows: Tensor | slice) -> None:
        self._path, self._shapes, self._rows = path, shapes, rows

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._shapes:
            raise KeyError(name)
        with _naming_damage(self._path), safe_open(self._path, "pt") as file:
            return file.get_tensor(f"blocks/{name}")[self._rows].float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and what it held is computed again.") from error
