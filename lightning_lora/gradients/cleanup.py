"""Deleting a store's gradients to save disk space, while keeping what is needed to compute them again.

A *store* is a folder of per-row gradients. An emptied store still has its manifest, and any *snapshots*: the weights
from several points of training at which the TracIn estimator takes gradients. With those, a later scoring can check
that it has the run's own weights and rows, and compute the very same gradients again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.gradients.store import SNAPSHOTS, GradientStore


def is_emptied(manifest: Mapping[str, Any] | None) -> bool:
    """Return whether the manifest is that of a store whose gradients have been deleted."""
    return bool(manifest and manifest.get("emptied"))


def empty_store(folder: Path, manifest: Mapping[str, Any], ranks: DistributedContext) -> None:
    """Delete the gradients and everything that was computed from them. All ranks must call this."""
    GradientStore(folder, {**manifest, "emptied": True, "shards": []}, ranks).mark_incomplete()
    for path in folder.glob("*.safetensors"):
        if path.stem != SNAPSHOTS:
            path.unlink(missing_ok=True)
    ranks.all_gather_object(None)  # Wait for all ranks.


def reopen_store(folder: Path, manifest: Mapping[str, Any], dtype: str, ranks: DistributedContext) -> None:
    """Let an emptied store be filled again, with gradients of this type. All ranks must call this."""
    GradientStore(folder, {**manifest, "emptied": False, "dtype": dtype}, ranks).mark_incomplete()


def store_bytes(folder: Path) -> int:
    """Return the size in bytes of all the tensor files in the folder and its subfolders."""
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
