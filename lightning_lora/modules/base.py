"""Training and evaluation of any model that gives a loss per row."""

import math
import warnings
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

from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import RowFeatures, RowLosses
from lightning_lora.core.seeds import derived_seed
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.runtime.callbacks import ensure_callback
from lightning_lora.runtime.distributed import distributed_context, require_same
from lightning_lora.runtime.run_folder import save_metrics
from lightning_lora.training.schedule import WarmupCosine
from lightning_lora.training.sharding import is_sharded, sum_gradients
from lightning_lora.training.stopping import FinalValidation, SafeStop
from lightning_lora.training.update_policy import UpdatePolicy

Batch = Mapping[str, Tensor]
MicroBatchHook = Callable[[Sequence[int], RowLosses], None]
"""Receives the positions of a micro-batch's rows within their batch, and the losses of those rows."""


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each submodule gets its own mode back."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training


class RowLossModule(LightningModule, ABC):
    """Minimises the mean loss per target token, with AdamW under a warm-up and cosine schedule.

    Steps return *summed* losses, and the gradient is divided by the number of targets just before the update. An
    update is therefore the same however its rows are split over micro-batches and processes.
    """

    _betas = (0.9, 0.999)

    def __init__(self, learning_rate: float, weight_decay: float, warmup_fraction: float) -> None:
        super().__init__()
        require_positive("model.learning_rate", learning_rate)
        require_between("model.weight_decay", weight_decay, 0, math.inf)
        require_between("model.warmup_fraction", warmup_fraction, 0, 1)
        self.learning_rate, self.weight_decay, self.warmup_fraction = learning_rate, weight_decay, warmup_fraction
        self._update_policies: OrderedDict[int, UpdatePolicy] = OrderedDict()
        self._micro_batch_hooks: OrderedDict[int, MicroBatchHook] = OrderedDict()
        self._schedule = WarmupCosine(1, warmup_fraction)
        self._totals: dict[str, Tensor] = {}
        self._seed = 0

    @abstractmethod
    def row_losses(self, batch: Batch) -> RowLosses:
        """Each row's loss, summed over its targets, and its number of targets."""

    @abstractmethod
    def row_features(self, batch: Batch) -> RowFeatures:
        """Each row's ``hidden`` and ``pooled`` states, and ``entropy``, ``confidence``, ``margin`` and ``residual``."""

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

    def step_losses(self, batch: Batch) -> RowLosses:
        """``row_losses`` for the training and evaluation steps, which may arrange a batch in any way."""
        return self._passed(None, self.row_losses(batch))

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        steps = self.trainer.estimated_stepping_batches
        if self.trainer.limit_train_batches == 0:
            raise InputError("trainer.limit_train_batches is 0, which leaves nothing to train. Raise it.")
        if not 0 <= steps < math.inf:
            raise InputError("The cosine schedule needs an end; set trainer.max_epochs or trainer.max_steps.")
        if self.trainer.precision == "16-true":
            raise InputError("trainer.precision is '16-true', in which AdamW underflows. Use 16-mixed or bf16-mixed.")
        self._schedule = replace(self._schedule, steps=int(steps), warmup_fraction=self.warmup_fraction, first_step=0)
        parameters = trainable_parameters(self).values()
        optimizer = AdamW(parameters, self.learning_rate, self._betas, weight_decay=self.weight_decay)
        scheduler = LambdaLR(optimizer, self._schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def restart_optimization(self, steps: int) -> None:
        """Forget AdamW's moments and begin a new schedule of this many updates, as a new round does."""
        self.trainer.optimizers[0].state.clear()
        self._schedule.steps, self._schedule.first_step = steps, self._scheduler.last_epoch
        self._apply_settings()

    def setup(self, stage: str) -> None:
        self._seed = torch.initial_seed()
        if stage == TrainerFn.FITTING:
            ensure_callback(self.trainer, FinalValidation)
        ensure_callback(self.trainer, SafeStop).prepare(is_federated=self.update_policy.is_local)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["dropout_seed"] = self._seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._seed = checkpoint["dropout_seed"]

    def on_train_start(self) -> None:
        self._totals.clear()
        require_same(self.trainer, self.global_step, "The checkpoint's step", "Give every machine the same ckpt_path.")
        # A checkpoint brings back its own run's length and settings. This run's hold, as its records say.
        if self.trainer.ckpt_path is not None:
            if self._schedule.first_step == 0:
                self._schedule.steps = int(self.trainer.estimated_stepping_batches)
            self._apply_settings()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Lightning does not restore random states, so dropout draws from the position in the run instead.
        with (
            nullcontext()
            if self.update_policy.is_local
            else self._seeded(self.current_epoch, batch_idx, self.global_rank)
        ):
            return self._add("train", self._training_losses(batch, batch_idx))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        ranks = self._updating_ranks
        loss, targets = ranks.all_reduce(self._totals.pop("train"))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Lightning has divided by the accumulation count, and DDP by the number of ranks.
        scale = self.trainer.accumulate_grad_batches / targets.clamp(min=1)
        if is_sharded(self.trainer):
            sum_gradients(parameters, ranks)
        else:
            scale = scale * ranks.world_size
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(scale)
        self._complete_gradients(parameters)
        self._require_finite(loss, parameters)
        self.update_policy.adjust_gradients()
        self.log("train/loss", loss / targets.clamp(min=1), prog_bar=True)
        self.log("train/learning_rate", optimizer.param_groups[0]["lr"])

    def on_train_end(self) -> None:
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

    @property
    def _scheduler(self) -> Any:
        return self.trainer.lr_scheduler_configs[0].scheduler

    @property
    def _updating_ranks(self) -> DistributedContext:
        return SINGLE_PROCESS if self.update_policy.is_local else distributed_context(self.trainer)

    @contextmanager
    def _seeded(self, *position: int) -> Iterator[None]:
        """A random state that depends on the run's seed and on ``position`` alone, and leaves the global one be."""
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators, device_type=self.device.type):
            torch.manual_seed(derived_seed(self._seed, *position))
            yield

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        return self.step_losses(batch)

    def _require_finite(self, loss: Tensor, parameters: Sequence[nn.Parameter]) -> None:
        """A gradient scaler skips such an update by itself, and a federated server rejects its client."""
        if self.update_policy.is_local or getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            return
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if not (loss + norm).isfinite():
            raise InputError(
                f"The loss or its gradient is not finite in update {self.global_step + 1:,}, so training has stopped "
                f"before it. Lower model.learning_rate, {self.learning_rate}, or raise trainer.precision."
            )

    def _complete_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Add any further term's, to those of the mean loss."""

    def _apply_settings(self) -> None:
        self._schedule.warmup_fraction, self._scheduler.base_lrs = self.warmup_fraction, [self.learning_rate]
        rate = self.learning_rate * self._schedule(self._scheduler.last_epoch)
        (group,) = self.trainer.optimizers[0].param_groups
        group.update(lr=rate, initial_lr=self.learning_rate, weight_decay=self.weight_decay)

    def _passed(self, positions: Sequence[int] | None, losses: RowLosses) -> RowLosses:
        for hook in self._micro_batch_hooks.values():
            hook(positions or range(len(losses.loss)), losses)
        return losses

    def _add(self, split: str, losses: RowLosses) -> Tensor:
        """Count a batch into its split's totals, and return its summed loss."""
        loss = losses.loss.sum()
        self._count(split, torch.stack([loss.detach(), losses.targets.sum().to(loss.dtype)]))
        return loss

    def _count(self, name: str, values: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0) + values

    def _evaluate(self, split: str, batch: Batch) -> None:
        self._add(split, self.step_losses(batch))

    def _log_evaluation(self, split: str) -> None:
        loss, targets = distributed_context(self.trainer).all_reduce(self._totals.pop(split))
        if targets == 0:
            return
        if not loss.isfinite():
            warnings.warn(f"{split}/loss is not finite; try a lower model.learning_rate.", InputWarning, stacklevel=1)
        self._log_shared({f"{split}/loss": loss / targets})

    def _log_shared(self, metrics: Mapping[str, Tensor], on_bar: bool = True) -> None:
        # Every rank has the same values already. Without sync_dist, Lightning warns that they might not.
        self.log_dict({name: value.to(self.device) for name, value in metrics.items()}, prog_bar=on_bar, sync_dist=True)
