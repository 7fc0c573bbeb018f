"""Where TracIn's snapshots come from: the training under way, checkpoints, or a store that was scored with them."""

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
from lightning_lora.influence.estimators import TRACIN
from lightning_lora.influence.tracin import Snapshot, optimizer_parts, weighted_by_span
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.training.best_weights import BestWeights, best_in_place


class SnapshotRecorder:
    """Snapshots of the training under way.

    Attributes:
        ends: For each snapshot that was taken, the number of updates before it.
    """

    def __init__(self) -> None:
        self.ends: list[int] = []
        self._taken: list[Snapshot] = []
        self._rates: dict[str, float] = {}
        self._steps: Counter[str] = Counter()

    def record_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        names = {parameter: name for name, parameter in module.named_parameters()}
        for group in optimizer.param_groups:
            for name in filter(None, map(names.get, group["params"])):
                self._rates[name] = self._rates.get(name, 0) + float(group["lr"])
                self._steps[name] += 1

    def take(self, trainer: Trainer) -> None:
        self._taken, self.ends = self.snapshots_so_far(trainer)
        self._rates, self._steps = {}, Counter()

    def snapshots_so_far(self, trainer: Trainer) -> tuple[list[Snapshot], list[int]]:
        """Those taken, and one of the present if there have been steps since; and their :attr:`ends`."""
        if not self._steps or not trainer.optimizers:
            return self._taken, self.ends
        module = trainer.lightning_module
        names = {parameter: name for name, parameter in module.named_parameters()}
        trained = trainable_parameters(module)
        snapshot = {f"weights/{name}": weights.detach().to("cpu", copy=True) for name, weights in trained.items()}
        snapshot |= {f"rate/{name}": torch.tensor(total / self._steps[name]) for name, total in self._rates.items()}
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                for parameter in filter(names.__contains__, group["params"]):
                    snapshot |= optimizer_parts(names[parameter], group, optimizer.state.get(parameter, {}))
        return [*self._taken, snapshot], [*self.ends, trainer.global_step]

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self._taken, "ends": self.ends, "rates": self._rates, "steps": dict(self._steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._taken, self.ends = list(state["snapshots"]), list(state["ends"])
        self._rates, self._steps = dict(state["rates"]), Counter(state["steps"])


class Snapshots:
    """Takes ``count`` of them at even intervals; or one after each epoch, if training has no known end."""

    def __init__(self, count: int, checkpoints: Sequence[str] | str | None, is_wanted: bool) -> None:
        require_positive("influence.snapshots", count)
        given = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints or []
        if given and not is_wanted:
            raise InputError("influence.checkpoints is set, and only tracin uses it. Add that to influence.estimator.")
        self._count, self._files = count, checkpoint_files(given)
        self._is_wanted, self.is_recording = is_wanted, is_wanted and not given
        self.forget()

    def forget(self) -> None:
        self._recorder = SnapshotRecorder()
        self._until_best: tuple[list[Snapshot], list[int]] | None = None

    def note_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        if not self.is_recording:
            return
        keeper = find_callback(module.trainer, BestWeights)
        if keeper is not None and keeper.best is not None and keeper.best.step == module.global_step:
            self._until_best = self._recorder.snapshots_so_far(
                module.trainer
            )  # Later updates did not shape those weights.
        self._recorder.record_step(module, optimizer)

    def take_if_due(self, trainer: Trainer) -> None:
        if self.is_recording and is_snapshot_due(trainer, self._count, self._recorder.ends):
            self._recorder.take(trainer)

    def expected(self, runner: LightningRunner, store: str | None) -> int:
        """How many there will be."""
        if self.is_recording and runner.trainer.state.fn == TrainerFn.FITTING:
            return self._count
        return len(self.at_hand(runner, store)) if self._is_wanted else 0

    def at_hand(self, runner: LightningRunner, store: str | None) -> list[Snapshot]:
        best = best_in_place(runner.trainer)
        if self._files:
            found = read_snapshots(self._files, runner.module)
        elif best is not None and best.step < runner.trainer.global_step and self._until_best is not None:
            found = weighted_by_span(*self._until_best)
        else:
            found = weighted_by_span(*self._recorder.snapshots_so_far(runner.trainer))
        for path in (Path(store).expanduser() / name / "snapshots.safetensors" for name in TRACIN if store):
            if not found and path.is_file():
                numbered: dict[int, Snapshot] = defaultdict(dict)
                for key, tensor in load_file(path).items():
                    number, _, part = key.partition("/")
                    numbered[int(number)][part] = tensor
                found = [numbered[number] for number in sorted(numbered)]
        if not found:
            raise InputError(
                "influence.estimator has tracin, which needs snapshots of the training. Score during fit, or set "
                "influence.checkpoints to the run's checkpoints/ folder."
            )
        return found

    @staticmethod
    def keep_in(source: GradientSource, snapshots: Sequence[Snapshot]) -> None:
        if source.recall("snapshots") is None:
            source.keep("snapshots", {f"{t}/{key}": part[key] for t, part in enumerate(snapshots) for key in part})

    def state_dict(self) -> dict[str, Any]:
        return self._recorder.state_dict() | {"until_best": self._until_best} if self.is_recording else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_recording:
            self._recorder.load_state_dict(state)
            self._until_best = state.get("until_best")
