"""Moving the clients' uploads to the server, which is rank 0, and the server's new state back to every process.

An *upload* holds the trained tensors that one client sends to the server in a round.
"""

from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_lora.errors import warn
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Upload
from lightning_lora.federated.round_state import RoundMetrics
from lightning_lora.federated.server import GainFunction, aggregate_round
from lightning_lora.federated.upload_buffer import UploadBuffer


class UploadExchange:
    """Collects the uploads of this process's clients, and has them aggregated at the end of a round.

    Args:
        trainer: The Trainer whose processes take part.
        aggregator: This process's copy of the aggregator.
        folder: Where uploads wait if they do not fit in memory.
        gains: The function that measures how much each client's update lowers the loss. It is ``None`` on all ranks
            but rank 0, and if contributions are not measured.
    """

    def __init__(self, trainer: Trainer, aggregator: Aggregator, folder: Path, gains: GainFunction | None) -> None:
        self._trainer = trainer
        self._aggregator = aggregator
        self._buffer = UploadBuffer(folder)
        self._gains = gains
        self._uploads: dict[int, Arrays] = {}

    def submit(self, client: int, arrays: Arrays) -> None:
        """Keep a client's upload until the round is aggregated."""
        self._uploads[client] = self._buffer.put(arrays)

    def aggregate(self, participants: Mapping[int, int]) -> RoundMetrics:
        """Aggregate on rank 0, and bring every rank's aggregator up to date. All ranks must call this.

        Args:
            participants: For each of the round's clients, the rank of the process that trained it.
        """
        trainer = self._trainer
        uploads = self._gather_uploads(participants)
        metrics = RoundMetrics({}, {})
        if trainer.is_global_zero:
            metrics = aggregate_round(self._aggregator, uploads, trainer.current_epoch, self._buffer, self._gains)
            self._warn_of_rejections(metrics)
        self._aggregator.state, metrics = trainer.strategy.broadcast((self._aggregator.state, metrics))
        self.clear()
        return metrics

    def clear(self) -> None:
        """Delete the uploads that wait on disk."""
        self._buffer.clear()

    def _gather_uploads(self, participants: Mapping[int, int]) -> list[Upload]:
        """Return all uploads on rank 0, and none elsewhere. They travel one at a time, to bound the memory."""
        uploads = []
        for client, rank in participants.items():
            arrays = self._uploads.pop(client, {})
            if rank != 0:
                arrays = self._trainer.strategy.broadcast(dict(arrays), src=rank)
            if self._trainer.is_global_zero:
                buffered = arrays if rank == 0 else self._buffer.put(arrays)
                uploads.append(Upload(self._aggregator.clients[client], buffered))
        return uploads

    def _warn_of_rejections(self, metrics: RoundMetrics) -> None:
        number = self._trainer.current_epoch + 1
        for client, own in metrics.clients.items():
            if own["rejected"]:
                name = self._aggregator.clients[client].name
                warn(f"Round {number} went on without client {name}'s upload: {own['rejected']}.")
