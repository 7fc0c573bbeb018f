"""Passes over the model that training does not notice, and the moments at which callbacks make them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.core.validation import require_positive
from lightning_lora.models.modes import evaluating
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback, require_only
from lightning_lora.runtime.run_folder import is_dry_run, save_metrics
from lightning_lora.training.best_weights import BestWeights, best_weights

_INTERRUPTED = "interrupted_passes"
"""A checkpoint's entry with the epoch whose pass a signal has cut short, by the callback's group."""


@contextmanager
def extra_pass(module: LightningModule) -> Iterator[None]:
    """Evaluation mode with autograd on. Every random state, and each submodule's own mode, is put back afterwards."""
    is_cuda = module.device.type == "cuda"
    with isolate_rng(include_cuda=is_cuda), torch.inference_mode(False), torch.enable_grad(), evaluating(module):
        yield


class PeriodicCallback(Callback, ABC):
    """Runs when training ends, every n epochs before that, and after ``Trainer.validate`` and ``Trainer.test``.

    Where a metric is monitored, the run at the end of training sees the weights at which that metric was best.

    Attributes:
        group: The name of its options, and of its folder in the run's.
    """

    def __init__(self, group: str, every_n_epochs: int | None) -> None:
        require_positive(f"{group}.every_n_epochs", every_n_epochs)
        self.group, self.every_n_epochs = group, every_n_epochs
        self._last_run_epoch = 0
        self._interrupted_epoch: int | None = None

    def roles(self) -> dict[Role, str]:
        return {Role.SCORES_ROWS: type(self).__name__}

    @abstractmethod
    def _prepare(self, trainer: Trainer) -> None:
        """Before training: refuse, on every rank, what is bound to fail, and work that will not fit."""

    @abstractmethod
    def _run(self, trainer: Trainer, subfolder: str) -> None:
        """Do the work, on every rank. ``subfolder`` is ``epoch_<n>``, or empty for the final weights."""

    def is_due(self, trainer: Trainer) -> bool:
        """At the end of an epoch."""
        epochs = trainer.current_epoch + 1
        is_last = epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps
        return bool(self.every_n_epochs and epochs % self.every_n_epochs == 0 and not is_last)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self, "Keep one; influence.estimator takes a list.")
        if stage == TrainerFn.FITTING:
            BestWeights.follow(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not sooner: only now does the Trainer show loaders that were passed to `fit`.
        if not is_dry_run(trainer):
            with extra_pass(pl_module):
                self._prepare(trainer)
        if self._interrupted_epoch is not None:
            self._run_after_epoch(trainer, self._interrupted_epoch)
        self._interrupted_epoch, self._last_run_epoch = None, 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_due(trainer):
            self._run_after_epoch(trainer, trainer.current_epoch + 1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        epochs: Any = trainer.fit_loop.epoch_progress.current
        is_ending_an_epoch = epochs.processed > epochs.completed  # A resumed run will not end that epoch again.
        if trainer.interrupted and is_ending_an_epoch and self.is_due(trainer):
            is_done = self._last_run_epoch == epochs.processed
            checkpoint.setdefault(_INTERRUPTED, {})[self.group] = None if is_done else epochs.processed

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self._interrupted_epoch = checkpoint.get(_INTERRUPTED, {}).get(self.group)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (keeper := find_callback(trainer, BestWeights)) is not None:
            keeper.catch_up(trainer)
            if not isinstance(
                pl_module, TransformersModule
            ):  # It keeps its last weights, and may have saved no others.
                keeper.save(trainer)
        with best_weights(trainer):
            save_metrics(trainer)  # The run may be stopped within the long pass.
            self._run_last(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._run_last(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_last(trainer, pl_module)

    def _run_after_epoch(self, trainer: Trainer, number: int) -> None:
        if not is_dry_run(trainer):
            with extra_pass(trainer.lightning_module):
                self._run(trainer, f"epoch_{number}")
        self._last_run_epoch = number

    def _run_last(self, trainer: Trainer, module: LightningModule) -> None:
        if not is_dry_run(trainer):
            with extra_pass(module):
                if trainer.state.fn != TrainerFn.FITTING:
                    self._prepare(trainer)
                self._run(trainer, "")


def is_snapshot_due(trainer: Trainer, count: int, earlier: Sequence[int]) -> bool:
    """After a batch: whether it ends one of ``count`` even parts of the training, or an epoch if there is no end.

    ``earlier`` are the steps at which that was so before.
    """
    steps, last = trainer.estimated_stepping_batches, max(earlier, default=0)
    if 0 < steps < math.inf:
        return trainer.global_step * count // steps > last * count // steps
    return trainer.is_last_batch and trainer.global_step > last
