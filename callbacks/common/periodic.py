"""Extra passes over the model that leave training unchanged, and a base for callbacks that make such passes.

A *pass* runs the model over the training rows outside the training loop, for example to score their influence.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lora.callbacks.common.compatibility import Role, callback_roles
from lightning_lora.callbacks.common.module_adapters import adapt_module
from lightning_lora.callbacks.common.results import ResultsCallback
from lightning_lora.compat.lightning import ending_epoch
from lightning_lora.core.validation import require_positive
from lightning_lora.devices.capabilities import forked_random_state
from lightning_lora.models.modes import evaluating
from lightning_lora.runtime.callbacks import find_callback, require_only
from lightning_lora.runtime.run_folder import is_dry_run, save_metrics
from lightning_lora.training.best_weights import BestWeights, best_weights

_INTERRUPTED_KEY = "interrupted_passes"
"""The entry of a checkpoint that maps a callback's ``group`` to the epoch whose pass was interrupted by a signal."""


@contextmanager
def extra_pass(module: LightningModule) -> Iterator[None]:
    """Put the module in evaluation mode with autograd on, and afterwards restore all modes and random states."""
    with (
        isolate_rng(include_cuda=False),
        forked_random_state(module.device),
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(module),
    ):
        yield


class PeriodicCallback(ResultsCallback, ABC):
    """A callback that makes a pass over the rows when training ends, and after ``Trainer.validate`` and ``test``.

    It can also make a pass after every few epochs. If a metric is monitored, the pass at the end of training sees the
    weights at which that metric was best.

    Args:
        group: The prefix of the callback's options, such as ``influence``. The callback's folder in the run's folder
            has the same name.
        every_n_epochs: The number of epochs between passes during training, or ``None`` for no such passes.
    """

    def __init__(self, group: str, every_n_epochs: int | None) -> None:
        require_positive(f"{group}.every_n_epochs", every_n_epochs)
        self.group = group
        self.every_n_epochs = every_n_epochs
        self._last_run_epoch = 0
        self._interrupted_epoch: int | None = None

    def roles(self) -> dict[Role, str]:
        """Return what this callback does, for the check that the Trainer's callbacks are compatible."""
        return {}

    @abstractmethod
    def _prepare(self, trainer: Trainer) -> None:
        """Raise ``InputError`` on every rank, before any training, if the pass is bound to fail or will not fit."""

    @abstractmethod
    def _run(self, trainer: Trainer, subfolder: str) -> None:
        """Make the pass, on every rank. ``subfolder`` is ``epoch_<n>``, or empty for the final weights."""

    def is_due(self, trainer: Trainer) -> bool:
        """Return whether a pass follows the epoch that is ending. The last epoch is left to the final pass."""
        epochs = trainer.current_epoch + 1
        is_last = epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps
        return bool(self.every_n_epochs and epochs % self.every_n_epochs == 0 and not is_last)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self, "Keep one; influence.estimator takes a list.")
        # Federated rounds keep track of the best model themselves.
        if stage == TrainerFn.FITTING and Role.TRAINS_CLIENTS not in callback_roles(trainer):
            BestWeights.follow(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This is the first hook in which the Trainer shows the loaders that were passed to `fit`.
        if not is_dry_run(trainer):
            with extra_pass(pl_module):
                self._prepare(trainer)
        if self._interrupted_epoch is not None:
            self._run_after_epoch(trainer, self._interrupted_epoch)
        self._interrupted_epoch = None
        self._last_run_epoch = 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_due(trainer):
            self._run_after_epoch(trainer, trainer.current_epoch + 1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A resumed run does not call `on_train_epoch_end` for this epoch again, so it has to make up for its pass.
        # The checkpoint therefore records the epoch, if its pass was due and has not finished.
        epoch = ending_epoch(trainer)
        if trainer.interrupted and epoch is not None and self.is_due(trainer):
            is_done = self._last_run_epoch == epoch
            checkpoint.setdefault(_INTERRUPTED_KEY, {})[self.group] = None if is_done else epoch

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self._interrupted_epoch = checkpoint.get(_INTERRUPTED_KEY, {}).get(self.group)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (keeper := find_callback(trainer, BestWeights)) is not None:
            keeper.catch_up(trainer)
            # A user's own module ends with its last weights, so the best ones, which are scored, would be lost.
            if not adapt_module(pl_module).saves_best_weights:
                keeper.save(trainer)
        with best_weights(trainer):
            save_metrics(trainer)  # The metrics come first because the run may be stopped during the long pass.
            self._run_final_pass(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._run_final_pass(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_final_pass(trainer, pl_module)

    def _run_after_epoch(self, trainer: Trainer, epoch: int) -> None:
        if not is_dry_run(trainer):
            with extra_pass(trainer.lightning_module):
                self._run(trainer, f"epoch_{epoch}")
        self._last_run_epoch = epoch

    def _run_final_pass(self, trainer: Trainer, module: LightningModule) -> None:
        if is_dry_run(trainer):
            return
        with extra_pass(module):
            if trainer.state.fn != TrainerFn.FITTING:
                self._prepare(trainer)
            self._run(trainer, "")


def is_snapshot_due(trainer: Trainer, count: int, earlier: Sequence[int]) -> bool:
    """Return whether the batch that just ended completes one of ``count`` equal parts of the training.

    A *snapshot* is whatever the caller records at such a moment, such as the weights or the rows' losses. If the
    training has no known end, a snapshot is due after each epoch instead.

    Args:
        trainer: The Trainer, at the end of a training batch.
        count: The number of snapshots in the whole training.
        earlier: The optimiser steps at which the earlier snapshots were taken.
    """
    total_steps = trainer.estimated_stepping_batches
    last_step = max(earlier, default=0)
    if 0 < total_steps < math.inf:
        parts_done_now = trainer.global_step * count // total_steps
        parts_done_at_last_snapshot = last_step * count // total_steps
        return parts_done_now > parts_done_at_last_snapshot
    return trainer.is_last_batch and trainer.global_step > last_step
