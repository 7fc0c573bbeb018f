"""The callback that records every training row's loss as training goes on."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import extra_pass, is_snapshot_due
from lightning_lora.callbacks.common.results import ResultsCallback
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import DATA_SAMPLE, is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.collection import row_losses
from lightning_lora.runtime.callbacks import require_only
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, is_dry_run, run_folder
from lightning_lora.selection.files import FOLDER
from lightning_lora.selection.trajectories import DEFAULT_SNAPSHOTS, FILE, Trajectories


class LossTrajectories(ResultsCallback):
    """Records every training row's loss at even intervals of training, into selection/trajectories.safetensors.

    The losses are measured in extra passes without dropout. A row's series of losses is its trajectory, by which the
    selection strategy s2l (SmallToLarge) chooses rows.

    Args:
        snapshots: Number of times that the losses are recorded, the last at the end of training. If the length of
            training is not known, they are recorded after each epoch.
        output: File to write, in place of the one in the run's folder.
        tokens_per_batch: Number of tokens in a batch of these passes, padding included. By default it is 256 on a CPU,
            and on a GPU as many as fit in its memory.
        loss_fn: Function (module, batch) that returns one loss per row, for a module with no row_losses method.
    """

    def __init__(
        self,
        snapshots: int = DEFAULT_SNAPSHOTS,
        *,
        output: str | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        require_positive("trajectories.snapshots", snapshots)
        require_positive("trajectories.tokens_per_batch", tokens_per_batch)
        self.snapshots = snapshots
        self.output = os.fspath(output) if output else None
        self._tokens_per_batch = tokens_per_batch
        self._loss_fn = loss_fn
        self._losses_by_step: dict[int, Tensor] = {}
        self._fingerprint: str | None = None
        self._content_sample: str | None = None
        self._runner: LightningRunner | None = None

    def roles(self) -> dict[Role, str]:
        """Return what this callback does that may conflict with another, and what messages call it."""
        roles = [Role.FOLLOWS_ONE_TRAINING]
        if self.output is None:
            roles.append(Role.RECORDS_TRAJECTORIES)
        return dict.fromkeys(roles, "LossTrajectories")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage != TrainerFn.FITTING or is_dry_run(trainer):
            return
        self._runner = LightningRunner(trainer, self._loss_fn, "mean", self._tokens_per_batch)
        if self.output is not None and Path(self.output).expanduser().is_dir():
            raise InputError(f"trajectories.output is {self.output!r}, a folder. Name a file.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is None:
            return
        if trainer.global_step == 0:
            self._losses_by_step = {}
        with extra_pass(pl_module):
            rows = self._runner.train
            row_losses(self._runner, rows, rows.ids[:1])  # A faulty loss_fn fails now, and not at the first snapshot.
        has_same_content = is_same_content(rows.content_sample, self._content_sample)
        if self._losses_by_step and not (has_same_content and rows.fingerprint == self._fingerprint):
            raise InputError("The checkpoint has trajectories of other training rows. Restore those, or start anew.")
        self._fingerprint = rows.fingerprint
        self._content_sample = rows.content_sample
        back_up_on_rank_zero(trainer, self._path(trainer))
        # A checkpoint may have been saved before the snapshot that was due at its step.
        if trainer.global_step and self._is_due(trainer):
            self._record(self._runner)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._runner is not None and self._is_due(trainer):
            self._record(self._runner)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is None:
            return
        if trainer.global_step not in self._losses_by_step:
            self._record(self._runner)
        rows = self._runner.train
        path = self._path(trainer)
        if not trainer.is_global_zero:
            return
        trajectories = Trajectories(
            losses=torch.stack(list(self._losses_by_step.values()), 1),
            rows=torch.tensor(rows.ids),
            steps=torch.tensor(list(self._losses_by_step)),
            fingerprint=rows.input_fingerprint,
            content_sample=rows.content_sample,
        )
        trajectories.save(path)
        not_finite = trajectories.rows[~trajectories.losses.isfinite().all(1)].tolist()
        if not_finite:
            warn(
                f"{counted(len(not_finite), 'row')} had no target or no finite loss, and cannot be selected: "
                f"row {listing(not_finite)}."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._runner = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": dict(self._losses_by_step),  # Each step's losses become a column of the trajectories.
            "fingerprint": self._fingerprint,
            DATA_SAMPLE: self._content_sample,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._losses_by_step = dict(state_dict["columns"])
        self._fingerprint = state_dict["fingerprint"]
        self._content_sample = state_dict.get(DATA_SAMPLE)

    def _is_due(self, trainer: Trainer) -> bool:
        return is_snapshot_due(trainer, self.snapshots, list(self._losses_by_step))

    def _record(self, runner: LightningRunner) -> None:
        with extra_pass(runner.module):
            losses = row_losses(runner, runner.train, runner.train.ids, "Losses of training rows")
        self._losses_by_step[runner.trainer.global_step] = losses

    def _path(self, trainer: Trainer) -> Path:
        return Path(self.output).expanduser() if self.output else run_folder(trainer) / FOLDER / FILE
