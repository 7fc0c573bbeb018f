"""Training federated clients in the Trainer's own loop, whether they take turns in a simulation or are a real site.

FedProx is an aggregator whose clients add ``proximal / 2 * |w - w_start|^2`` to their loss.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora.callbacks.common.round_schedule import seed_all
from lightning_lora.callbacks.federated.options import TrainingOptions
from lightning_lora.callbacks.federated.sampler import BatchPosition, ClientSchedule
from lightning_lora.compat.lightning import drop_schedulers
from lightning_lora.devices.transfers import move_together
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Client, leading_block
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.models.modes import evaluating
from lightning_lora.modules.base import RowLossModule
from lightning_lora.training.update_policy import UpdatePolicy

StartFunction = Callable[[Client, int], Arrays]
"""Returns the arrays from which a client trains in a round."""


class Turn(NamedTuple):
    """Whose rows a batch holds.

    Attributes:
        client: The client.
        is_starting: Whether this is the client's first batch in the round.
        epochs_left: The most epochs that the client can still train, counting all those of this round.
        spans_processes: Whether all processes train this client together.
    """

    client: Client
    is_starting: bool
    epochs_left: int
    spans_processes: bool


class LocalUpdates(UpdatePolicy):
    """An update policy that tells a module that its weights are a client's."""

    is_local = True

    def __init__(self, spans_processes: bool = False) -> None:
        self.spans_processes = spans_processes


class LocalTraining(LocalUpdates):
    """Swaps the clients' weights into the module, and steers the optimizer while a client trains.

    Attributes:
        holds_client_weights: Whether the module has a client's weights, and not the global model's.
        is_padding_batch: Whether the current batch is only there to keep this process in step with the others, or to
            fill up an accumulated step. A padding batch must not change any weights.
    """

    def __init__(
        self,
        trainer: Trainer,
        view: LoRAView,
        aggregator: Aggregator,
        options: TrainingOptions,
        spans_processes: bool = False,
    ) -> None:
        super().__init__(spans_processes)
        self._trainer = trainer
        self._view = view
        self._aggregator = aggregator
        self._options = options
        self._peak_rates = [_peak_learning_rate(group) for group in self._parameter_groups()]
        self._round = 0
        self._schedule = ClientSchedule({}, length=0)
        self._start: StartFunction = aggregator.start
        # For FedProx's penalty, this pairs each trained tensor with a copy of its value at the client's start.
        self._proximal_anchors: Sequence[tuple[Tensor, Tensor]] = ()
        # This pairs each trained tensor, cut to the client's rank, with the drift to subtract from it in this round.
        self._drifts: Sequence[tuple[Tensor, Tensor]] = ()
        self._batch_changes = ExitStack()
        self.holds_client_weights = False
        self.is_padding_batch = False

    def start_round(self, round_: int, schedule: ClientSchedule, start: StartFunction) -> None:
        """Prepare for an epoch of the Trainer, in which this process trains the batches of ``schedule``."""
        self._round = round_
        self._schedule = schedule
        self._start = start
        drop_schedulers(self._trainer)  # The learning rate follows each client's own steps instead.
        self.seed_client_starting_at(0)

    def turn(self, batch_index: int) -> Turn | None:
        """Return whose rows a batch holds, or ``None`` if it comes after this process's last client."""
        if (position := self._schedule.position(batch_index)) is None:
            return None
        epochs_left = (self._options.rounds - self._round) * self._options.local_epochs
        return Turn(self._aggregator.clients[position.client], position.is_first, epochs_left, self.spans_processes)

    def seed_client_starting_at(self, batch_index: int) -> None:
        """Give a client its own global random state, if its first batch of the current round has this index.

        Call this before that batch is loaded, since collating it may draw random numbers.
        """
        position = self._schedule.position(batch_index)
        if position is not None and position.is_first:
            rank = self._trainer.global_rank
            own_part = [rank] if self.spans_processes and rank else []  # Each process needs dropout of its own.
            seed_all(self._aggregator.seed, self._round, position.client, *own_part)

    def start_batch(self, batch_index: int) -> None:
        """Give the module the weights and the learning rate with which it has to train a batch."""
        position = self._schedule.position(batch_index)
        if position is not None:
            if position.is_first:
                self._start_client(self._aggregator.clients[position.client])
            self._set_learning_rate(position)
        if not self._schedule.batches[batch_index]:
            self._start_padding_batch()

    def end_batch(self, batch_index: int) -> int | None:
        """Finish a batch, and return the index of its client if the batch was that client's last."""
        self.end_padding_batch()
        if (position := self._schedule.position(batch_index)) is None:
            return None
        self._cancel_drift(position)
        return position.client if position.is_last else None

    def end_padding_batch(self) -> None:
        """Let the running statistics change again, if the batch was a padding batch."""
        self.is_padding_batch = False
        self._batch_changes.close()

    def adjust_gradients(self) -> None:
        """Add the gradient of FedProx's penalty, and drop the gradients of a LoRA factor that is frozen."""
        for parameter, anchor in self._proximal_anchors:
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._aggregator.proximal)
        if self._aggregator.frozen_factor:
            for layer in self._view.layers:
                self._view.tensors[f"{layer}/{self._aggregator.frozen_factor}"].grad = None

    def finish_client(self, index: int) -> Arrays:
        """Return what the client that has just trained sends to the server."""
        client = self._aggregator.clients[index]
        trained = self._aggregator.slice_to_ranks(self._view.read(), client)
        return self._aggregator.upload(client, trained)

    def load_global_model(self) -> None:
        """Give the module the global model's weights."""
        everyone = self._aggregator.everyone
        self._view.write(self._aggregator.model(everyone), everyone.scales)
        self.holds_client_weights = False

    def discard_client_weights(self) -> None:
        """Load the global model if a round was cut short, so that the module does not keep one client's weights."""
        if self.holds_client_weights:
            self.load_global_model()

    def _start_client(self, client: Client) -> None:
        """Give the module a client's starting weights for the current round, and reset the optimizer's state."""
        self._view.write(self._start(client, self._round), client.scales)
        self.holds_client_weights = True
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
        if self._aggregator.proximal:
            trained = [tensor for tensor in self._view.tensors.values() if tensor.requires_grad]
            self._proximal_anchors = [(tensor, tensor.detach().clone()) for tensor in trained]
        drifts = move_together(self._aggregator.drift(client), self._trainer.lightning_module.device)
        tensors = self._view.tensors
        self._drifts = [(tensors[name].detach()[leading_block(drift)], drift) for name, drift in drifts.items()]

    def _set_learning_rate(self, position: BatchPosition) -> None:
        """Set the learning rate for a batch, from the round's number and the client's progress within it."""
        factor = self._options.round_decay**self._round
        if self._options.local_schedule == "linear":
            steps_done = position.offset // self._trainer.accumulate_grad_batches
            steps = math.ceil(position.total / self._trainer.accumulate_grad_batches)
            factor *= 1 - steps_done / steps
        for group, peak in zip(self._parameter_groups(), self._peak_rates, strict=True):
            group["lr"] = peak * factor

    def _start_padding_batch(self) -> None:
        """Freeze running statistics, such as batch norm's, for a batch that only keeps this process in step.

        A user's own data set cannot give an empty batch, so its padding batch holds a real row.
        """
        self.is_padding_batch = True
        for layer in self._trainer.lightning_module.modules():
            if getattr(layer, "track_running_stats", False):
                self._batch_changes.enter_context(evaluating(layer))

    def _cancel_drift(self, position: BatchPosition) -> None:
        """Subtract one step's part of the client's drift from its weights, if this batch has ended with a step."""
        accumulation = self._trainer.accumulate_grad_batches
        if (position.offset + 1) % accumulation == 0:
            for tensor, drift in self._drifts:
                tensor.sub_(drift, alpha=accumulation / position.total)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]


class ClientCallback(Callback):
    """The hooks through which a :class:`LocalTraining` steers the Trainer. A subclass starts and ends the rounds."""

    _local: LocalTraining | None = None

    def turn(self, batch_index: int) -> Turn | None:
        """Return whose rows a batch of the current epoch holds, or ``None`` if they are no client's."""
        return None if self._local is None else self._local.turn(batch_index)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._local is not None:
            self._local.start_batch(batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._local is not None and self._local.is_padding_batch:
            loss.register_hook(lambda gradient: 0 * gradient)  # A padding batch may hold a real row. Do not learn it.

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # This package's modules call their update policy themselves, after they have normalised the gradients.
        if self._local is not None and not isinstance(pl_module, RowLossModule):
            self._local.adjust_gradients()


def _peak_learning_rate(group: dict[str, Any]) -> float:
    """Return the learning rate that the user set. A warm-up scheduler may have lowered ``lr`` already."""
    # OneCycleLR records the rate as `max_lr`, and PyTorch's other schedulers record it as `initial_lr`.
    return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))
