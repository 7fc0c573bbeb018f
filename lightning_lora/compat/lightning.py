"""The private and undeclared parts of Lightning that this package uses."""

from contextlib import ExitStack
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.amp import GradScaler

from lightning_lora.core.patching import set_temporarily

__all__ = ["is_overridden"]

SHARDED_CHECKPOINT_METADATA = "meta.pt"
"""The file in the folder of a sharded checkpoint that holds everything but the weights and the optimizer's state."""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's own list of callbacks, which Lightning documents but does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def is_spawned(trainer: Trainer) -> bool:
    """Return whether the strategy spawns processes that end with each call, and hand back only the weights."""
    # The class of Lightning's spawning launcher is private, so it is recognised by a method that only it has.
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def drop_schedulers(trainer: Trainer) -> None:
    """Keep the Trainer from stepping the module's learning-rate schedulers, for the rest of this ``fit``."""
    trainer.strategy.lr_scheduler_configs = []


def suspend_early_stopping_at_epoch_end(changes: ExitStack, trainer: Trainer) -> None:
    """Keep ``EarlyStopping`` from checking its metric at the end of training epochs, until ``changes`` is closed.

    It decides where to check from the Trainer's settings at set-up, and has no public switch.
    """
    for callback in callbacks_of(trainer):
        if isinstance(callback, EarlyStopping) and callback._check_on_train_epoch_end:
            set_temporarily(changes, callback, "_check_on_train_epoch_end", False)


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, if it has been given to one."""
    try:
        return module.trainer
    except RuntimeError:
        return None


def begun_epochs(trainer: Trainer) -> int:
    """Return how many epochs have begun. Unlike ``current_epoch``, this stays the same when an epoch ends."""
    return trainer.fit_loop.epoch_progress.current.ready


def ending_epoch(trainer: Trainer) -> int | None:
    """Return the number, from 1, of the epoch whose closing hooks are running, or ``None`` at any other time."""
    epochs = trainer.fit_loop.epoch_progress.current
    return epochs.processed if epochs.processed > epochs.completed else None  # type: ignore[attr-defined]


def reloads_dataloaders(trainer: Trainer) -> bool:
    """Return whether the Trainer asks for new loaders every few epochs."""
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def logging_interval(trainer: Trainer) -> int:
    """Return the number of optimizer steps from one logged step to the next, which is at least 1."""
    return max(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]


def gradient_scaler(trainer: Trainer) -> GradScaler | None:
    """Return the scaler with which the precision plugin multiplies the loss, as it does for 16-mixed."""
    return getattr(trainer.precision_plugin, "scaler", None)


def has_gradient_scaler(trainer: Trainer) -> bool:
    """Return whether the precision plugin scales the loss."""
    return gradient_scaler(trainer) is not None


def saves_distributed_checkpoints(trainer: Trainer) -> bool:
    """Return whether the strategy has each process save its own part of a checkpoint."""
    return getattr(trainer.strategy, "_save_distributed_checkpoint", False)


def set_max_epochs(changes: ExitStack, trainer: Trainer, epochs: int) -> None:
    """Set ``max_epochs``, which has no public setter, until ``changes`` is closed."""
    set_temporarily(changes, trainer.fit_loop, "max_epochs", epochs)


def suspend_training_minimums(changes: ExitStack, trainer: Trainer) -> None:
    """Switch off ``min_epochs`` and ``min_steps``, which have no public setters, until ``changes`` is closed."""
    set_temporarily(changes, trainer.fit_loop, "min_epochs", 0)
    set_temporarily(changes, trainer.fit_loop.epoch_loop, "min_steps", None)


def loaders_given_to_fit(trainer: Trainer, split: Literal["train", "validation"]) -> Any:
    """Return the loaders that the running ``Trainer.fit`` got as an argument, or ``None`` if a hook provides them."""
    loop = trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop
    source = getattr(loop, "_data_source", None)
    return None if source is None or source.is_module() else source.instance


def unwrap_distributed_sampler(sampler: Any) -> Any:
    """Return the user's own sampler if Lightning has wrapped it for DDP, and any other sampler as it is."""
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):
        return sampler.dataset._sampler
    return sampler


def batches_started_in_epoch(trainer: Trainer) -> int:
    """Return how many training batches of the current epoch have been started, counting those before resuming."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def cancel_epoch_restart(trainer: Trainer) -> None:
    """Make a resumed Trainer begin a new epoch, and not continue the checkpoint's."""
    trainer.fit_loop.epoch_loop.restarting = False


def is_validation_due(trainer: Trainer) -> bool:
    """Return whether the Trainer's intervals call for a validation after the batch that was trained last."""
    every_n_epochs = trainer.check_val_every_n_epoch
    every_n_batches = getattr(trainer, "val_check_batch", None)
    if not trainer.enable_validation or not every_n_batches:
        return False
    if every_n_epochs and (trainer.current_epoch + 1) % every_n_epochs != 0:
        return False
    loop = trainer.fit_loop.epoch_loop
    # Without an interval in epochs, Lightning counts the interval in batches across the epochs.
    batch_index = loop.batch_idx if every_n_epochs else loop.total_batch_idx
    return (batch_index + 1) % every_n_batches == 0
