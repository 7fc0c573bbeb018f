"""The two ways in which training stops: at its last update, and on a signal."""

import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lora.compat.lightning import suspend_training_minimums
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.text import counted
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder, save_checkpoint
from lightning_lora.runtime.signals import SIGTERM_STATUS


def is_last_update(trainer: Trainer) -> bool:
    """Return whether the batch that was trained last is the last of the whole ``fit``."""
    whole_epochs = trainer.current_epoch + int(trainer.is_last_batch)
    may_stop = whole_epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    max_epochs = trainer.max_epochs or 0  # Both None and -1 mean that there is no limit.
    is_out_of_epochs = trainer.is_last_batch and max_epochs > 0 and whole_epochs >= max_epochs
    return (trainer.should_stop and may_stop) or is_out_of_epochs or trainer.global_step == trainer.max_steps


class FinalValidation(Callback):
    """Validates after the last update, whatever the Trainer's intervals are. ``RowLossModule`` adds it to a Trainer."""

    def __init__(self) -> None:
        self._has_asked_to_stop = False
        self._changes = ExitStack()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.enable_validation or not is_last_update(trainer):
            return
        # Lightning validates once more when it is asked to stop, if it may stop and the epoch has validations.
        self._has_asked_to_stop = not trainer.should_stop
        trainer.should_stop = True
        if (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            set_temporarily(self._changes, trainer, "check_val_every_n_epoch", 1)
        suspend_training_minimums(self._changes, trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw_request(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw_request(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._changes.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._has_asked_to_stop = False
        self.on_train_end(trainer, pl_module)

    def _withdraw_request(self, trainer: Trainer) -> None:
        """Clear the ``should_stop`` that this callback set, which others would read as an early stop."""
        if self._has_asked_to_stop:
            trainer.should_stop = False
            self._has_asked_to_stop = False


class SafeStop(Callback):
    """Saves a checkpoint after the next update on SIGTERM or Ctrl-C, and stops. ``RowLossModule`` adds it to a Trainer.

    It replaces Lightning's handler of SIGTERM, which stops after any batch and saves nothing. That handler also starts
    a collective wherever the signal finds a process, which breaks the order of collectives under DDP. Here the
    processes compare their signals after each update, so a signal to any of them stops them all at the same place.

    Attributes:
        saved: The path of the checkpoint that was saved because of a signal, if there is one.
    """

    def __init__(self) -> None:
        self.saved: Path | None = None
        self._signal = 0  # The number of the signal that has arrived, or 0.
        self._saved_step = 0  # The global step of the latest checkpoint.
        self._checked_step = 0  # The global step at the end of the latest training batch.
        self._epoch: int | None = None  # The epoch of the latest training batch.
        self._max_epochs: int | None = None
        self._has_equal_validation_batches = False
        self._is_stopping = False
        self._has_local_updates = False
        self._users_handler: Any = None
        self._has_handlers = False

    def prepare(self, has_local_updates: bool) -> None:
        """Forget any earlier run. This has to come before Lightning installs its handlers.

        Args:
            has_local_updates: Whether each process trains weights of its own during an epoch, as in a federated round.
        """
        self.saved = None
        self._epoch = None
        self._is_stopping = False
        self._has_local_updates = has_local_updates
        self._users_handler = signal.getsignal(signal.SIGTERM)

    def has_training_ended(self, trainer: Trainer) -> bool:
        """Return whether the last epoch is over, so that only the work of other callbacks is left."""
        if self._epoch in (None, trainer.current_epoch):  # No batch has been trained, or an epoch is under way.
            return False
        is_out_of_epochs = trainer.current_epoch == self._max_epochs
        return trainer.should_stop or is_out_of_epochs or trainer.global_step == trainer.max_steps

    def heed_signal(self, trainer: Trainer) -> None:
        """Stop within a long pass over the rows, if a signal has come and no update is lost by that.

        A *pass* is any loop over the rows other than training, such as a test or a callback's scoring. Several
        processes cannot agree on a checkpoint within a pass. They finish it, and save after the next update.
        """
        is_in_an_epoch = trainer.state.fn == TrainerFn.FITTING and self._epoch == trainer.current_epoch
        must_save_first = trainer.world_size > 1 and is_in_an_epoch and self._has_unsaved_updates(trainer)
        if self._signal and not must_save_first:
            self._stop(self._signal)

    def save_after_interrupted_pass(self, trainer: Trainer) -> None:
        """Save any unsaved updates. Call this only after a pass that swapped the module's weights has restored them."""
        is_alone_in_fit = trainer.state.fn == TrainerFn.FITTING and trainer.world_size == 1
        if self._is_stopping and is_alone_in_fit and self._has_unsaved_updates(trainer):
            self._save(trainer)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step
        self._install_handlers(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = self._checked_step = trainer.global_step
        self._install_handlers(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_handlers(trainer)
        counts = distributed_context(trainer).all_gather_object(trainer.num_val_batches)
        self._has_equal_validation_batches = all(count == counts[0] for count in counts)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_handlers(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_handlers(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        has_updated = trainer.global_step > self._checked_step
        self._checked_step = trainer.global_step
        self._epoch = trainer.current_epoch
        self._max_epochs = trainer.max_epochs  # A callback that changed this limit may restore it when the run fails.
        if has_updated:
            self._save_and_stop_if_signalled(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            self.heed_signal(trainer)
        elif self._has_equal_validation_batches:
            self._save_and_stop_if_signalled(trainer)

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.heed_signal(trainer)

    def on_predict_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.heed_signal(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._signal:  # The signal came too late to cut training short, but the program still has to stop.
            self._saved_step = trainer.global_step
            self._stop(self._signal)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.save_after_interrupted_pass(trainer)
        self._forget_handlers()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget_handlers()

    def _install_handlers(self, trainer: Trainer) -> None:
        """Install the handlers. When the run ends, Lightning restores the handlers from before the run."""
        if self._has_handlers or threading.current_thread() is not threading.main_thread():
            return
        self._has_handlers = True
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._signal = signal.SIGTERM if trainer.received_sigterm else 0
        if trainer.state.fn == TrainerFn.FITTING and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_sigint)

    def _forget_handlers(self) -> None:
        self._has_handlers = False
        self._users_handler = None
        self._signal = 0

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        if callable(self._users_handler):
            self._users_handler(number, frame)

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank_zero_info("\nThe run stops as soon as its work is safe. Press Ctrl-C again to stop at once.")

    def _save_and_stop_if_signalled(self, trainer: Trainer) -> None:
        """Save and stop if any rank has received a signal. All ranks must call this."""
        own = torch.tensor([self._signal == signal.SIGTERM, self._signal == signal.SIGINT])
        sigterms, sigints = distributed_context(trainer).all_reduce(own.int()).tolist()
        if not sigterms and not sigints:
            return
        self._signal = signal.SIGTERM if sigterms else signal.SIGINT
        if self._has_unsaved_updates(trainer):
            self._save(trainer)
        # After the last update of the run or of a federated round, little is left before its result is written.
        if not (is_last_update(trainer) or (self._has_local_updates and trainer.is_last_batch)):
            self._stop(self._signal)

    def _has_unsaved_updates(self, trainer: Trainer) -> bool:
        """Return whether a checkpoint would save any work. No run can be resumed from one process's local updates."""
        return trainer.global_step > self._saved_step and not self._has_local_updates and not is_dry_run(trainer)

    def _save(self, trainer: Trainer) -> None:
        path = run_folder(trainer) / "checkpoints" / f"stopped-step={trainer.global_step}.ckpt"
        save_checkpoint(trainer, path)
        self.saved = path
        updates = counted(trainer.global_step, "update")
        rank_zero_info(f"\nTraining was told to stop. The checkpoint {path} has its {updates}.")

    def _stop(self, number: int) -> None:
        self._is_stopping = True
        raise KeyboardInterrupt if number == signal.SIGINT else SIGTERMException(SIGTERM_STATUS)
