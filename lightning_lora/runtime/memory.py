"""Measuring the free disk space and memory of a Trainer's processes."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from lightning.pytorch import Trainer

from lightning_lora.devices.capabilities import free_memory
from lightning_lora.runtime.distributed import distributed_context

_CGROUP = Path("/sys/fs/cgroup")


class FreeBytes(NamedTuple):
    """The free bytes on disk, in one process's share of the main memory, and on its GPU if it has one."""

    disk: int
    host: int
    device: int | None


def free_bytes(trainer: Trainer, folder: Path) -> FreeBytes:
    """Return the least that any rank has free, where the disk is that of ``folder``. All ranks must call this."""
    own = FreeBytes(
        disk=_free_disk(folder.absolute()),
        host=_free_host_memory() // trainer.num_devices,
        device=free_memory(trainer.strategy.root_device),
    )
    ranks = distributed_context(trainer).all_gather_object(own)
    return FreeBytes(
        disk=min(rank.disk for rank in ranks),
        host=min(rank.host for rank in ranks),
        device=min((rank.device for rank in ranks if rank.device is not None), default=None),
    )


def _free_disk(folder: Path) -> int:
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    return shutil.disk_usage(existing).free


def _free_host_memory() -> int:
    """Return the machine's free memory, or what is left of the container's limit if that is less."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # There is no container, or it has no limit.
        statistics = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - int(statistics["anon"]))  # "anon" leaves out the file cache, which can be freed.
    return free
