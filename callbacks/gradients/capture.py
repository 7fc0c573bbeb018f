"""The callback that stores every training row's gradient.

A *store* is a folder of per-row gradients. The *session* is the one pass over the rows that fills it, which this
callback shares with ``InfluenceScoring``.
"""

import os
from typing import Any, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.module_adapters import LossFunction, StepLoss
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.gradients.base import CapturingCallback, session_callbacks
from lightning_lora.callbacks.gradients.during_training import StepCapture
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.callbacks.gradients.session import CaptureRequirements
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.collection import Reduction
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import ProjectionOption, Storage
from lightning_lora.influence.registry import default_estimator, make_estimator
from lightning_lora.models.inspection import Layers
from lightning_lora.runtime.console import print_paragraph


class GradientCapture(CapturingCallback):
    """Saves every training row's gradient in the run's gradients/ folder, so that queries can be scored later.

    InfluenceScoring does not need this callback. If a Trainer has both, they share one pass over the rows.

    Args:
        reduction: Whether a row's loss is the sum or the mean over its target tokens.
        every_n_epochs: Also capture the gradients after every n-th epoch, into gradients/epoch_<n>/. By default they
            are captured only when training ends.
        tokens_per_batch: The most tokens in a batch of the gradient pass, padding included. The default is 256 on a
            CPU, and on a GPU as many as fit in its memory.
        loss_fn: A function (module, batch) that returns one loss per row. It is needed for a module that has no
            row_losses method and does not wrap a Hugging Face model.
        store: The folder for the gradients, in place of the run's gradients/ folder. Rows whose gradients it already
            holds are not computed again.
        storage: The type in which gradients are stored: float32 or bfloat16. auto takes float32 if that fits on the
            disk, and otherwise bfloat16.
        projection: Randomly project each gradient matrix to at most this many rows and columns, to save space. none
            keeps the gradients whole, and auto projects only as much as the free disk space and memory require.
        curvature_rows: The number of randomly chosen training rows from which the curvature is estimated. The default
            is 4,096.
        layers: The parameters whose gradients are taken. trained takes the trainable parameters, and linear takes the
            model's own linear layers. auto takes linear for a Hugging Face model with no adapter, and else trained.
        during_training: Save the per-row gradients of the training steps themselves in step_gradients/, instead of
            making an extra pass. Each gradient is then taken at the weights of its own step.
        step_loss: Whether the module's training_step returns the mean or the sum of the loss over the batch's targets.
            This matters only with during_training, for a module from outside this package.
    """

    def __init__(
        self,
        *,
        reduction: Reduction = "sum",
        every_n_epochs: int | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
        store: str | None = None,
        storage: Storage = "auto",
        projection: ProjectionOption = "auto",
        curvature_rows: int | None = None,
        layers: Layers = "auto",
        during_training: bool = False,
        step_loss: StepLoss = "mean",
    ) -> None:
        options = CaptureOptions(
            group="gradients",
            scores_queries=False,
            reduction=reduction,
            tokens_per_batch=tokens_per_batch,
            loss_fn=loss_fn,
            store=store and os.fspath(store),
            storage=storage,
            projection=projection,
            curvature_rows=curvature_rows,
            layers=layers,
        )
        super().__init__(options, every_n_epochs)
        require_choice("gradients.step_loss", step_loss, get_args(StepLoss))
        if during_training and every_n_epochs is not None:
            raise InputError("gradients.every_n_epochs is set together with gradients.during_training. Drop one.")
        self.during_training = during_training
        self.step_loss = step_loss
        self._step_capture: StepCapture | None = None
        self._closing_message = ""

    def roles(self) -> dict[Role, str]:
        """Return what this callback does that may conflict with another, and what messages call it."""
        roles = super().roles()
        if self.during_training:
            roles[Role.FOLLOWS_ONE_TRAINING] = "gradients.during_training"
        return roles

    @property
    def uses_session(self) -> bool:
        return not self.during_training

    def capture_requirements(self, runner: LightningRunner) -> CaptureRequirements:
        if len(session_callbacks(runner.trainer)) > 1:
            return CaptureRequirements(estimators=[], needs_store=True)
        # No callback names an estimator, so the store gets what a later query with the default one will need.
        estimator = make_estimator(default_estimator(runner.adapter.is_classifier))
        return CaptureRequirements([estimator], needs_store=True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._step_capture is not None:
            self._step_capture.begin_batch()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._step_capture is not None:
            self._step_capture.begin_backward()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._step_capture is not None:
            self._step_capture.end_batch(batch, batch_idx)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._step_capture is not None:  # A run that resumes from here will not take the earlier steps again.
            self._step_capture.flush()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._step_capture is not None:
            self._step_capture.remove_hooks()
            self._step_capture = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._closing_message:
            print_paragraph(self._closing_message)
        self._closing_message = ""

    def _prepare(self, trainer: Trainer) -> None:
        """Set up the capture before any training, so that a mistake or a lack of space shows early."""
        if not self.during_training:
            self.capture_session(trainer)
        elif trainer.state.fn == TrainerFn.FITTING:
            self._step_capture = StepCapture(trainer, self.options, self.step_loss)

    def _run(self, trainer: Trainer, subfolder: str) -> None:
        """Fill or finish the store. ``subfolder`` is ``epoch_<n>``, or empty for the final weights."""
        if self._step_capture is not None:
            self._step_capture.finish()
            self._step_capture = None
        if self.during_training:
            return
        session = self.capture_session(trainer)
        with session.source(session.gradients, subfolder):  # Opening the source fills the store.
            non_finite = (read_manifest(session.folder / subfolder) or {}).get("non_finite_rows")
        if not trainer.is_global_zero or len(session_callbacks(trainer)) > 1:  # InfluenceScoring reports for both.
            return
        self._closing_message = session.storage_message()
        if non_finite:
            warn(f"Some training rows were left out for a non-finite loss or gradient: row {listing(non_finite)}.")
