"""Several trainings inside one ``fit``: the Trainer's epochs in rounds, each with a new optimiser and schedule."""

import math
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.seeds import derived_seed
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.runtime.callbacks import callbacks_of


class Rounds:
    """Sets the Trainer up for ``count`` rounds, until :meth:`close`. A single round may keep the Trainer's own length,
    unless that ``is_strict``.

    Attributes:
        epochs: In each round; ``None`` for a single round that only ``max_steps`` or a callback ends.
    """

    def __init__(self, trainer: Trainer, group: str, count: int, epochs: int | None, is_strict: bool = False) -> None:
        self._trainer, self.count, self._changes = trainer, count, ExitStack()
        self._pause = self._changes.enter_context(ExitStack())
        if count > 1 or is_strict:
            _require_whole_rounds(trainer, group)
            self.set(trainer, "reload_dataloaders_every_n_epochs", 1)
        if epochs is not None:
            self.set(trainer.fit_loop, "max_epochs", count * epochs)
        self.epochs = epochs or (trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None)

    def validate_once_a_round(self) -> None:
        if self.count > 1 and self._trainer.enable_validation:
            self.set(self._trainer, "check_val_every_n_epoch", self.epochs)

    def pause_early_stopping(self, is_paused: bool) -> None:
        """Keep ``EarlyStopping`` from looking for its metric at the end of an epoch that measures nothing.

        It chose to look there from the Trainer's settings before the rounds changed them, and has no public switch.
        """
        self._pause.close()
        for callback in callbacks_of(self._trainer) if is_paused else ():
            if isinstance(callback, EarlyStopping) and callback._check_on_train_epoch_end:
                set_temporarily(self._pause, callback, "_check_on_train_epoch_end", False)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Until :meth:`close`."""
        set_temporarily(self._changes, owner, name, value)

    def hold(self, handle: Any) -> None:
        self._changes.enter_context(handle)

    def close(self) -> None:
        self._changes.close()

    def of_epoch(self, epoch: int) -> int:
        return min(epoch // self.epochs, self.count - 1) if self.epochs else 0

    @property
    def current(self) -> int:
        return self.of_epoch(self._trainer.current_epoch)

    @property
    def is_first_epoch(self) -> bool:
        return self._trainer.current_epoch == self.current * (self.epochs or 0)

    @property
    def is_last_epoch(self) -> bool:
        return self._trainer.current_epoch + 1 == (self.current + 1) * (self.epochs or 0)

    def begin(self, seed: int) -> None:
        """At the start of a round's first epoch. Lightning restores no random state, so each round has its own."""
        trainer, module = self._trainer, self._trainer.lightning_module
        seed_all(seed, self.current, trainer.global_rank)
        if self.count == 1 or self.epochs is None:
            return
        if (restart := getattr(module, "restart_optimization", None)) is not None:
            restart(self.epochs * math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
            return
        # A schedule that asks for `estimated_stepping_batches` is then told this round's.
        whole, trainer.fit_loop.max_epochs = trainer.max_epochs, self.epochs
        trainer.strategy.setup_optimizers(trainer)
        trainer.fit_loop.max_epochs = whole
        for optimizer in trainer.optimizers:  # The module may have kept them.
            optimizer.state.clear()


def data_for_rounds(trainer: Trainer, callback: Callback) -> RowDataModule:
    """That of a Trainer that can take them."""
    if trainer.global_step:
        raise InputError("This Trainer has trained already. Make a new one, and give its fit a round's ckpt_path.")
    if not isinstance(data := getattr(trainer, "datamodule", None), RowDataModule):
        raise InputError(
            f"{type(callback).__name__} has to choose what is served. Give the Trainer datamodule=RowDataModule(train, "
            "validation, collate_fn=...), or RowDataModule.wrap(your_datamodule)."
        )
    return data


def seed_all(*parts: int) -> None:
    state = derived_seed(*parts)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(state)


def _require_whole_rounds(trainer: Trainer, group: str) -> None:
    interval = getattr(trainer, "val_check_interval", 1.0)
    cuts = {
        "max_steps": trainer.max_steps != -1,
        "min_steps": bool(trainer.min_steps),
        "min_epochs": bool(trainer.min_epochs),
        "val_check_interval": not isinstance(interval, float) or interval != 1,
    }
    if option := next((name for name, is_set in cuts.items() if is_set), None):
        raise InputError(f"trainer.{option} is set, and would cut into the rounds. Unset it, and set {group}.rounds.")


class ValidationWatch:
    """Tells what a validation loop logged, under whatever names, from what was there before."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._before = trainer, dict[str, Any]()

    def start(self) -> None:
        self._before = dict(self._trainer.callback_metrics)

    def metrics(self) -> dict[str, float]:
        """The first rank's, on every rank: a module need not average them."""
        logged = self._trainer.callback_metrics.items()
        own = {name: float(value) for name, value in logged if value is not self._before.get(name)}
        return self._trainer.strategy.broadcast(own)
