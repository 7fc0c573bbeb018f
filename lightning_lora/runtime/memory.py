"""Measuring the free disk space and memory of a Trainer's processes."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Trainer

from lightning_lora.runtime.distributed import distributed_context

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(trainer: Trainer, folder: Path) -> tuple[int, int, int | None]:
    """The least that any rank has: on ``folder``'s disk, in memory, and on its GPU if it has one. A collective."""
    device, folder, on_device = trainer.strategy.root_device, folder.absolute(), None
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        on_device = torch.cuda.mem_get_info(device)[0] + cached
    disk = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    disks, hosts, devices = zip(
        *distributed_context(trainer).all_gather_object((disk, _free_memory() // trainer.num_devices, on_device)),
        strict=True,
    )
    return min(disks), min(hosts), None if on_device is None else min(devices)


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # There is no container, or it has no limit.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free
