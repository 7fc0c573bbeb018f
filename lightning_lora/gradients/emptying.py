"""Stores that have been emptied to save disk.

An emptied store keeps its manifest and TracIn's snapshots. From those, a later query can check that it has the run's
own weights and rows, and compute the very same gradients again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.gradients.store import GradientStore


def is_emptied(manifest: Mapping[str, Any] | None) -> bool:
    return bool(manifest and manifest.get("emptied"))


def empty_store(folder: Path, manifest: Mapping[str, Any], ranks: DistributedContext) -> None:
    """Remove the gradients and all that was computed from them. All ranks must call this."""
    GradientStore(folder, {**manifest, "emptied": True, "shards": []}, ranks).begin()
    for path in folder.glob("*.safetensors"):
        if path.stem != "snapshots":
            path.unlink(missing_ok=True)
    ranks.all_gather_object(None)


def reopen_store(folder: Path, manifest: Mapping[str, Any], dtype: str, ranks: DistributedContext) -> None:
    """Let an emptied store be filled again, with gradients of this type. All ranks must call this."""
    GradientStore(folder, {**manifest, "emptied": False, "dtype": dtype}, ranks).begin()


def store_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
