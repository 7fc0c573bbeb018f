"""Resuming from any checkpoint at the position where an unbroken run would be.

Left alone, Lightning skips a validation that was due when the checkpoint was saved, drops the first batches of an
update that was half accumulated, and takes an epoch that was cut short for a whole one. This module corrects the
progress counters in the checkpoint's ``loops`` entry before Lightning reads them.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lora.core.data_settings import TextModel
from lightning_lora.runtime.compat import cancel_epoch_restart, is_validation_due

_KEY = "resuming"
_SCOPES = ("total", "current")
_BATCHES = "epoch_loop.batch_progress"
_VALIDATION = "epoch_loop.val_loop.batch_progress"

Counters = dict[str, Any]
"""The state of Lightning's fit loop. Each counter says how many are ready, started, processed and completed."""


class ExactResuming(Callback):
    """Corrects a checkpoint's position in the run. ``RowDataModule`` adds this callback to its Trainer."""

    def __init__(self) -> None:
        self._metrics: dict[str, float] = {}
        self._starts_an_epoch = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Callbacks that run at the end of the epoch may monitor these, and no training step will log them again.
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("train/")}
        checkpoint[_KEY] = {
            "metrics": metrics,
            "is_validation_due": is_validation_due(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != TrainerFn.FITTING or "loops" not in checkpoint:
            return
        saved = checkpoint.get(_KEY, {})
        counters = checkpoint["loops"]["fit_loop"]
        epochs = counters["epoch_progress"]["total"]
        batches = counters[_BATCHES]
        self._metrics = saved.get("metrics", {})
        self._starts_an_epoch = batches["is_last_batch"] and epochs["processed"] == epochs["started"]
        if self._starts_an_epoch:
            _complete(counters["epoch_progress"])
            return
        if batches["current"]["ready"]:
            _reopen_epoch(counters)
        accumulation = saved.get("accumulate_grad_batches", trainer.accumulate_grad_batches)
        unstepped = batches["current"]["ready"] % accumulation
        if unstepped and not batches["is_last_batch"]:
            _rewind(counters, unstepped)
        # Only this package's modules are sent on to validation or to the end of the epoch. The hooks of another
        # module may need state that the epoch's earlier steps collected, and that the checkpoint lacks.
        # `saved` is empty if the checkpoint was written without this callback.
        elif saved and isinstance(pl_module, TextModel):
            _finish_batch(counters, saved["is_validation_due"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self._metrics.items()})
        if self._starts_an_epoch:  # With max_steps, Lightning would otherwise run an epoch of no batches.
            cancel_epoch_restart(trainer)
        self._metrics = {}
        self._starts_an_epoch = False


def _complete(counter: Counters) -> None:
    """Count everything that was processed as completed."""
    for scope in _SCOPES:
        counter[scope]["completed"] = counter[scope]["processed"]


def _reopen_epoch(counters: Counters) -> None:
    """Count the epoch as under way, also if ``max_steps``, ``max_time`` or a callback has ended it early."""
    for scope in _SCOPES:
        epochs = counters["epoch_progress"][scope]
        epochs["processed"] = epochs["completed"] = epochs["started"] - 1


def _rewind(counters: Counters, batches: int) -> None:
    """Go back to the start of the unfinished update, since checkpoints do not hold gradients."""
    for scope in _SCOPES:
        counter = counters[_BATCHES][scope]
        counter.update(dict.fromkeys(counter, counter["ready"] - batches))


def _finish_batch(counters: Counters, needs_validation: bool) -> None:
    """Have Lightning run what was still to follow the last batch: its validation, and the end of the epoch."""
    batches = counters[_BATCHES]
    validation = counters[_VALIDATION]
    # The batch is open if the checkpoint was saved after its training step, but before Lightning counted it as done.
    is_open = batches["total"]["completed"] < batches["total"]["processed"]
    is_validating = validation["total"]["completed"] < validation["total"]["ready"]
    if is_validating or (is_open and needs_validation):
        _complete(batches)
        # These counts say that the first validation batch has started and not ended, so Lightning resumes there.
        done = validation["total"]["completed"]
        validation["total"] = {"ready": done + 1, "started": done + 1, "processed": done, "completed": done}
        validation["current"] = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
        validation["is_last_batch"] = False
    elif is_open and batches["is_last_batch"]:
        _complete(batches)
        # This is the step at which loggers write. The checkpoint was saved before Lightning had raised it.
        counters["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
