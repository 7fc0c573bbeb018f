"""LESS in a Trainer: snapshots of the round, the target rows, and the candidates' gradients, streamed or stored."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.influence.tracin import SnapshotRecorder
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import size
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import block_shapes, model_fingerprint, trainable_parameters
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.collection import Gradients, probe_capture_plan, values_by_id
from lightning_lora.gradients.sources import open_store, store_mismatch
from lightning_lora.influence.tracin import TracInFeatures
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.selection.less import SNAPSHOTS, VALUES, less_scores, projection_to, task_directions
from lightning_lora.selection.pool import Ids


class LESSSelector:
    """``targets`` is a source of rows or a ``DataLoader``; by default, the validation rows.

    Attributes:
        recorder: Has the snapshots of the round that was trained last.
    """

    def __init__(self, targets: Any, snapshots: int | None, values: int | None, store: str | None) -> None:
        require_positive("active_learning.gradient_values", values)
        self._targets, self._values, self.store = targets, values or VALUES, store and os.fspath(store)
        self._snapshots, self.recorder = snapshots or SNAPSHOTS, SnapshotRecorder()

    def check(self, runner: LightningRunner, rows: PoolRows) -> None:
        self._target_rows(runner)
        values = sum(map(math.prod, self._gradients(runner, rows).shapes.values()))
        if not any("betas" in optimizer.defaults for optimizer in runner.trainer.optimizers):
            raise InputError("active_learning.strategy is 'less', which takes Adam's steps. Train with Adam or AdamW.")
        if self.store is None or (folder := Path(self.store).expanduser()).is_dir():
            return
        if folder.exists():
            raise InputError(f"active_learning.store is {self.store!r}, a file. Name a folder.")
        needed, free = 4 * len(rows.ids) * self._snapshots * values, free_bytes(runner.trainer, folder)[0]
        if needed > free:
            raise InputError(
                f"active_learning.store needs {size(needed)} a round, and {size(free)} are free. Unset it, or lower "
                "active_learning.gradient_values."
            )

    def end_epoch(self, trainer: Trainer, epochs: int) -> None:
        """Take a snapshot after the round's last epoch, and after evenly spaced ones before it."""
        done = trainer.current_epoch % epochs
        if (done + 1) * self._snapshots // epochs > done * self._snapshots // epochs:
            self.recorder.take(trainer)

    def scores(self, runner: LightningRunner, rows: PoolRows, ids: Ids) -> Tensor:
        snapshots, _ = self.recorder.snapshots_so_far(runner.trainer)
        if not snapshots or not all(any(key.startswith("betas/") for key in snapshot) for snapshot in snapshots):
            raise InputError(
                "LESS needs Adam's moments from the round before. Train that round with active_learning.strategy "
                "less, and with Adam or AdamW."
            )
        rates = [[float(part) for key, part in snapshot.items() if key.startswith("rate/")] for snapshot in snapshots]
        # Each snapshot has a cosine of its own, which its rate weighs afterwards.
        unscaled = [{k: torch.ones(()) if k.startswith("rate/") else v for k, v in s.items()} for s in snapshots]
        features, targets = TracInFeatures(self._gradients(runner, rows), unscaled, True), self._target_rows(runner)
        if not len(found := features.query_features(targets)):
            raise InputError("None of the target rows has a finite gradient. Lower model.learning_rate.")
        tasks = [targets.describe(row).group for row in found.rows.tolist()]
        directions = task_directions(found.blocks, tasks, [sum(own) / len(own) for own in rates])
        parts = [(torch.empty(0).long(), torch.empty(0))]
        parts += [(part.rows, less_scores(part.blocks, directions)) for part in self._stream(features, rows, ids)]
        scored, scores = (runner.ranks.concatenate(torch.cat(column)) for column in zip(*parts, strict=True))
        return values_by_id(scored, scores, torch.from_numpy(ids))

    def _stream(self, features: TracInFeatures, pool: PoolRows, ids: Ids) -> Iterable[RowGradients]:
        rows, runner = pool.answered.subset(ids.tolist()), features.runner
        if self.store is None:
            return features.stream(rows, rows.ids)
        folder = Path(self.store).expanduser() / f"step_{self.recorder.ends[-1]}"
        made_from = {"model_fingerprint": model_fingerprint(runner.model), "data_fingerprint": rows.fingerprint}
        provenance = {**made_from, "reduction": "mean", "dtype": "float32", "curvature_rows": 1}
        if reason := store_mismatch(folder, features, rows, provenance):
            raise InputError(
                f"active_learning.store is {self.store!r}, which was made with {reason}. Resume from its run's "
                "selection/round_<n>.ckpt, or name a new folder."
            )
        return open_store(folder, features, rows, provenance, with_factors=False).chunks("Scoring the pool")

    def _gradients(self, runner: LightningRunner, rows: PoolRows) -> Gradients:
        parameters = trainable_parameters(runner.model)
        with torch.enable_grad():
            method = probe_capture_plan(runner, parameters, rows.answered)
        return Gradients(runner, method, projection_to(self._values, block_shapes(parameters).values()))

    def _target_rows(self, runner: LightningRunner) -> Rows:
        if self._targets is not None:
            return runner.answered_rows(self._targets, "active_learning.targets")
        if runner.validation is None:
            raise InputError("LESS has no rows to aim at. Set active_learning.targets, or data.validation.")
        return runner.validation
