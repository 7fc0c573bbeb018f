"""Training a process's clients, one after another, in the Trainer's own loop.

Each of the Trainer's epochs is one federated *round*. FedProx is an aggregator whose clients add
``proximal / 2 * |w - w_start|^2`` to their loss.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lora.callbacks.federated.options import TrainingOptions
from lightning_lora.callbacks.federated.sampler import BatchPosition
from lightning_lora.devices.transfers import move_together
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, leading_block
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.models.modes import evaluating
from lightning_lora.training.update_policy import UpdatePolicy


class LocalUpdates(UpdatePolicy):
    """An update policy that tells a module not to combine gradients across processes, since each trains a client."""

    is_local = True


class LocalTraining(LocalUpdates):
    """Swaps the clients' weights into the module, and steers the optimizer while a client trains.

    Attributes:
        holds_client_weights: Whether the module has a client's weights, and not the global model's.
        is_padding_batch: Whether the current batch is only there to keep this process in step with the others, or to
            fill up an accumulated step. A padding batch must not change any weights.
    """

    def __init__(self, trainer: Trainer, view: LoRAView, aggregator: Aggregator, options: TrainingOptions) -> None:
        self._trainer = trainer
        self._view = view
        self._aggregator = aggregator
        self._options = options
        self._peak_rates = [_peak_learning_rate(group) for group in self._parameter_groups()]
        # For FedProx's penalty, this pairs each trained tensor with a copy of its value at the client's start.
        self._proximal_anchors: Sequence[tuple[Tensor, Tensor]] = ()
        # This pairs each trained tensor, cut to the client's rank, with the drift to subtract from it in this round.
        self._drifts: Sequence[tuple[Tensor, Tensor]] = ()
        self._batch_changes = ExitStack()
        self.holds_client_weights = False
        self.is_padding_batch = False

    def start_client(self, index: int) -> None:
        """Give the module a client's starting weights for the current round, and reset the optimizer's state."""
        client = self._aggregator.clients[index]
        self._view.write(self._aggregator.start(client, self._trainer.current_epoch), client.scales)
        self.holds_client_weights = True
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
        if self._aggregator.proximal:
            trained = [tensor for tensor in self._view.tensors.values() if tensor.requires_grad]
            self._proximal_anchors = [(tensor, tensor.detach().clone()) for tensor in trained]
        drifts = move_together(self._aggregator.drift(client), self._trainer.lightning_module.device)
        tensors = self._view.tensors
        self._drifts = [(tensors[name].detach()[leading_block(drift)], drift) for name, drift in drifts.items()]

    def set_learning_rate(self, position: BatchPosition) -> None:
        """Set the learning rate for a batch, from the round's number and the client's progress within it."""
        factor = self._options.round_decay**self._trainer.current_epoch
        if self._options.local_schedule == "linear":
            steps_done = position.offset // self._trainer.accumulate_grad_batches
            steps = math.ceil(position.total / self._trainer.accumulate_grad_batches)
            factor *= 1 - steps_done / steps
        for group, peak in zip(self._parameter_groups(), self._peak_rates, strict=True):
            group["lr"] = peak * factor

    def start_padding_batch(self) -> None:
        """Freeze running statistics, such as batch norm's, for a batch that only keeps this process in step.

        A user's own data set cannot give an empty batch, so its padding batch holds a real row.
        """
        self.is_padding_batch = True
        for layer in self._trainer.lightning_module.modules():
            if getattr(layer, "track_running_stats", False):
                self._batch_changes.enter_context(evaluating(layer))

    def end_batch(self) -> None:
        """Undo :meth:`start_padding_batch`."""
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

    def cancel_drift(self, position: BatchPosition) -> None:
        """Subtract one step's part of the client's drift from its weights, if this batch has ended with a step."""
        accumulation = self._trainer.accumulate_grad_batches
        if (position.offset + 1) % accumulation == 0:
            for tensor, drift in self._drifts:
                tensor.sub_(drift, alpha=accumulation / position.total)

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

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]


def _peak_learning_rate(group: dict[str, Any]) -> float:
    """Return the learning rate that the user set. A warm-up scheduler may have lowered ``lr`` already."""
    # OneCycleLR records the rate as `max_lr`, and PyTorch's other schedulers record it as `initial_lr`.
    return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))
