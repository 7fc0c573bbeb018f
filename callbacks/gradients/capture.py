"""The callback that keeps every training row's gradient."""

import os
import warnings
from typing import Any, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.callbacks.gradients.during_training import StepCapture, StepLoss
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.callbacks.gradients.session import (
    CaptureRequirements,
    CapturingCallback,
    default_estimator,
    sharing,
)
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.collection import Reduction
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import Side, Storage
from lightning_lora.influence.estimators import Estimator
from lightning_lora.models.inspection import Layers
from lightning_lora.runtime.console import print_paragraph


class GradientCapture(CapturingCallback):
    """Saves every training row's gradient in gradients/, from which queries can be answered later.

    InfluenceScoring does not need this callback. Where both are present they share one pass.

    Args:
        reduction: Whether a row's loss is the sum or the mean over its targets.
        every_n_epochs: Also capture after every n-th epoch, into gradients/epoch_<n>/.
        tokens_per_batch: Tokens in a batch, padding included. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
        store: A folder to use in place of gradients/. What it already holds is not captured again.
        storage: float32 or bfloat16. auto takes the first that fits.
        projection: The length to which a matrix's long sides are projected at random; none; or auto, which
            projects as little as there is room for.
        curvature_rows: How many rows, drawn at random, define the curvature. By default 4,096.
        layers: trained takes the trainable parameters, and linear the model's own linear layers. auto takes those
            for a Hugging Face model with no adapter.
        during_training: Make no pass, and keep the gradients of training's own steps in step_gradients/.
        step_loss: With during_training, for a module that is not ours: whether its training_step returns the mean
            or the sum over the batch's targets.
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
        projection: Side = "auto",
        curvature_rows: int | None = None,
        layers: Layers = "auto",
        during_training: bool = False,
        step_loss: StepLoss = "mean",
    ) -> None:
        kept = store and os.fspath(store), storage, projection, curvature_rows, layers
        super().__init__(CaptureOptions("gradients", reduction, tokens_per_batch, loss_fn, *kept), every_n_epochs)
        require_choice("gradients.step_loss", step_loss, get_args(StepLoss))
        if during_training and every_n_epochs is not None:
            raise InputError("gradients.every_n_epochs is set together with gradients.during_training. Drop one.")
        self.during_training, self.step_loss = during_training, step_loss
        self._steps: StepCapture | None = None
        self._outcome = ""

    def roles(self) -> dict[Role, str]:
        roles = super().roles()
        if self.during_training:
            roles[Role.FOLLOWS_ONE_TRAINING] = "gradients.during_training"
        return roles

    def takes_part(self) -> bool:
        return not self.during_training

    def demand(self, runner: LightningRunner) -> CaptureRequirements:
        # On its own, it leaves what the default estimator will need.
        is_alone = len(sharing(runner.trainer)) == 1
        return CaptureRequirements([Estimator(default_estimator(runner.module))] * is_alone, needs_store=True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._steps is not None:
            self._steps.begin_batch()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._steps is not None:
            self._steps.begin_backward()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._steps is not None:
            self._steps.end_batch(batch, batch_idx)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._steps is not None:  # A run that resumes from here will not take the earlier steps again.
            self._steps.flush()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._steps is not None:
            self._steps.stop_listening()
            self._steps = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._outcome:
            print_paragraph(self._outcome)
        self._outcome = ""

    def _prepare(self, trainer: Trainer) -> None:
        if not self.during_training:
            self._capturing(trainer)
        elif trainer.state.fn == TrainerFn.FITTING:
            self._steps = StepCapture(trainer, self.options, self.step_loss)

    def _run(self, trainer: Trainer, subfolder: str) -> None:
        if self._steps is not None:
            self._steps.finish()
            self._steps = None
        if self.during_training:
            return
        capturing = self._capturing(trainer)
        with capturing.source(capturing.gradients, subfolder):
            left_out = (read_manifest(capturing.folder / subfolder) or {}).get("non_finite_rows")
        if not trainer.is_global_zero or len(sharing(trainer)) > 1:  # InfluenceScoring reports for both.
            return
        self._outcome = capturing.outcome()
        if left_out:
            message = f"Left out of the training rows, for a non-finite loss or gradient: row {listing(left_out)}."
            warnings.warn(message, InputWarning, stacklevel=1)
