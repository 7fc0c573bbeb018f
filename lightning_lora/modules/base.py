"""Training and evaluation of any model that gives a loss per row.

A *row* is one example of the data. Its *targets* are the tokens or labels that its loss is computed on. An *update* is
one optimizer step. Updates are *local* if they train a federated client's weights, and not the final model.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.hooks import RemovableHandle

from lightning_lora.compat.lightning import has_gradient_scaler
from lightning_lora.compat.torch import multiply_all
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import RowFeatures, RowLosses
from lightning_lora.core.seeds import derived_seed
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.devices.capabilities import CPU, forked_random_state
from lightning_lora.devices.transfers import move_together
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.runtime.callbacks import ensure_callback
from lightning_lora.runtime.distributed import distributed_context, require_same
from lightning_lora.runtime.run_folder import save_metrics
from lightning_lora.training.memory import MemoryAdvice
from lightning_lora.training.precision import SkippedUpdates, dividing_gradients, replace_true_half_precision
from lightning_lora.training.schedule import WarmupCosine
from lightning_lora.training.sharding import is_sharded, sum_gradients
from lightning_lora.training.stopping import FinalValidation, SafeStop, is_last_update
from lightning_lora.training.update_policy import UpdatePolicy

Batch = Mapping[str, Tensor]
MicroBatchHook = Callable[[Sequence[int], RowLosses], None]
"""Receives the positions of a micro-batch's rows within their batch, and the losses of those rows."""

_GRADIENT_NORM = "train/gradient_norm"


class RowLossModule(LightningModule, ABC):
    """Minimises the mean loss per target token, with AdamW under a warm-up and cosine schedule.

    Steps return *summed* losses, and the gradient is divided by the number of targets just before the update. An
    update is therefore the same however its rows are split over micro-batches and processes.
    """

    _betas = (0.9, 0.999)
    _logs_gradient_norm = False

    def __init__(self, learning_rate: float, weight_decay: float, warmup_fraction: float) -> None:
        super().__init__()
        require_positive("model.learning_rate", learning_rate)
        require_between("model.weight_decay", weight_decay, 0, math.inf)
        require_between("model.warmup_fraction", warmup_fraction, 0, 1)
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.warmup_fraction = warmup_fraction
        self._update_policies: OrderedDict[int, UpdatePolicy] = OrderedDict()
        self._micro_batch_hooks: OrderedDict[int, MicroBatchHook] = OrderedDict()
        self._lr_schedule = WarmupCosine(steps=1, warmup_fraction=warmup_fraction)  # `fit` sets the real length.
        self._totals: dict[str, Tensor] = {}  # This process's running sums, by name, until they are reduced and logged.
        self._seed = 0
        self._skipped_updates = SkippedUpdates()
        self._backward_scale: Tensor | None = None

    @abstractmethod
    def row_losses(self, batch: Batch) -> RowLosses:
        """Return each row's loss, summed over its targets, and its number of targets. Both have shape ``(rows,)``."""

    @abstractmethod
    def row_features(self, batch: Batch) -> RowFeatures:
        """Return each row's hidden states and the model's uncertainty about it.

        The states are ``hidden`` and ``pooled``. The uncertainties are ``entropy``, ``confidence``, ``margin`` and
        ``residual``.
        """

    @property
    def update_policy(self) -> UpdatePolicy:
        """The policy that was installed last, or else that of ordinary training."""
        return next(reversed(self._update_policies.values()), UpdatePolicy())

    def use_update_policy(self, policy: UpdatePolicy) -> RemovableHandle:
        """Let ``policy`` control the optimizer steps, until the returned handle is removed."""
        handle = RemovableHandle(self._update_policies)
        self._update_policies[handle.id] = policy
        return handle

    def register_micro_batch_hook(self, hook: MicroBatchHook) -> RemovableHandle:
        """Call ``hook`` after each forward pass of a step, until the returned handle is removed."""
        handle = RemovableHandle(self._micro_batch_hooks)
        self._micro_batch_hooks[handle.id] = hook
        return handle

    @property
    def trains_on_row_losses(self) -> bool:
        """Whether a training step's loss is the ``row_losses`` of its batch, and nothing else."""
        return True

    @property
    def backward_scale(self) -> Tensor | float:
        """The factor by which :meth:`backward` multiplies the present step's loss, and then divides its gradients."""
        return 1.0 if self._backward_scale is None else self._backward_scale

    def step_losses(self, batch: Batch) -> RowLosses:
        """Return ``row_losses`` for a training or evaluation step. A subclass may compute them in micro-batches."""
        return self._call_micro_batch_hooks(self.row_losses(batch))

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        steps = self.trainer.estimated_stepping_batches
        if self.trainer.limit_train_batches == 0:
            raise InputError("trainer.limit_train_batches is 0, which leaves nothing to train. Raise it.")
        if not 0 <= steps < math.inf:
            raise InputError("The cosine schedule needs an end; set trainer.max_epochs or trainer.max_steps.")
        self._lr_schedule = replace(
            self._lr_schedule, steps=int(steps), warmup_fraction=self.warmup_fraction, first_step=0
        )
        parameters = trainable_parameters(self).values()
        optimizer = AdamW(parameters, self.learning_rate, self._betas, weight_decay=self.weight_decay)
        scheduler = LambdaLR(optimizer, self._lr_schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def restart_optimization(self, steps: int) -> None:
        """Reset AdamW's moments, and begin a new learning-rate schedule of ``steps`` updates.

        A callback that trains in several rounds within one ``fit`` calls this at the start of a round.
        """
        self.trainer.optimizers[0].state.clear()
        self._lr_schedule.steps = steps
        self._lr_schedule.first_step = self._scheduler.last_epoch
        self._apply_optimizer_options()

    def setup(self, stage: str) -> None:
        self._seed = torch.initial_seed()
        replace_true_half_precision(self.trainer)
        ensure_callback(self.trainer, MemoryAdvice)
        if stage == TrainerFn.FITTING:
            ensure_callback(self.trainer, FinalValidation)
        ensure_callback(self.trainer, SafeStop).prepare(has_local_updates=self.update_policy.is_local)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["dropout_seed"] = self._seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._seed = checkpoint["dropout_seed"]

    def on_train_start(self) -> None:
        self._totals.clear()
        self._skipped_updates = SkippedUpdates()
        require_same(self.trainer, self.global_step, "The checkpoint's step", "Give every machine the same ckpt_path.")
        # A checkpoint restores its own run's length and optimizer options. The present run's take precedence.
        if self.trainer.ckpt_path is not None:
            if self._lr_schedule.first_step == 0:  # A schedule from `restart_optimization` keeps its own length.
                self._lr_schedule.steps = int(self.trainer.estimated_stepping_batches)
            self._apply_optimizer_options()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Lightning does not restore random states on resuming, so dropout is seeded by the position in the run.
        position = self.current_epoch, batch_idx, self.global_rank
        with nullcontext() if self.update_policy.is_local else self._seeded(*position):
            losses = self._training_losses(batch, batch_idx)
        # A gradient scaler expects a mean loss. The gradient of a sum would overflow float16 at its starting scale.
        self._backward_scale = 1 / losses.targets.sum().clamp(min=1) if has_gradient_scaler(self.trainer) else None
        return self._accumulate_losses("train", losses)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._backward_scale is None:
            super().backward(loss, *args, **kwargs)
            return
        with dividing_gradients(trainable_parameters(self).values(), self._backward_scale):
            super().backward(loss * self._backward_scale, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if "train" not in self._totals:  # A callback has replaced the training step, and sets the gradients itself.
            self.update_policy.adjust_gradients()
            return
        ranks = self._updating_ranks
        loss, targets = ranks.all_reduce(self._totals.pop("train"))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Lightning has divided the gradients by the accumulation count, and DDP by the number of ranks.
        scale = self.trainer.accumulate_grad_batches / targets.clamp(min=1)
        if is_sharded(self.trainer):
            sum_gradients(parameters, ranks)
        else:
            scale = scale * ranks.world_size
        multiply_all(_gradients(parameters), scale)
        metrics = self._on_mean_gradients(parameters)
        metrics["train/loss"] = loss / targets.clamp(min=1)
        metrics[_GRADIENT_NORM] = nn.utils.get_total_norm(_gradients(parameters))
        # This is the update's one wait for the device. Logging the values from there would wait for each of them.
        metrics = move_together({name: value.to(loss.dtype) for name, value in metrics.items()}, CPU)
        self._check_update(metrics["train/loss"], metrics[_GRADIENT_NORM])
        self.update_policy.adjust_gradients()
        if not self._logs_gradient_norm:
            del metrics[_GRADIENT_NORM]
        self.log("train/loss", metrics.pop("train/loss"), prog_bar=True)
        metrics["train/learning_rate"] = torch.tensor(optimizer.param_groups[0]["lr"])
        self.log_dict({name: value for name, value in metrics.items() if not value.isnan()})

    def on_train_epoch_end(self) -> None:
        if is_last_update(self.trainer):
            self._skipped_updates.require_applied()

    def on_train_end(self) -> None:
        self._skipped_updates.require_applied()
        self._skipped_updates.warn_of_lost_rows()
        save_metrics(self.trainer)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", batch)

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == TrainerFn.VALIDATING:
            save_metrics(self.trainer)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", batch)

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_test_end(self) -> None:
        save_metrics(self.trainer)

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        """Return the losses that a training step minimises."""
        return self.step_losses(batch)

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        """Return the losses whose mean is logged as ``val/loss`` or ``test/loss``."""
        return self.step_losses(batch)

    def _on_mean_gradients(self, parameters: Sequence[nn.Parameter]) -> dict[str, Tensor]:
        """Add further terms to the gradients, and return further scalars to log, by name. A NaN is not logged.

        This is called before each update, once the gradients have been scaled to those of the mean loss per target.
        """
        return {}

    def _evaluate(self, split: str, batch: Batch) -> None:
        """Add a batch to the totals of ``split``, which is ``val`` or ``test``."""
        self._accumulate_losses(split, self._evaluation_losses(split, batch))

    def _log_evaluation(self, split: str) -> None:
        """Reduce the totals of ``split`` over the ranks, and log their metrics."""
        loss, targets = self._pop_total(split)
        if targets == 0:
            return
        if not loss.isfinite():
            warn(f"{split}/loss is not finite; try a lower model.learning_rate.")
        self._log_reduced({f"{split}/loss": loss / targets})

    @property
    def _scheduler(self) -> Any:
        return self.trainer.lr_scheduler_configs[0].scheduler

    @property
    def _updating_ranks(self) -> DistributedContext:
        """The processes whose rows make up one update."""
        return distributed_context(self.trainer) if self.update_policy.spans_processes else SINGLE_PROCESS

    @contextmanager
    def _seeded(self, *position: int) -> Iterator[None]:
        """Within the block, use a random state that depends only on the run's seed and on ``position``."""
        with forked_random_state(self.device):
            torch.manual_seed(derived_seed(self._seed, *position))
            yield

    def _check_update(self, loss: Tensor, gradient_norm: Tensor) -> None:
        """Raise ``InputError`` before an update that would ruin the weights, or if float16 leaves nothing to learn."""
        is_local = self.update_policy.is_local
        if has_gradient_scaler(self.trainer):  # The scaler skips such an update by itself.
            self._skipped_updates.record(bool(loss.isfinite()), bool(gradient_norm.isfinite()))
            # One federated client's overflows must not end the other clients' training.
            if not is_local:
                self._skipped_updates.require_recent_finite_loss()
        # In federated training, where updates are local to a client, the server rejects a client's non-finite weights.
        elif not is_local and not (loss + gradient_norm).isfinite():
            raise InputError(
                f"The loss or its gradient is not finite in update {self.global_step + 1:,}, so training has stopped "
                f"before it. Lower model.learning_rate, {self.learning_rate}, or raise trainer.precision."
            )

    def _apply_optimizer_options(self) -> None:
        """Write this module's options into the optimizer and the schedule, over what a checkpoint restored."""
        self._lr_schedule.warmup_fraction = self.warmup_fraction
        self._scheduler.base_lrs = [self.learning_rate]
        rate = self.learning_rate * self._lr_schedule(self._scheduler.last_epoch)
        (group,) = self.trainer.optimizers[0].param_groups
        group.update(lr=rate, initial_lr=self.learning_rate, weight_decay=self.weight_decay)

    def _call_micro_batch_hooks(self, losses: RowLosses, positions: Sequence[int] | None = None) -> RowLosses:
        """Pass the losses to the hooks, and return the losses. Without ``positions``, they cover the whole batch."""
        for hook in self._micro_batch_hooks.values():
            hook(positions or range(len(losses.loss)), losses)
        return losses

    def _accumulate_losses(self, name: str, losses: RowLosses) -> Tensor:
        """Add a batch's summed loss and its number of targets to the named total, and return the summed loss."""
        loss = losses.loss.sum()
        self._accumulate(name, torch.stack([loss.detach(), losses.targets.sum().to(loss.dtype)]))
        return loss

    def _accumulate(self, name: str, values: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0) + values

    def _pop_total(self, name: str) -> Tensor:
        """Remove the named total, and return its sum over the ranks. All ranks must call this."""
        return distributed_context(self.trainer).all_reduce(self._totals.pop(name))

    def _log_reduced(self, metrics: Mapping[str, Tensor], on_bar: bool = True) -> None:
        """Log metrics that are equal on all ranks. Without ``sync_dist``, Lightning would warn that they may not be."""
        self.log_dict({name: value.to(self.device) for name, value in metrics.items()}, prog_bar=on_bar, sync_dist=True)


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
