"""The batches of a federated round: each process serves its clients' batches one client after another.

A *client* is a party with training rows of its own. A batch is a list of row ids.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_lora.callbacks.federated.options import TrainingOptions
from lightning_lora.core.rows import Rows
from lightning_lora.core.seeds import derived_seed
from lightning_lora.datamodules.batching.plans import Plan
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.federated.clients import ClientPartition
from lightning_lora.federated.partition import sample_participants
from lightning_lora.runtime.distributed import distributed_context


class BatchPosition(NamedTuple):
    """The place of a batch among the batches of its client.

    ``client`` is the client's index, ``offset`` is the batch's index among that client's batches in the round, and
    ``total`` is the number of those batches.
    """

    client: int
    offset: int
    total: int

    @property
    def is_first(self) -> bool:
        return self.offset == 0

    @property
    def is_last(self) -> bool:
        return self.offset + 1 == self.total


class ClientSchedule:
    """One process's batches in a round.

    Its clients' batches come one client after another. Empty batches then pad the list to ``length``, so that the
    process stays in step with those that still train.

    Example:
        >>> schedule = ClientSchedule({4: [[0, 1], [2]], 7: [[9]]}, length=4)
        >>> schedule.batches
        [[0, 1], [2], [9], []]
        >>> schedule.position(2)
        BatchPosition(client=7, offset=0, total=1)
    """

    def __init__(self, client_batches: Mapping[int, list[list[int]]], length: int) -> None:
        self._clients = list(client_batches)
        self._starts = list(accumulate(map(len, client_batches.values()), initial=0))
        self.batches = [batch for batches in client_batches.values() for batch in batches]
        self.batches += [[] for _ in range(length - len(self.batches))]

    def position(self, batch_index: int) -> BatchPosition | None:
        """Return where a batch stands among its client's, or ``None`` if it comes after the last client."""
        turn = bisect_right(self._starts, batch_index) - 1
        if turn == len(self._clients):
            return None
        start, end = self._starts[turn : turn + 2]
        return BatchPosition(self._clients[turn], batch_index - start, end - start)


class PlannedRound(NamedTuple):
    """A round's index, its clients with their ranks, this process's batches, and whether it reaches ``max_steps``."""

    round: int
    participants: dict[int, int]
    schedule: ClientSchedule
    uses_up_steps: bool


def share_steps(steps: Sequence[int], limit: int) -> list[int]:
    """Cut the clients' numbers of steps down in proportion, so that they add up to at most ``limit``.

    Example:
        >>> share_steps([8, 4, 1, 7], 10)
        [4, 2, 0, 4]
    """
    if sum(steps) <= limit:
        return list(steps)
    ends = [done * limit // sum(steps) for done in accumulate(steps, initial=0)]
    return [end - start for start, end in pairwise(ends)]


def client_batches(
    trainer: Trainer, data: RowDataModule, rows: Rows, client: int, epochs: range, spans_processes: bool = False
) -> list[list[int]]:
    """Return this process's batches of a client's rows. Empty ones pad each epoch to a whole number of steps.

    ``spans_processes`` says whether all the Trainer's processes train the client together.
    """
    processes, rank = (trainer.world_size, trainer.global_rank) if spans_processes else (1, 0)
    batches: list[list[int]] = []
    for epoch in epochs:
        batches += data.plan_rows(rows, derived_seed(data.seed, client), epoch, processes)[rank]
        # This is the number of batches up to the next multiple of `accumulate_grad_batches`.
        padding = -len(batches) % trainer.accumulate_grad_batches
        batches += [[] for _ in range(padding)]
    return batches


class ClientSampler(EpochSampler):
    """A sampler that fills each epoch with the batches of one round. All ranks must make the same calls."""

    def __init__(
        self,
        trainer: Trainer,
        data: RowDataModule,
        make_partition: Callable[[], ClientPartition],
        options: TrainingOptions,
    ) -> None:
        self.data = data
        self._trainer = trainer
        self._ranks = distributed_context(trainer)
        self._make_partition = make_partition
        self._options = options
        self._partition: ClientPartition | None = None
        self._planned: PlannedRound | None = None

    def load_partition(self) -> ClientPartition:
        """Return the clients' rows, and divide the rows among the clients on the first call.

        The division waits until now because it depends on the seed, which a checkpoint may restore.
        """
        if self._partition is None:
            self._partition = self._make_partition()
        return self._partition

    def participants(self, round_: int) -> dict[int, int]:
        """Return the clients that take part in a round, in ascending order, each with the rank that trains it."""
        return self._planned_round(round_).participants

    def schedule(self, round_: int) -> ClientSchedule:
        """Return this process's batches in a round."""
        return self._planned_round(round_).schedule

    def is_last_round(self, round_: int) -> bool:
        """Return whether training ends with this round, by the number of rounds or by the Trainer's ``max_steps``."""
        return round_ + 1 == self._options.rounds or self._planned_round(round_).uses_up_steps

    def plan(self, epoch: int) -> Plan:
        """Return a plan in which only this process's batches are filled in, since it may not know the others' rows."""
        plan: Plan = [[] for _ in range(self._ranks.world_size)]
        plan[self._ranks.rank] = self.schedule(epoch).batches
        return plan

    def _planned_round(self, round_: int) -> PlannedRound:
        """Return the plan of a round, and make it on the first call, which communicates with all ranks."""
        if self._planned is None or self._planned.round != round_:
            self._planned = self._plan_round(round_)
        return self._planned

    def _plan_round(self, round_: int) -> PlannedRound:
        partition = self.load_partition()
        drawn = sample_participants(len(partition.names), self._options.sample_rate, self.data.seed, round_)
        ranks = partition.assign_processes(drawn, self._ranks.world_size)
        own_clients = [client for client, rank in ranks.items() if rank == self._ranks.rank]
        batches = {client: self._client_batches(client, round_) for client in own_clients}

        # If the round does not fit in `max_steps`, all clients train less, and not only the last ones.
        trainer = self._trainer
        accumulation = trainer.accumulate_grad_batches
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps >= 0 else sys.maxsize
        steps = share_steps([len(own) // accumulation for own in batches.values()], max(steps_left, 0))
        own_counts = {client: count * accumulation for client, count in zip(batches, steps, strict=True) if count}
        batches = {client: batches[client][:count] for client, count in own_counts.items()}

        counts_by_rank = self._ranks.all_gather_object(own_counts)
        length = max(sum(counts.values()) for counts in counts_by_rank)
        participants = {client: rank for client, rank in ranks.items() if client in counts_by_rank[rank]}
        return PlannedRound(round_, participants, ClientSchedule(batches, length), length // accumulation >= steps_left)

    def _client_batches(self, client: int, round_: int) -> list[list[int]]:
        rows = self.data.splits["train"].subset(self.load_partition().train[client])
        return client_batches(self._trainer, self.data, rows, client, self._options.epochs_of(round_))
