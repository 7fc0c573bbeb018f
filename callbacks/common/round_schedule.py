"""Running several trainings inside one ``fit``, by dividing the Trainer's epochs into rounds."""

import math
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from lightning_lora.compat.lightning import set_max_epochs, suspend_early_stopping_at_epoch_end
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.seeds import derived_seed
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError


class RoundSchedule:
    """Changes a Trainer's settings so that it runs ``count`` rounds of ``epochs`` epochs each.

    Args:
        trainer: The Trainer, before it starts training.
        changes: The stack on which each change is recorded. Closing it restores the Trainer's own settings.
        group: The prefix of the callback's options, for error messages.
        count: The number of rounds.
        epochs: The epochs in each round. A single round may leave this to the Trainer by giving ``None``.
        trains_clients: Whether the rounds are federated. Even a single round is then kept whole, but ``max_steps`` may
            be set, because the clients' sampler fits the last round into it.

    Attributes:
        epochs: The epochs in each round, or ``None`` for a single round that only ``max_steps`` or a callback ends.
    """

    def __init__(
        self,
        trainer: Trainer,
        changes: ExitStack,
        *,
        group: str,
        count: int,
        epochs: int | None,
        trains_clients: bool = False,
    ) -> None:
        self.count = count
        self._trainer = trainer
        self._changes = changes
        self._early_stopping_pause = changes.enter_context(ExitStack())
        if count > 1 or trains_clients:
            _require_whole_rounds(trainer, group, allows_max_steps=trains_clients)
            set_temporarily(changes, trainer, "reload_dataloaders_every_n_epochs", 1)
        self.epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs > 0 else None
        if epochs is not None:
            self.set_epochs(epochs)

    def set_epochs(self, epochs: int) -> None:
        """Set the number of epochs in each round, for the rest of this ``fit``."""
        set_max_epochs(self._changes, self._trainer, self.count * epochs)
        self.epochs = epochs

    def validate_every_n_epochs(self, epochs: int | None) -> None:
        """Set how often the Trainer validates, for the rest of this ``fit``."""
        set_temporarily(self._changes, self._trainer, "check_val_every_n_epoch", epochs)

    def pause_early_stopping(self) -> None:
        """Keep ``EarlyStopping`` from looking for its metric at the end of an epoch that has measured nothing."""
        suspend_early_stopping_at_epoch_end(self._early_stopping_pause, self._trainer)

    def resume_early_stopping(self) -> None:
        """Undo :meth:`pause_early_stopping`."""
        self._early_stopping_pause.close()

    def round_of_epoch(self, epoch: int) -> int:
        """Return the round that an epoch belongs to. Both are counted from 0."""
        if self.epochs is None:
            return 0
        return min(epoch // self.epochs, self.count - 1)

    @property
    def current(self) -> int:
        """The round of the Trainer's current epoch, counted from 0."""
        return self.round_of_epoch(self._trainer.current_epoch)

    @property
    def is_first_epoch(self) -> bool:
        """Whether the current epoch is the first of its round."""
        return self._trainer.current_epoch == self.current * (self.epochs or 0)

    @property
    def is_last_epoch(self) -> bool:
        """Whether the current epoch is the last of its round. It never is if the round's length is not known."""
        return self._trainer.current_epoch + 1 == (self.current + 1) * (self.epochs or 0)

    def start_round(self, seed: int) -> None:
        """Give the round that starts now a new optimizer state, learning-rate schedule and random state.

        Lightning does not restore random states from a checkpoint, so each round derives its own from ``seed``.
        """
        trainer = self._trainer
        seed_all(seed, self.current, trainer.global_rank)
        if self.count == 1 or self.epochs is None:
            return
        # This package's modules reset their own optimizer and schedule. Any other module's are created anew below.
        restart_optimization = getattr(trainer.lightning_module, "restart_optimization", None)
        if restart_optimization is not None:
            steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            restart_optimization(self.epochs * steps_per_epoch)
            return
        with ExitStack() as changes:
            # A schedule that asks for `estimated_stepping_batches` is then told the length of this round.
            set_max_epochs(changes, trainer, self.epochs)
            trainer.strategy.setup_optimizers(trainer)
        for optimizer in trainer.optimizers:  # The module may have returned the same optimizers again.
            optimizer.state.clear()


def datamodule_for_rounds(trainer: Trainer, callback: Callback) -> RowDataModule:
    """Return the Trainer's ``RowDataModule``. Raise ``InputError`` if it has none, or if it has already trained."""
    if trainer.global_step:
        raise InputError("This Trainer has trained already. Make a new one, and give its fit a round's ckpt_path.")
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, RowDataModule):
        raise InputError(
            f"{type(callback).__name__} has to choose which rows are served. Give the Trainer "
            "datamodule=RowDataModule(train, validation, collate_fn=...), or RowDataModule.wrap(your_datamodule)."
        )
    return data


def seed_all(*parts: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch with a seed that is derived from ``parts``."""
    seed = derived_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _require_whole_rounds(trainer: Trainer, group: str, allows_max_steps: bool) -> None:
    interval = getattr(trainer, "val_check_interval", 1.0)
    is_set = {
        "max_steps": trainer.max_steps != -1 and not allows_max_steps,
        "min_steps": bool(trainer.min_steps),
        "min_epochs": bool(trainer.min_epochs),
        # The float 1.0 means once an epoch, while the integer 1 means after every batch.
        "val_check_interval": not isinstance(interval, float) or interval != 1,
    }
    for option in is_set:
        if is_set[option]:
            raise InputError(
                f"trainer.{option} is set, and would cut into the rounds. Unset it, and set {group}.rounds."
            )


class ValidationMetrics:
    """Finds the metrics that a validation loop logged, whatever their names, by comparing with those before it."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {}

    def start(self, trainer: Trainer) -> None:
        """Remember the metrics that exist when a validation loop starts."""
        self._before = dict(trainer.callback_metrics)

    def collect(self, trainer: Trainer) -> dict[str, float]:
        """Return what rank 0 has logged since :meth:`start`, on every rank. A module need not average its metrics."""
        metrics = trainer.callback_metrics
        # Logging a metric replaces its tensor, so identity also detects a metric whose value has not changed.
        logged = {name: float(value) for name, value in metrics.items() if value is not self._before.get(name)}
        return trainer.strategy.broadcast(logged)
