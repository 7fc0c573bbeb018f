"""Every use of a Lightning attribute that is private or undeclared, so that an upgrade has one place to check."""

from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer

from lightning_lora.core.patching import set_temporarily


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, if it has been given to one."""
    try:
        return module.trainer
    except RuntimeError:
        return None


def begun_epochs(trainer: Trainer) -> int:
    """Return how many epochs have begun. Unlike ``current_epoch``, this stays the same when an epoch ends."""
    return trainer.fit_loop.epoch_progress.current.ready


def logging_interval(trainer: Trainer) -> int:
    """Return the number of optimizer steps from one logged step to the next, which is at least 1."""
    return max(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]


def has_gradient_scaler(trainer: Trainer) -> bool:
    """Return whether the precision plugin scales the loss, as it does for 16-mixed."""
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def saves_distributed_checkpoints(trainer: Trainer) -> bool:
    """Return whether the strategy has each process save its own part of a checkpoint."""
    return getattr(trainer.strategy, "_save_distributed_checkpoint", False)


def suspend_training_minimums(changes: ExitStack, trainer: Trainer) -> None:
    """Switch off ``min_epochs`` and ``min_steps``, which have no public setters, until ``changes`` is closed."""
    set_temporarily(changes, trainer.fit_loop, "min_epochs", 0)
    set_temporarily(changes, trainer.fit_loop.epoch_loop, "min_steps", None)
