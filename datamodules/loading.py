"""Serving a plan through a ``DataLoader`` that Lightning leaves as it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_lora.rows import Rows


class _PlanSampler(DistributedSampler[Any]):
    """Lightning would shuffle, shard and pad any other kind of sampler under DDP."""

    def __init__(self, batches: Callable[[int], list[list[int]]], done: Callable[[int], int], epoch: int) -> None:
        self._batches, self._done = batches, done
        self._length = len(batches(epoch))
        self.epoch, self.shuffle, self.num_replicas = epoch, False, 1

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because Lightning makes the iterator before it restores the epoch.
        yield from self._batches(self.epoch)[self._done(self.epoch) :]

    def __len__(self) -> int:
        return self._length


class _Batches(Dataset[Any]):
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __getitem__(self, ids: Sequence[int]) -> Any:
        return self._rows.batch(ids)


def plan_loader(
    rows: Rows, batches: Callable[[int], list[list[int]]], done: Callable[[int], int] = lambda _: 0, epoch: int = 0
) -> DataLoader[Any]:
    """A loader of ``batches(epoch)``, less the first ``done(epoch)``, which a resumed run has trained on already."""
    sampler = _PlanSampler(batches, done, epoch)
    # With a generator of its own, iterating does not draw from the global one.
    return DataLoader(_Batches(rows), batch_size=None, sampler=sampler, collate_fn=_as_is, generator=torch.Generator())


def _as_is(batch: Any) -> Any:
    return batch
