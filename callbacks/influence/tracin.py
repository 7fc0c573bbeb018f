"""Getting TracIn's snapshots: from the training that is running, from checkpoints, or from a store that has them.

The estimator TracIn compares gradients at several steps of a training. A *snapshot* holds the trained weights, their
learning rates and Adam's moments at one such step. A *store* is a folder of per-row gradients from an earlier scoring.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from safetensors.torch import load_file
from torch.optim import Optimizer

from lightning_lora.callbacks.common.periodic import is_snapshot_due
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.influence.checkpoints import checkpoint_files, read_snapshots
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.gradients.store import SNAPSHOTS
from lightning_lora.influence.estimator import Snapshot
from lightning_lora.influence.registry import store_subfolders
from lightning_lora.influence.tracin import adam_state, weighted_by_span
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.training.best_weights import BestWeights, best_in_place


class SnapshotRecorder:
    """A recorder of the trained weights, the learning rates and Adam's moments at chosen steps of a training.

    Attributes:
        snapshot_steps: The Trainer's ``global_step`` at each snapshot that has been taken.
    """

    def __init__(self) -> None:
        self.snapshot_steps: list[int] = []
        self._snapshots: list[Snapshot] = []
        # These hold each parameter's summed learning rates and its number of steps since the last snapshot.
        self._rate_sums: dict[str, float] = {}
        self._step_counts: Counter[str] = Counter()

    def record_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        """Note the learning rates of the optimiser step that is about to be taken."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if name := names.get(parameter):
                    self._rate_sums[name] = self._rate_sums.get(name, 0) + float(group["lr"])
                    self._step_counts[name] += 1

    def take(self, trainer: Trainer) -> None:
        """Take a snapshot now, unless there has been no step since the last one."""
        self._snapshots, self.snapshot_steps = self.snapshots_so_far(trainer)
        self._rate_sums = {}
        self._step_counts = Counter()

    def snapshots_so_far(self, trainer: Trainer) -> tuple[list[Snapshot], list[int]]:
        """Return the snapshots, and the ``global_step`` of each.

        If the optimiser has stepped since the last snapshot, a snapshot of the present weights is added to the result.
        The recorder itself does not change.
        """
        if not self._step_counts or not trainer.optimizers:
            return self._snapshots, self.snapshot_steps
        return [*self._snapshots, self._present_snapshot(trainer)], [*self.snapshot_steps, trainer.global_step]

    def state_dict(self) -> dict[str, Any]:
        """Return the recorder's state, for a checkpoint."""
        return {
            "snapshots": self._snapshots,
            "ends": self.snapshot_steps,
            "rates": self._rate_sums,
            "steps": dict(self._step_counts),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        self._snapshots = list(state["snapshots"])
        self.snapshot_steps = list(state["ends"])
        self._rate_sums = dict(state["rates"])
        self._step_counts = Counter(state["steps"])

    def _present_snapshot(self, trainer: Trainer) -> Snapshot:
        module = trainer.lightning_module
        snapshot = {}
        for name, weights in trainable_parameters(module).items():
            snapshot[f"weights/{name}"] = weights.detach().to("cpu", copy=True)
        for name, rate_sum in self._rate_sums.items():
            snapshot[f"rate/{name}"] = torch.tensor(rate_sum / self._step_counts[name])
        names = {parameter: name for name, parameter in module.named_parameters()}
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter in names:
                        snapshot |= adam_state(names[parameter], group, optimizer.state.get(parameter, {}))
        return snapshot


class SnapshotProvider:
    """The snapshots for ``InfluenceScoring``, which are recorded during training unless checkpoints are given.

    Args:
        count: The number of snapshots to record, at even intervals. If training has no known end, one is recorded
            after each epoch instead.
        checkpoints: The checkpoints to read the snapshots from: files, folders or glob patterns.
        is_needed: Whether any of the estimators uses snapshots.

    Attributes:
        is_recording: Whether snapshots are recorded during training.
    """

    def __init__(self, count: int, checkpoints: Sequence[str] | str | None, is_needed: bool) -> None:
        require_positive("influence.snapshots", count)
        if isinstance(checkpoints, str | os.PathLike):
            checkpoints = [checkpoints]
        if checkpoints and not is_needed:
            raise InputError("influence.checkpoints is set, and only tracin uses it. Add that to influence.estimator.")
        self.is_needed = is_needed
        self.is_recording = is_needed and not checkpoints
        self._count = count
        self._files = checkpoint_files(checkpoints or [])
        self.reset()

    def reset(self) -> None:
        """Drop the snapshots of an earlier training."""
        self._recorder = SnapshotRecorder()
        # This is what `snapshots_so_far` returned when the monitored metric was last at its best.
        self._snapshots_at_best_weights: tuple[list[Snapshot], list[int]] | None = None

    def record_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        """Note the optimiser step that is about to be taken."""
        if not self.is_recording:
            return
        keeper = find_callback(module.trainer, BestWeights)
        if keeper is not None and keeper.best is not None and keeper.best.step == module.global_step:
            # The present weights are the best so far. If no later weights beat them, they are the ones that get scored.
            # Later steps then have had no effect on them, so the snapshots have to end here.
            self._snapshots_at_best_weights = self._recorder.snapshots_so_far(module.trainer)
        self._recorder.record_step(module, optimizer)

    def take_if_due(self, trainer: Trainer) -> None:
        """Take a snapshot if the batch that just ended completes an interval."""
        if self.is_recording and is_snapshot_due(trainer, self._count, self._recorder.snapshot_steps):
            self._recorder.take(trainer)

    def expected_count(self, runner: LightningRunner, store: Path | None) -> int:
        """Return the number of snapshots that there will be when the rows are scored."""
        if self.is_recording and runner.trainer.state.fn == TrainerFn.FITTING:
            return self._count
        return len(self.snapshots(runner, store)) if self.is_needed else 0

    def snapshots(self, runner: LightningRunner, store: Path | None) -> list[Snapshot]:
        """Return the snapshots of the training that produced the module's present weights.

        They come from the given checkpoints, or else from this callback's own recording. If neither has any, they come
        from the folder ``store``, where an earlier run may have saved them. The learning rates of a recorded snapshot
        are weighted by its *span*, the number of updates since the snapshot before.
        """
        trainer = runner.trainer
        best = best_in_place(trainer)
        if self._files:
            snapshots = read_snapshots(self._files, runner.adapter)
        elif best is not None and best.step < trainer.global_step and self._snapshots_at_best_weights is not None:
            snapshots = weighted_by_span(*self._snapshots_at_best_weights)
        else:
            snapshots = weighted_by_span(*self._recorder.snapshots_so_far(trainer))
        if not snapshots and store is not None:
            snapshots = _load_snapshots(store)
        if not snapshots:
            raise InputError(
                "influence.estimator has tracin, which needs snapshots of the training. Score during fit, or set "
                "influence.checkpoints to the run's checkpoints/ folder."
            )
        return snapshots

    def state_dict(self) -> dict[str, Any]:
        """Return the recorded snapshots, for a checkpoint."""
        if not self.is_recording:
            return {}
        return self._recorder.state_dict() | {"until_best": self._snapshots_at_best_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        if self.is_recording:
            self._recorder.load_state_dict(state)
            self._snapshots_at_best_weights = state.get("until_best")


def save_snapshots(source: GradientSource, snapshots: Sequence[Snapshot]) -> None:
    """Save the snapshots in the store that holds the training rows' gradients at those snapshots.

    A later run needs the snapshots to compute the gradients of new queries at the same weights.
    """
    if source.load(SNAPSHOTS) is None:
        tensors = {
            f"{number}/{key}": tensor for number, snapshot in enumerate(snapshots) for key, tensor in snapshot.items()
        }
        source.save(SNAPSHOTS, tensors)


def _load_snapshots(store: Path) -> list[Snapshot]:
    """Return the snapshots that :func:`save_snapshots` left in any subfolder of a store, or an empty list."""
    for subfolder in store_subfolders():
        path = store / subfolder / f"{SNAPSHOTS}.safetensors"
        if path.is_file():
            by_number: dict[int, Snapshot] = defaultdict(dict)
            for key, tensor in load_file(path).items():
                number, _, part = key.partition("/")
                by_number[int(number)][part] = tensor
            return [by_number[number] for number in sorted(by_number)]
    return []
