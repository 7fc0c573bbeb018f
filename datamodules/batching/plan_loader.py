"""Serving a plan, which lists batches of row ids, through a ``DataLoader`` that Lightning leaves as it is."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.batching.dataset_rows import DatasetRows
from lightning_lora.devices.capabilities import CPU, uses_pinned_memory
from lightning_lora.devices.transfers import sendable

EpochBatches = Callable[[int], Sequence[list[int]]]
"""A function that returns this process's batches of row ids for an epoch."""


class _PlanSampler(DistributedSampler[Any]):
    """Yields planned batches. It is a ``DistributedSampler`` because Lightning would shard and pad any other."""

    def __init__(self, batches: EpochBatches, length: int) -> None:
        # With one replica, Lightning does not warn that evaluation may repeat rows.
        super().__init__(cast(Dataset[Any], range(length)), num_replicas=1, rank=0, shuffle=False)
        self._batches = batches

    def __iter__(self) -> Iterator[list[int]]:
        # This is a generator, because Lightning makes the iterator before it sets the epoch.
        yield from self._batches(self.epoch)


class _BatchDataset(Dataset[Any]):
    """A data set whose index is a list of row ids, and whose item is the whole batch."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __getitem__(self, ids: Sequence[int]) -> Any:
        return sendable(self._rows.batch(ids))


class _LookaheadLoader(DataLoader[Any]):
    """Prepares the next batch in a thread, while the present one is trained on."""

    device: torch.device | None = None
    """The accelerator that the batches are for. Lightning may make a copy of the loader that does not know it."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = super().__iter__()
        return batches if self.device is None else _one_ahead(batches, self.device)


def plan_loader(rows: Rows, batches: EpochBatches, length: int, device: torch.device = CPU) -> DataLoader[Any]:
    """Return a loader for the planned batches. ``length`` counts a whole epoch, even if a resumed one has fewer.

    For an accelerator, ``device``, the batches are pinned and prepared ahead.
    """
    is_pinned = uses_pinned_memory(device)
    loader = _LookaheadLoader(
        _BatchDataset(rows),
        batch_size=None,
        sampler=_PlanSampler(batches, length),
        collate_fn=_identity,
        pin_memory=is_pinned,
        generator=torch.Generator(),  # With a generator of its own, iterating does not draw from the global one.
    )
    # A user's own data set may draw random numbers, which in another thread would race with dropout's.
    if is_pinned and not isinstance(rows, DatasetRows):
        loader.device = device
    return loader


def _one_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Yield the batches, none of which may be ``None``, and fetch each one while the one before it is in use."""
    # Pinning starts up the thread's current device, which would otherwise be the first GPU on every rank.
    choose_device = partial(torch.get_device_module(device).set_device, device)
    with ThreadPoolExecutor(1, initializer=choose_device) as thread:
        upcoming = thread.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = thread.submit(next, batches, None)
            yield batch


def _identity(batch: Any) -> Any:
    """Leave a finished batch as it is, where the default collate function would convert its values."""
    return batch
