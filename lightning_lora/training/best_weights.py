"""Keeping the weights at which a monitored metric was best."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora.core.files import atomic_path, back_up_existing
from lightning_lora.core.manifest import require_version
from lightning_lora.gradients.blocks import learnt_names, learnt_state, restore_learnt_state, trainable_parameters
from lightning_lora.runtime.callbacks import callbacks_of, ensure_callback, find_callback
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder
from lightning_lora.training.monitoring import Monitor, find_monitor, measured_rows, require_right_direction

VERSION = 1

_KEY = "best_weights"
_VALIDATION = ("val/", "val_")


@dataclass(frozen=True)
class Best:
    """The best ``score`` of a monitored metric, and the numbers of updates and of begun epochs that led to it."""

    monitor: str
    score: float
    step: int
    epoch: int

    def __str__(self) -> str:
        return f"the best {self.monitor}, {self.score:.4g}, from update {self.step:,} in epoch {self.epoch:,}"


class BestWeights(Callback):
    """Keeps a copy of the trained weights, on the CPU and in checkpoints, from when the monitored metric was best.

    Our modules and the callbacks that score a model add it to their Trainer. It changes no weights by itself.

    Attributes:
        best: When the metric was best. It is ``None`` if no metric is monitored, or none has been measured.
        weights: The trained tensors of that moment, by their names in the module.
        metrics: The validation metrics of that moment.
        is_in_place: Whether the module has been given those weights.
    """

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._module_id: int | None = None
        self._measure: list[str | None] | None = None
        self._validated_weights: dict[str, Tensor] = {}
        self._is_epoch_over = self._is_saved = False
        self.best: Best | None = None
        self.weights: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}
        self.is_in_place = False

    @classmethod
    def follow(cls, trainer: Trainer) -> None:
        """Follow the ``fit`` that is being set up, if a metric is monitored.

        A further ``fit`` keeps the best so far, provided that it measures the same metric on the same rows.
        """
        require_right_direction(trainer)
        monitor = None if is_dry_run(trainer) else find_monitor(trainer)
        if monitor is None and find_callback(trainer, cls) is None:
            return
        self, module_id = ensure_callback(trainer, cls), id(trainer.lightning_module)
        if module_id != self._module_id or not trainer.global_step:
            self._forget()
        self._monitor, self._module_id = monitor, module_id
        self.is_in_place = self._is_saved = False

    def put_in_place(self, module: LightningModule) -> None:
        """Give the module the best weights for good, and the Trainer their metrics."""
        restore_learnt_state(module, self.weights)
        self.log_metrics(module.trainer)
        self.is_in_place = True

    def log_metrics(self, trainer: Trainer) -> None:
        """Replace the Trainer's validation metrics with those of the best weights."""
        logged = trainer.callback_metrics
        for name in [name for name in logged if name.startswith(_VALIDATION)]:
            del logged[name]
        logged.update({name: torch.tensor(value) for name, value in self.metrics.items()})

    def is_last(self, trainer: Trainer) -> bool:
        """Return whether the best weights are those that the module was left with by its last update."""
        return self.best is not None and self.best.step == trainer.global_step and not _is_averaging(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the best weights into the run's folder, unless they are the last. All ranks must call this."""
        if self.best is None or self.is_last(trainer) or self._is_saved:
            return
        path, self._is_saved = run_folder(trainer) / "best_weights.safetensors", True
        if trainer.is_global_zero:
            back_up_existing(path)
            notes = {"format": "lightning_lora.best_weights", "version": VERSION, **asdict(self.best)}
            with atomic_path(path) as temporary:
                tensors = {name: values.contiguous() for name, values in self.weights.items()}
                save_file(tensors, temporary, {name: str(value) for name, value in notes.items()})
        rank_zero_info(f"The module keeps its last weights. Those with {self.best}, are in {path}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        measure = self._present_measure(trainer)
        if measure != self._measure:  # The new scores could not be compared with the earlier ones.
            self._forget()
        self._measure = measure

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # By the time that the score is known, WeightAveraging has taken the average out of the module again.
        if _is_averaging(trainer) and not self._validated_weights:
            self._validated_weights = learnt_state(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._note(trainer)
        self._validated_weights = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer)
        self._is_epoch_over = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up(trainer)
        self._is_epoch_over = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up(trainer)
        self._is_epoch_over = False

    def catch_up(self, trainer: Trainer) -> None:
        """Note a metric that the module logs in its own ``on_train_epoch_end``, which comes after this callback's."""
        if self._is_epoch_over:
            self._note(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.best is not None:  # A parameter that was unfrozen since then still has its value of that moment.
            unfrozen = (item for item in trainable_parameters(pl_module).items() if item[0] not in self.weights)
            self.weights |= {name: parameter.detach().to("cpu", copy=True) for name, parameter in unfrozen}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.catch_up(trainer)
        if self.best is not None and self._monitor is not None:
            is_in_checkpoint = self.is_last(trainer) or (self.is_in_place and not _is_averaging(trainer))
            checkpoint[_KEY] = {
                "version": VERSION,
                "measure": self._measure,
                "best": asdict(self.best),
                "metrics": self.metrics,
                "weights": None if is_in_checkpoint else self.weights,
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._forget()
        if trainer.state.fn != TrainerFn.FITTING or self._monitor is None:
            return
        self._measure = self._present_measure(trainer)
        if (state := checkpoint.get(_KEY) or self._state_from_best_file(trainer, checkpoint)) is None:
            return
        require_version("The checkpoint's record of the best weights", state["version"], VERSION)
        if state["measure"] != self._measure:
            return
        self.best, self.metrics = Best(**state["best"]), dict(state["metrics"])
        saved = state["weights"]
        self.weights = learnt_state(pl_module) if saved is None else {name: saved[name].cpu() for name in saved}
        _keep_best_checkpoints(trainer, checkpoint["callbacks"])

    def _forget(self) -> None:
        self.best, self.weights, self.metrics, self.is_in_place = None, {}, {}, False

    def _present_measure(self, trainer: Trainer) -> list[str | None]:
        """Return the metric, its direction, and what identifies the rows that it is measured on."""
        return [] if self._monitor is None else [*self._monitor, *measured_rows(trainer, self._monitor.metric)]

    def _state_from_best_file(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        """For a checkpoint that was saved without this callback, take the best from its ``ModelCheckpoint``'s file."""
        savers = (other for other in callbacks_of(trainer) if isinstance(other, ModelCheckpoint))
        saver = next((other for other in savers if (other.monitor, other.mode) == self._monitor), None)
        state = saver and checkpoint.get("callbacks", {}).get(saver.state_key)
        if not state or not state["best_model_path"]:
            return None
        recorded = Path(state["best_model_path"])
        places = (Path(trainer.ckpt_path or "").with_name(recorded.name), recorded)  # The run may have been moved.
        path = next((place for place in places if place.is_file()), None)
        if not all(distributed_context(trainer).all_gather_object(path is not None)) or path is None:
            return None
        stored, score = torch.load(path, "cpu", weights_only=True), float(state["best_model_score"])
        return {
            "version": VERSION,
            "measure": self._measure,
            "best": asdict(Best(state["monitor"], score, stored["global_step"], stored["epoch"] + 1)),
            "metrics": {state["monitor"]: score},
            "weights": {name: stored["state_dict"][name] for name in learnt_names(trainer.lightning_module)},
        }

    def _note(self, trainer: Trainer) -> None:
        """All ranks must call this. A value that was noted before is no better than the best, so it changes nothing."""
        if self._monitor is None:
            return
        (metric, mode), logged = self._monitor, trainer.callback_metrics
        # A module need not average its metrics, so the first rank's decide.
        own = {name: float(value) for name, value in logged.items() if name == metric or name.startswith(_VALIDATION)}
        metrics = trainer.strategy.broadcast(own)
        score, sign = metrics.get(metric, math.nan), 1 if mode == "max" else -1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best.score):
            epoch = trainer.fit_loop.epoch_progress.current.ready
            self.best, self.metrics = Best(metric, score, trainer.global_step, epoch), metrics
            self.weights = self._validated_weights or learnt_state(trainer.lightning_module)


def best_in_place(trainer: Trainer) -> Best | None:
    """Return when the module's present weights were reached, if they were put back as the best of this ``fit``."""
    keeper = find_callback(trainer, BestWeights)
    return keeper.best if keeper and keeper.is_in_place and trainer.state.fn == TrainerFn.FITTING else None


@contextmanager
def best_weights(trainer: Trainer) -> Iterator[Best | None]:
    """Within the block, give the module the best weights of this ``fit`` and the Trainer their metrics, if any."""
    keeper, module = find_callback(trainer, BestWeights), trainer.lightning_module
    if keeper is None or keeper.best is None or keeper.is_in_place or trainer.state.fn != TrainerFn.FITTING:
        yield best_in_place(trainer)
        return
    last = {} if keeper.is_last(trainer) else learnt_state(module, keeper.weights)
    last_metrics = dict(trainer.callback_metrics)
    try:
        keeper.log_metrics(trainer)
        restore_learnt_state(module, keeper.weights if last else {})
        keeper.is_in_place = True
        yield keeper.best
    finally:
        restore_learnt_state(module, last)
        trainer.callback_metrics.update(last_metrics)
        keeper.is_in_place = False


def _is_averaging(trainer: Trainer) -> bool:
    return find_callback(trainer, WeightAveraging) is not None


def _keep_best_checkpoints(trainer: Trainer, states: dict[str, Any]) -> None:
    """Let each ``ModelCheckpoint`` remember its best files, which it forgets when the resumed run has a new folder.

    It deletes files only in its own folder, so the earlier run's stay.
    """
    for callback in callbacks_of(trainer):
        if not isinstance(callback, ModelCheckpoint) or not callback.monitor:
            continue
        state = states.get(callback.state_key)
        if state and trainer.strategy.broadcast(Path(state["best_model_path"]).exists()):
            state["dirpath"] = callback.dirpath
