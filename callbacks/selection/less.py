"""The selection strategy LESS, which compares the candidates' Adam steps with the gradients of target rows.

The *candidates* are the rows that may be chosen, and the *target rows* are examples of what the model should get right.
A *snapshot* holds the weights and Adam's moments at one step of the previous round's training. Its keys include
``rate/<parameter>`` for a learning rate, and ``betas/<parameter>`` for the decay rates of Adam's moments.
"""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.influence.tracin import SnapshotRecorder
from lightning_lora.callbacks.selection.scoring import PROGRESS_LABEL
from lightning_lora.callbacks.selection.selectors import SelectionRequest, Selector, SelectorOptions
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import size
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import block_shapes, model_fingerprint, trainable_parameters
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.collection import Gradients, probe_capture_plan, values_by_id
from lightning_lora.gradients.sources import open_store, store_mismatch
from lightning_lora.influence.tracin import TracInFeatures
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.selection.less import (
    DEFAULT_GRADIENT_VALUES,
    DEFAULT_SNAPSHOTS,
    less_scores,
    projection_to,
    task_directions,
)
from lightning_lora.selection.pool import Ids


class LESSSelector(Selector):
    """Takes snapshots of the weights and Adam's moments during a round, and scores the candidates at each of them."""

    option_names = Selector.option_names | {"targets", "store", "gradient_values", "snapshots"}
    needs_labels = True

    def __init__(self, name: str, options: SelectorOptions) -> None:
        super().__init__(name, options)
        self._snapshot_count = options.snapshots or DEFAULT_SNAPSHOTS
        self._store = None if options.store is None else Path(options.store).expanduser()
        self._recorder = SnapshotRecorder()
        self.keeps_round_checkpoints = self._store is not None  # Stored gradients are useless without their weights.

    def select(self, request: SelectionRequest) -> Iterable[Any]:
        if not request.pool.rounds:
            return request.random_choice()
        candidates, scorer = self.make_candidates(request)
        with extra_pass(request.trainer.lightning_module):
            scores = self._scores(scorer.runner, request.rows, candidates.rows.numpy())
        return candidates.highest(scores, request.count)

    def check_model(self, trainer: Trainer, rows: PoolRows) -> None:
        runner = self.make_scorer(trainer, rows).runner
        with extra_pass(trainer.lightning_module), torch.no_grad():
            self._target_rows(runner)
            shapes = self._projected_gradients(runner, rows).shapes
        if not any("betas" in optimizer.defaults for optimizer in trainer.optimizers):
            raise InputError(
                f"active_learning.strategy is {self.name!r}, which needs Adam's moments. Train with Adam or AdamW."
            )
        if self._store is not None and not self._store.is_dir():
            values_per_row = self._snapshot_count * sum(map(math.prod, shapes.values()))
            needed_bytes = torch.float32.itemsize * len(rows.ids) * values_per_row
            self._require_room(trainer, self._store, needed_bytes)

    def on_round_start(self) -> None:
        self._recorder = SnapshotRecorder()

    def on_optimizer_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        self._recorder.record_step(module, optimizer)

    def on_epoch_trained(self, trainer: Trainer, epochs_per_round: int) -> None:
        """Take a snapshot after the round's last epoch, and after evenly spaced ones before it."""
        epochs_before = trainer.current_epoch % epochs_per_round
        # These are the numbers of snapshots that are due before this epoch and after it.
        due_before = epochs_before * self._snapshot_count // epochs_per_round
        due_now = (epochs_before + 1) * self._snapshot_count // epochs_per_round
        if due_now > due_before:
            self._recorder.take(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self._recorder.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recorder.load_state_dict(state["snapshots"])

    def _scores(self, runner: LightningRunner, rows: PoolRows, ids: Ids) -> Tensor:
        snapshots, _steps = self._recorder.snapshots_so_far(runner.trainer)
        if not snapshots or not all(_has_adam_moments(snapshot) for snapshot in snapshots):
            raise InputError(
                "LESS needs Adam's moments from the round before. Train that round with active_learning.strategy "
                "less, and with Adam or AdamW."
            )
        # Each snapshot has a cosine of its own, so its learning rate is applied afterwards and not to its gradients.
        unscaled = [_with_unit_learning_rates(snapshot) for snapshot in snapshots]
        features = TracInFeatures(self._projected_gradients(runner, rows), unscaled, with_adam=True)

        targets = self._target_rows(runner)
        target_gradients = features.query_features(targets)
        if not len(target_gradients):
            raise InputError("None of the target rows has a finite gradient. Lower model.learning_rate.")
        # The target rows of one group, by `data.group_column`, make up what LESS calls a task.
        tasks = [targets.describe(row).group for row in target_gradients.rows.tolist()]
        rates = [_mean_learning_rate(snapshot) for snapshot in snapshots]
        directions = task_directions(target_gradients.blocks, tasks, rates)

        own_ids = [torch.empty(0, dtype=torch.int64)]  # A rank may have no candidates.
        own_scores = [torch.empty(0)]
        for chunk in self._candidate_gradients(features, rows.answered.subset(ids.tolist())):
            own_ids.append(chunk.rows)
            own_scores.append(less_scores(chunk.blocks, directions))
        scored_ids = runner.ranks.concatenate(torch.cat(own_ids))
        scores = runner.ranks.concatenate(torch.cat(own_scores))
        return values_by_id(scored_ids, scores, torch.from_numpy(ids))

    def _candidate_gradients(self, features: TracInFeatures, rows: Rows) -> Iterable[RowGradients]:
        """Return the candidates' gradients in chunks: straight from the model, or through the folder ``store``."""
        if self._store is None:
            return features.stream(rows, rows.ids)
        folder = self._store / f"step_{self._recorder.snapshot_steps[-1]}"
        provenance = {
            "model_fingerprint": model_fingerprint(features.runner.model),
            "data_fingerprint": rows.fingerprint,
            "reduction": "mean",
            "dtype": "float32",
            "curvature_rows": 1,  # A store has to name the size of a curvature sample, which LESS does not use.
        }
        if mismatch := store_mismatch(folder, features, rows, provenance):
            raise InputError(
                f"active_learning.store is {str(self.options.store)!r}, which was made with {mismatch}. Resume from "
                "its run's selection/round_<n>.ckpt, or name a new folder."
            )
        return open_store(folder, features, rows, provenance, with_factors=False).chunks(PROGRESS_LABEL)

    def _projected_gradients(self, runner: LightningRunner, rows: PoolRows) -> Gradients:
        parameters = trainable_parameters(runner.model)
        with torch.enable_grad():
            capture_plan = probe_capture_plan(runner, parameters, rows.answered)
        values = self.options.gradient_values or DEFAULT_GRADIENT_VALUES
        return Gradients(runner, capture_plan, projection_to(values, block_shapes(parameters).values()))

    def _target_rows(self, runner: LightningRunner) -> Rows:
        if self.options.targets is not None:
            return runner.answered_rows(self.options.targets, "active_learning.targets")
        if runner.validation is None:
            raise InputError("LESS has no rows to aim at. Set active_learning.targets, or data.validation.")
        return runner.validation

    def _require_room(self, trainer: Trainer, folder: Path, needed_bytes: int) -> None:
        if folder.exists():
            raise InputError(f"active_learning.store is {str(self.options.store)!r}, a file. Name a folder.")
        free = free_bytes(trainer, folder).disk
        if needed_bytes > free:
            raise InputError(
                f"active_learning.store needs {size(needed_bytes)} a round, and {size(free)} are free. Unset it, or "
                "lower active_learning.gradient_values."
            )


def _has_adam_moments(snapshot: Mapping[str, Tensor]) -> bool:
    return any(key.startswith("betas/") for key in snapshot)


def _mean_learning_rate(snapshot: Mapping[str, Tensor]) -> float:
    rates = [float(value) for key, value in snapshot.items() if key.startswith("rate/")]
    return sum(rates) / len(rates)


def _with_unit_learning_rates(snapshot: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: torch.ones(()) if key.startswith("rate/") else value for key, value in snapshot.items()}
