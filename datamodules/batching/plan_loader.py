"""Serving a plan through a ``DataLoader`` that Lightning leaves as it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_lora.core.rows import Rows

Batches = Callable[[int], Sequence[list[int]]]
"""An epoch -> this process's batches of row ids."""


class _PlanSampler(DistributedSampler[Any]):
    """Lightning would shuffle, shard and pad any other kind of sampler under DDP."""

    def __init__(self, batches: Batches, length: int) -> None:
        self._batches, self._length = batches, length
        self.epoch, self.shuffle, self.num_replicas = 0, False, 1

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because Lightning makes the iterator before it sets the epoch.
        yield from self._batches(self.epoch)

    def __len__(self) -> int:
        return self._length


class _Collating(Dataset[Any]):
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __getitem__(self, ids: Sequence[int]) -> Any:
        return self._rows.batch(ids)


def plan_loader(rows: Rows, batches: Batches, length: int) -> DataLoader[Any]:
    """``length`` is that of a whole epoch, also where a resumed one has fewer batches left."""
    sampler = _PlanSampler(batches, length)
    # With a generator of its own, iterating does not draw from the global one.
    return DataLoader(
        _Collating(rows), batch_size=None, sampler=sampler, collate_fn=_as_is, generator=torch.Generator()
    )


def _as_is(batch: Any) -> Any:
    return batch
