"""The base of the callbacks that need the training rows' gradients, which share one pass over those rows.

The *session* is the object that makes that pass. A *store* is a folder of gradients on disk.
"""

from abc import abstractmethod
from functools import reduce
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.callbacks.gradients.session import GRADIENTS_FOLDER, CaptureRequirements, CaptureSession
from lightning_lora.compat.lightning import callbacks_of, reloads_dataloaders
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.errors import InputError
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder


class CapturingCallback(PeriodicCallback):
    """A callback that reads the training rows' gradients from a :class:`CaptureSession`.

    A Trainer has one session. Its first ``CapturingCallback`` owns the session, and hands it to the others.
    """

    def __init__(self, options: CaptureOptions, every_n_epochs: int | None) -> None:
        super().__init__(options.group, every_n_epochs)
        self.options = options
        self._session: CaptureSession | None = None

    @abstractmethod
    def capture_requirements(self, runner: LightningRunner) -> CaptureRequirements:
        """Return what this callback needs of the session."""

    @property
    def uses_session(self) -> bool:
        """Whether this callback takes part in the shared pass."""
        return True

    def capture_session(self, trainer: Trainer) -> CaptureSession:
        """Return the Trainer's session. It is created on first use, and anew if the loaders may have been reloaded."""
        callbacks = session_callbacks(trainer)
        if callbacks[0] is not self:
            return callbacks[0].capture_session(trainer)
        session = self._session
        if session is None or (reloads_dataloaders(trainer) and session.epoch != trainer.current_epoch):
            options = _shared_options(trainer)
            runner = options.make_runner(trainer)
            if trainer.state.fn == TrainerFn.FITTING and session is None:
                _require_new_store(options, runner.ranks)
                back_up_on_rank_zero(trainer, run_folder(trainer) / GRADIENTS_FOLDER)
            requirements = [callback.capture_requirements(runner) for callback in callbacks]
            session = self._session = CaptureSession(runner, options, requirements)
        return session

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._session = None
        if self.uses_session:
            # This raises at once if the callbacks' options conflict, or if the module has no loss per row.
            _shared_options(trainer).make_runner(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._session = None


def session_callbacks(trainer: Trainer) -> list[CapturingCallback]:
    """Return the Trainer's callbacks that share the capture session, in the Trainer's order."""
    return [
        callback
        for callback in callbacks_of(trainer)
        if isinstance(callback, CapturingCallback) and callback.uses_session
    ]


def _shared_options(trainer: Trainer) -> CaptureOptions:
    merged = reduce(CaptureOptions.merged_with, (callback.options for callback in session_callbacks(trainer)))
    return merged.with_store_settings(distributed_context(trainer))


def _require_new_store(options: CaptureOptions, ranks: DistributedContext) -> None:
    """Raise ``InputError`` if the folder that the option ``store`` names already holds gradients.

    Training is about to change the weights, which would make those gradients obsolete.
    """
    if options.store is None:
        return
    has_manifest = any(Path(options.store).expanduser().rglob("manifest.json"))
    if any(ranks.all_gather_object(has_manifest)):
        raise InputError(
            f"{options.group}.store is {options.store!r}, which has the gradients of other weights than training will "
            "end on. Name a new folder; or, to use that one, run the influence command."
        )
