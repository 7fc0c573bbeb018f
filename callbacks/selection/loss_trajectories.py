"""The callback that records every training row's loss as training goes on."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.periodic import extra_pass, is_snapshot_due
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.core.rows import DATA_SAMPLE, is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.collection import row_losses
from lightning_lora.runtime.callbacks import require_only
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, is_dry_run, run_folder
from lightning_lora.selection.files import FOLDER
from lightning_lora.selection.trajectories import FILE, SNAPSHOTS, Trajectories


class LossTrajectories(Callback):
    """Scores every training row at even intervals, without dropout, into selection/trajectories.safetensors.

    Args:
        snapshots: How often. The last is at the end of training. If that is not known, once after each epoch.
        output: A file to write instead.
        tokens_per_batch: Tokens in a batch, padding included. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
    """

    def __init__(
        self,
        snapshots: int = SNAPSHOTS,
        *,
        output: str | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        require_positive("trajectories.snapshots", snapshots)
        require_positive("trajectories.tokens_per_batch", tokens_per_batch)
        self.snapshots, self.output = snapshots, output and os.fspath(output)
        self._tokens_per_batch, self._loss_fn = tokens_per_batch, loss_fn
        self._columns: dict[int, Tensor] = {}
        self._fingerprint: str | None = None
        self._sample: str | None = None
        self._runner: LightningRunner | None = None

    def roles(self) -> dict[Role, str]:
        roles = [Role.SCORES_ROWS, Role.FOLLOWS_ONE_TRAINING]
        if not self.output:
            roles.append(Role.RECORDS_TRAJECTORIES)
        return dict.fromkeys(roles, "LossTrajectories")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage == TrainerFn.FITTING and not is_dry_run(trainer):
            self._runner = LightningRunner(trainer, self._loss_fn, "mean", self._tokens_per_batch)
            if self.output is not None and Path(self.output).expanduser().is_dir():
                raise InputError(f"trajectories.output is {self.output!r}, a folder. Name a file.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is None:
            return
        if trainer.global_step == 0:
            self._columns = {}
        with extra_pass(pl_module):
            rows = self._runner.train
            row_losses(self._runner, rows, rows.ids[:1])  # A bad loss_fn shows now.
        is_same = rows.fingerprint == self._fingerprint and is_same_content(rows.content_sample, self._sample)
        if self._columns and not is_same:
            raise InputError("The checkpoint has trajectories of other training rows. Restore those, or start anew.")
        self._fingerprint, self._sample = rows.fingerprint, rows.content_sample
        back_up_on_rank_zero(trainer, self._path(trainer))
        # A checkpoint may be from before the snapshot of its update, or from within it.
        if trainer.global_step and is_snapshot_due(trainer, self.snapshots, list(self._columns)):
            self._record(self._runner)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._runner is not None and is_snapshot_due(trainer, self.snapshots, list(self._columns)):
            self._record(self._runner)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is None:
            return
        if trainer.global_step not in self._columns:
            self._record(self._runner)
        rows, path = self._runner.train, self._path(trainer)
        if trainer.is_global_zero:
            losses, ids = torch.stack(list(self._columns.values()), 1), torch.tensor(rows.ids)
            steps = torch.tensor(list(self._columns))
            Trajectories(losses, ids, steps, rows.input_fingerprint, rows.content_sample).save(path)
            if lost := ids[~losses.isfinite().all(1)].tolist():
                message = f"{counted(len(lost), 'row')} had no target or no finite loss, and cannot be selected"
                warnings.warn(f"{message}: row {listing(lost)}.", InputWarning, stacklevel=1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._runner = None

    def state_dict(self) -> dict[str, Any]:
        return {"columns": dict(self._columns), "fingerprint": self._fingerprint, DATA_SAMPLE: self._sample}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._columns, self._fingerprint = dict(state_dict["columns"]), state_dict["fingerprint"]
        self._sample = state_dict.get(DATA_SAMPLE)

    def _record(self, runner: LightningRunner) -> None:
        with extra_pass(runner.module):
            losses = row_losses(runner, runner.train, runner.train.ids, "Losses of training rows")
        self._columns[runner.trainer.global_step] = losses

    def _path(self, trainer: Trainer) -> Path:
        return Path(self.output).expanduser() if self.output else run_folder(trainer) / FOLDER / FILE
