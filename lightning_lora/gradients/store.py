"""Gradients on disk, as safetensors shards, so that memory does not grow with the number of rows.

A *store* is one folder with a manifest and *shards*, files that each hold the gradients of some rows. In a shard, a
*block* is the gradients of one parameter. Each rank writes shards of its own. A shard is either complete or absent, so
a pass that was killed can continue from the shards that are there.
"""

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

from lightning_lora.core import manifest as manifests
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.files import atomic_path, write_json
from lightning_lora.errors import InputError
from lightning_lora.gradients.chunks import RowGradients

VERSION = 1

SNAPSHOTS = "snapshots"
"""The name under which a store saves the weights from several points of training, if its gradients were taken there."""

_FORMAT = "lightning_lora.gradients"
_SHARD_NAME = re.compile(r"shard_(?P<rank>\d+)_(?P<number>\d+)\.safetensors")
_STANDARD_COLUMNS = ("rows", "losses", "targets")
_BLOCK_PREFIX = "blocks/"


def read_manifest(folder: Path, ranks: DistributedContext = SINGLE_PROCESS) -> dict[str, Any] | None:
    """Return the manifest of the store in ``folder``, or ``None`` if there is none. All ranks must call this.

    Every rank gets the manifest that rank 0 sees, which is the only one if the machines do not share a file system.
    """
    path = folder / "manifest.json"
    manifest = None
    if path.is_file():
        manifest = manifests.read_manifest(
            path,
            newest_version=VERSION,
            repair="Copy it again, or name a new folder.",
            formats=[_FORMAT],
            other_format="Give a run's gradients/ folder.",
        )
    return ranks.all_gather_object(manifest)[0]


def read_gradients(path: str | os.PathLike[str]) -> list[RowGradients]:
    """Open stored per-row gradients, and return one object for each shard.

    A shard has the attributes ``rows`` (the row ids), ``losses``, ``targets`` (the number of target tokens or labels
    in each row), ``blocks`` and ``columns`` (further values for each row, by name). ``blocks`` maps a parameter's name
    to its gradients, in float32 and of shape ``(rows, out, in)``. A block is read from disk when it is accessed.

    Args:
        path: A folder of gradients, or the folder of a run that has ``gradients/``.
    """
    given = Path(path).expanduser()
    for folder in (given, given / "gradients"):
        manifest = read_manifest(folder)
        if manifest is None:
            continue
        if manifest.get("emptied"):
            raise InputError(
                f"{folder} was emptied to save disk. To keep a run's gradients, set influence.storage to float32, "
                "or add GradientCapture."
            )
        return GradientStore(folder, manifest).read()
    raise InputError(f"{path} has no manifest.json. Give a run that has gradients/, or that folder.")


class GradientStore:
    """A folder of shards, of which each rank reads its own share.

    Any rank may call :meth:`write` and :meth:`read` alone. All ranks must call the other methods together.

    Attributes:
        manifest: What the gradients were computed from, with their shapes under ``blocks`` and their ``dtype``. The
            manifest's ``id`` is also in each of the store's files, because the same folder on another machine may
            hold the files of another run.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], ranks: DistributedContext = SINGLE_PROCESS) -> None:
        self.folder = folder
        self.ranks = ranks
        self.manifest = {"format": _FORMAT, "version": VERSION, "complete": False, **manifest}
        if "id" not in manifest:
            self.manifest["id"] = ranks.all_gather_object(uuid4().hex)[0]

        matches = (_SHARD_NAME.fullmatch(path.name) for path in folder.glob("*"))
        existing = sorted((int(match["rank"]), int(match["number"])) for match in matches if match)
        # A rank reads the shards that it wrote, so that machines need not share a file system. If more ranks
        # wrote the store than there are now, the present ranks share out the shards of the others.
        names = [_shard_name(writer, number) for writer, number in existing if writer % ranks.world_size == ranks.rank]
        self._ids_by_shard = {name: self._read_ids(name) for name in names if self._belongs_to_store(name)}
        self._next_number = 1 + max((number for writer, number in existing if writer == ranks.rank), default=-1)

    def stored_ids(self) -> Tensor:
        """Return the ids of the rows in all ranks' shards, in ascending order."""
        own = torch.cat([torch.empty(0, dtype=torch.int64), *self._ids_by_shard.values()])
        return self.ranks.concatenate(own).sort().values

    def mark_incomplete(self) -> None:
        """Write the manifest, saying that shards are still to come."""
        self._write_manifest(complete=False)

    def write(self, chunk: RowGradients) -> None:
        """Write a chunk as this rank's next shard, with the gradients in the store's ``dtype``."""
        name = _shard_name(self.ranks.rank, self._next_number)
        dtype = getattr(torch, self.manifest["dtype"])
        tensors = {column: getattr(chunk, column) for column in _STANDARD_COLUMNS}
        tensors |= chunk.columns
        tensors |= {_BLOCK_PREFIX + key: block.to(dtype) for key, block in chunk.blocks.items()}
        self._save_file(name, tensors)
        self._ids_by_shard[name] = chunk.rows
        self._next_number += 1

    def finish(self, non_finite: Sequence[int]) -> None:
        """Mark the store as complete, and record its shards and the ids that were left out as non-finite."""
        own = [{"file": name, "rows": len(ids)} for name, ids in self._ids_by_shard.items()]
        shards = [shard for part in self.ranks.all_gather_object(own) for shard in part]
        self._write_manifest(complete=True, non_finite_rows=list(non_finite), shards=shards)

    def read(self, ids: Tensor | None = None) -> list[RowGradients]:
        """Return this rank's shards, with all rows or only these ``ids``. Their blocks stay on disk until accessed."""
        shards = []
        for name, shard_ids in self._ids_by_shard.items():
            is_wanted = torch.ones_like(shard_ids, dtype=torch.bool) if ids is None else torch.isin(shard_ids, ids)
            if is_wanted.any():
                shards.append(self._read_shard(name, is_wanted))
        return shards

    def load(self, name: str) -> dict[str, Tensor] | None:
        """Return the tensors that were saved under this name, or ``None`` unless every rank can see them."""
        path = self.folder / f"{name}.safetensors"
        if not all(self.ranks.all_gather_object(path.is_file() and self._belongs_to_store(path.name))):
            return None
        with _reporting_damage(path):
            return load_file(path)

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Save tensors that were computed from the gradients. Do nothing if the folder is read-only."""
        if self.ranks.rank == 0 and os.access(self.folder, os.W_OK):
            self._save_file(f"{name}.safetensors", tensors)
        self.ranks.all_gather_object(None)  # Wait for rank 0.

    def delete(self, name: str) -> None:
        """Delete the tensors that were saved under this name. Do nothing if the folder is read-only."""
        if self.ranks.rank == 0 and os.access(self.folder, os.W_OK):
            (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def _read_shard(self, name: str, is_wanted: Tensor) -> RowGradients:
        with _open_file(self.folder / name) as file:
            keys = file.keys()
            columns = {key: file.get_tensor(key)[is_wanted] for key in keys if not key.startswith(_BLOCK_PREFIX)}
        standard = {column: columns.pop(column) for column in _STANDARD_COLUMNS}
        blocks = _LazyBlocks(self.folder / name, self.manifest["blocks"], slice(None) if is_wanted.all() else is_wanted)
        return RowGradients(**standard, blocks=blocks, columns=columns)

    def _write_manifest(self, **entries: Any) -> None:
        self.manifest |= entries
        if self.ranks.rank == 0:
            write_json(self.folder / "manifest.json", self.manifest)
        self.ranks.all_gather_object(None)  # Wait for rank 0.

    def _save_file(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        metadata = {"format": _FORMAT, "version": str(VERSION), "id": self.manifest["id"]}
        with atomic_path(self.folder / name) as temporary:
            save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, temporary, metadata)

    def _belongs_to_store(self, name: str) -> bool:
        with _open_file(self.folder / name) as file:
            return (file.metadata() or {}).get("id") == self.manifest["id"]

    def _read_ids(self, name: str) -> Tensor:
        with _open_file(self.folder / name) as file:
            return file.get_tensor("rows").clone()


class _LazyBlocks(Mapping[str, Tensor]):
    """The blocks of a shard. Each is mapped into memory when it is accessed, and only for as long as it is used."""

    def __init__(self, path: Path, shapes: Mapping[str, Any], rows: Tensor | slice) -> None:
        self._path = path
        self._shapes = shapes
        self._rows = rows

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._shapes:
            raise KeyError(name)
        with _open_file(self._path) as file:
            return file.get_tensor(_BLOCK_PREFIX + name)[self._rows].float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _shard_name(rank: int, number: int) -> str:
    return f"shard_{rank}_{number}.safetensors"


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    with _reporting_damage(path), safe_open(path, "pt") as file:
        yield file


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Turn an error of safetensors into an ``InputError`` that names the file."""
    try:
        yield
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and its content will be computed again.") from error
