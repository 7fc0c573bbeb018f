"""Passes over the model that training does not notice, and the moments at which callbacks make them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lora.datamodules.row import TRANSFER_HOOKS, RowDataModule
from lightning_lora.errors import InputError, require_positive
from lightning_lora.files import set_aside
from lightning_lora.modules.row_loss import evaluating
from lightning_lora.rows import Rows
from lightning_lora.run import is_dry_run, run_folder


@contextmanager
def extra_pass(module: LightningModule) -> Iterator[None]:
    """Evaluation mode with autograd on. Every random state, and each submodule's own mode, is put back afterwards."""
    is_cuda = module.device.type == "cuda"
    with isolate_rng(include_cuda=is_cuda), torch.inference_mode(False), torch.enable_grad(), evaluating(module):
        yield


def load_batch(trainer: Trainer, rows: Rows, ids: Sequence[int]) -> Any:
    """A batch as a step would get it: in the Trainer's precision, through the batch-transfer hooks, on the device."""
    datamodule = row_datamodule(trainer)
    before, transfer, after = (
        getattr(datamodule if is_overridden(hook, datamodule) else trainer.lightning_module, hook)
        for hook in TRANSFER_HOOKS
    )
    batch = before(trainer.precision_plugin.convert_input(rows.batch(ids)), 0)
    return after(transfer(batch, trainer.strategy.root_device, 0), 0)


def row_datamodule(trainer: Trainer) -> RowDataModule:
    datamodule = getattr(trainer, "datamodule", None)
    if not isinstance(datamodule, RowDataModule):
        raise InputError(
            "Gradient capture needs rows that keep their ids. Give the Trainer "
            "datamodule=RowDataModule(dataset, collate_fn=...) or datamodule=RowDataModule.wrap(your_datamodule)."
        )
    return datamodule


class PeriodicCallback(Callback, ABC):
    """Runs when training ends, every n epochs before that, and after ``Trainer.validate`` and ``Trainer.test``."""

    def __init__(self, folder_name: str, every_n_epochs: int | None) -> None:
        require_positive(f"{folder_name}.every_n_epochs", every_n_epochs)
        self.every_n_epochs = every_n_epochs
        self._folder_name = folder_name
        self._has_written = False

    @abstractmethod
    def require_room(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse, on every rank, work that will not fit in memory or on disk."""

    @abstractmethod
    def _run(self, trainer: Trainer, module: LightningModule, folder: Path) -> None:
        """Do the work, on every rank, and leave its files in ``folder``."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(callback, type(self)) for callback in callbacks_of(trainer)) > 1:
            raise InputError(
                f"The Trainer has two {type(self).__name__} callbacks, which would write to one folder. Keep one; "
                "influence.estimator takes a list."
            )
        self._has_written = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_dry_run(trainer):
            self.require_room(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        is_last = epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps
        if self.every_n_epochs and epochs % self.every_n_epochs == 0 and not is_last:
            self._run(trainer, pl_module, self._folder(trainer) / f"epoch_{epochs}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_last(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._run_last(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_last(trainer, pl_module)

    def _run_last(self, trainer: Trainer, module: LightningModule) -> None:
        if is_dry_run(trainer):
            return
        if trainer.state.fn != TrainerFn.FITTING:
            self.require_room(trainer, module)
        self._run(trainer, module, self._folder(trainer))

    def _folder(self, trainer: Trainer) -> Path:
        folder = run_folder(trainer) / self._folder_name
        if not self._has_written:
            if trainer.is_global_zero:
                set_aside(folder)
            trainer.strategy.barrier()
            self._has_written = True
        return folder


def callbacks_of(trainer: Trainer) -> list[Callback]:
    # Lightning documents this attribute and does not declare it.
    return trainer.callbacks  # type: ignore[attr-defined]
