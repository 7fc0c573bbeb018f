"""Serving a plan, which lists batches of row ids, through a ``DataLoader`` that Lightning leaves as it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_lora.core.rows import Rows

EpochBatches = Callable[[int], Sequence[list[int]]]
"""A function that returns this process's batches of row ids for an epoch."""


class _PlanSampler(DistributedSampler[Any]):
    """Yields planned batches. It is a ``DistributedSampler`` because Lightning would shard and pad any other."""

    def __init__(self, batches: EpochBatches, length: int) -> None:
        self._batches = batches
        self._length = length
        # The base class's constructor is skipped, as it needs a data set and the ranks. These stand in for its
        # attributes. With one replica, Lightning does not warn that evaluation may repeat rows.
        self.epoch = 0
        self.shuffle = False
        self.num_replicas = 1

    def __iter__(self) -> Iterator[list[int]]:
        # This is a generator, because Lightning makes the iterator before it sets the epoch.
        yield from self._batches(self.epoch)

    def __len__(self) -> int:
        return self._length


class _BatchDataset(Dataset[Any]):
    """A data set whose index is a list of row ids, and whose item is the whole batch."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __getitem__(self, ids: Sequence[int]) -> Any:
        return self._rows.batch(ids)


def plan_loader(rows: Rows, batches: EpochBatches, length: int) -> DataLoader[Any]:
    """Return a loader for the planned batches. ``length`` counts a whole epoch, even if a resumed one has fewer."""
    sampler = _PlanSampler(batches, length)
    # With a generator of its own, iterating does not draw from the global one.
    return DataLoader(
        _BatchDataset(rows), batch_size=None, sampler=sampler, collate_fn=_identity, generator=torch.Generator()
    )


def _identity(batch: Any) -> Any:
    """Leave a finished batch as it is, where the default collate function would convert its values."""
    return batch
