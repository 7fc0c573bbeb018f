"""This process's clients, one after another, in the Trainer's own loop."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple, get_args

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lora.core.seeds import derived_seed
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Client
from lightning_lora.federated.lora_state import LoRAView

Schedule = Literal["constant", "linear"]


@dataclass(frozen=True)
class LocalSettings:
    epochs: int
    schedule: Schedule
    round_decay: float

    def __post_init__(self) -> None:
        require_positive("federated.local_epochs", self.epochs)
        require_choice("federated.local_schedule", self.schedule, get_args(Schedule))
        require_positive("federated.round_decay", self.round_decay)
        require_between("federated.round_decay", self.round_decay, 0, 1)

    def batches(self, data: RowDataModule, ids: list[int], client: int, round_: int, window: int) -> list[list[int]]:
        """A client's. Each epoch is filled up with idle ones to whole updates of ``window`` batches."""
        rows, found = data.splits["train"].subset(ids), list[list[int]]()
        seed = derived_seed(data.seed, client)
        for epoch in range(round_ * self.epochs, (round_ + 1) * self.epochs):
            found += data.plan_rows(rows, seed, epoch, processes=1)[0]
            found += [[]] * (-len(found) % window)
        return found


class BatchPosition(NamedTuple):
    """Of a batch, among the ``length`` of its client."""

    client: int
    position: int
    length: int


class ClientSchedule:
    """A round's batches in one process: its clients' back to back, and then idle ones while others still train."""

    def __init__(self, batches: dict[int, list[list[int]]], longest: int) -> None:
        self._clients, self._starts = list(batches), list(accumulate(map(len, batches.values()), initial=0))
        self.batches = [batch for own in batches.values() for batch in own] + [[]] * (longest - self._starts[-1])

    def place(self, batch: int) -> BatchPosition | None:
        if (turn := bisect_right(self._starts, batch) - 1) == len(self._clients):
            return None
        return BatchPosition(
            self._clients[turn], batch - self._starts[turn], self._starts[turn + 1] - self._starts[turn]
        )


class LocalTraining:
    """Each client gets the aggregator's weights and a new optimiser."""

    def __init__(self, trainer: Trainer, view: LoRAView, aggregator: Aggregator, settings: LocalSettings) -> None:
        self._trainer, self._view, self._aggregator, self._settings = trainer, view, aggregator, settings
        # A scheduler may have lowered the rates already.
        names = ("max_lr", "initial_lr", "lr")
        self._peaks = [float(next(group[name] for name in names if name in group)) for group in self._groups]
        self._anchors: Sequence[tuple[Tensor, Tensor]] = ()

    def begin(self, client: Client, round_: int) -> None:
        aggregator = self._aggregator
        self._view.write(aggregator.start(client, round_), client.scales)
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
        trained = (tensor for tensor in self._view.tensors.values() if tensor.requires_grad)
        self._anchors = [(tensor, tensor.detach().clone()) for tensor in trained] if aggregator.proximal else ()

    def set_rate(self, place: BatchPosition, round_: int) -> None:
        window, share = self._trainer.accumulate_grad_batches, self._settings.round_decay**round_
        if self._settings.schedule == "linear":
            share *= 1 - place.position // window / math.ceil(place.length / window)
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = peak * share

    def adjust_gradients(self) -> None:
        """Once they are those of the mean loss, and before they are clipped."""
        for parameter, anchor in self._anchors:
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._aggregator.proximal)
        for layer in self._view.layers if self._aggregator.frozen_factor else ():
            self._view.tensors[f"{layer}/{self._aggregator.frozen_factor}"].grad = None

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
