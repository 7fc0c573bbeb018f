"""How a callback changes which rows an epoch trains on, and how they are batched."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.batching.plans import Plan


class EpochSampler:
    """Chooses each epoch's training rows or batches. ``RowDataModule.use_sampler`` installs it.

    This base class changes nothing. A subclass overrides any of its methods.
    """

    def select_rows(self, rows: Rows, epoch: int | None) -> Rows:
        """Return the part of the training ``rows`` that an epoch uses.

        If ``epoch`` is ``None``, return the rows on which the module's current weights were trained.
        """
        return rows

    def plan(self, epoch: int) -> Plan | None:
        """Return each process's batches for an epoch, or ``None`` to let the datamodule batch the rows."""
        return None

    def plan_rows(self, rows: Rows, seed: int, epoch: int, processes: int) -> Plan | None:
        """Return each process's batches of any ``rows``, such as a federated client's, or ``None`` for the usual."""
        return None


class SubsetSampler(EpochSampler):
    """Restricts every epoch to the rows with the given ids."""

    def __init__(self, ids: Sequence[int]) -> None:
        # The subset is taken on demand, because a datamodule may only read its rows when a Trainer starts.
        self._subset_of = lru_cache(maxsize=1)(lambda rows: rows.subset(ids))

    def select_rows(self, rows: Rows, epoch: int | None) -> Rows:
        return self._subset_of(rows)


class FunctionSampler(EpochSampler):
    """Takes each epoch's rows from a function of the epoch, in place of the datamodule's own."""

    def __init__(self, rows_of_epoch: Callable[[int | None], Rows]) -> None:
        self._rows_of_epoch = rows_of_epoch

    def select_rows(self, rows: Rows, epoch: int | None) -> Rows:
        return self._rows_of_epoch(epoch)
