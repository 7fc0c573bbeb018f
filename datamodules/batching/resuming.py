"""Resuming from any checkpoint at the position where an unbroken run would be.

Left alone, Lightning skips a validation that was due when the checkpoint was saved, drops the first batches of an
update that was half accumulated, and takes an epoch that was cut short for a whole one. This module corrects the
progress counters in the checkpoint's ``loops`` entry before Lightning reads them.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lora.compat.lightning import cancel_epoch_restart, is_validation_due
from lightning_lora.compat.lightning_counters import correct_position
from lightning_lora.core.data_settings import TextModel

_KEY = "resuming"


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
        self._metrics = saved.get("metrics", {})
        accumulation = saved.get("accumulate_grad_batches", trainer.accumulate_grad_batches)
        # Only this package's modules are sent on to validation or to the end of the epoch. The hooks of another
        # module may need state that the epoch's earlier steps collected, and that the checkpoint lacks.
        # `saved` is empty if the checkpoint was written without this callback.
        needs_validation = saved.get("is_validation_due") if isinstance(pl_module, TextModel) else None
        self._starts_an_epoch = correct_position(checkpoint, accumulation, needs_validation)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self._metrics.items()})
        if self._starts_an_epoch:  # With max_steps, Lightning would otherwise run an epoch of no batches.
            cancel_epoch_restart(trainer)
        self._metrics = {}
        self._starts_an_epoch = False
