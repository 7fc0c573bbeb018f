"""The batches of private training, in which every update samples each row independently."""

import numpy as np

from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.batching.plans import Plan
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.privacy.mechanism import poisson_sample, updates_per_epoch


class PoissonSampler(EpochSampler):
    """Plans each update from a Poisson sample of the rows, which is divided among the update's batches.

    Args:
        batch_size: The number of rows that a batch should have on average.
        accumulation: The number of batches that each process has in an update.
        secret: The seed of the samples, which all processes share. It must never be saved.
    """

    def __init__(self, batch_size: int, accumulation: int, secret: int) -> None:
        self._batch_size = batch_size
        self._accumulation = accumulation
        self._secret = secret

    def updates_per_epoch(self, rows: int, processes: int) -> int:
        """Return the number of updates in an epoch over this many rows. Its inverse is the sample rate."""
        return updates_per_epoch(rows, self._batch_size * self._accumulation * processes)

    def plan_rows(self, rows: Rows, seed: int, epoch: int, processes: int) -> Plan:
        random = np.random.default_rng([seed, epoch, self._secret])
        ids = np.asarray(rows.ids)
        updates = self.updates_per_epoch(len(ids), processes)
        batches: list[list[int]] = []
        for _ in range(updates):
            sample = ids[poisson_sample(len(ids), 1 / updates, random)]
            batches += [batch.tolist() for batch in np.array_split(sample, processes * self._accumulation)]
        return [batches[rank::processes] for rank in range(processes)]
