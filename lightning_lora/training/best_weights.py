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

from lightning_lora.compat.lightning import begun_epochs, callbacks_of
from lightning_lora.core.files import atomic_path, back_up_existing
from lightning_lora.core.manifest import require_version
from lightning_lora.gradients.blocks import learnt_names, learnt_state, restore_learnt_state, trainable_parameters
from lightning_lora.runtime.callbacks import ensure_callback, find_callback
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder
from lightning_lora.training.monitoring import Monitor, find_monitor, measured_rows, require_right_direction

VERSION = 1

_KEY = "best_weights"
_VALIDATION_PREFIXES = ("val/", "val_")


@dataclass(frozen=True)
class Best:
    """The best value of a monitored metric, and when it was reached.

    Attributes:
        monitor: The name of the metric.
        score: Its best value.
        step: The number of optimizer steps up to then.
        epoch: The number of the epoch, counted from 1.
    """

    monitor: str
    score: float
    step: int
    epoch: int

    def __str__(self) -> str:
        return f"the best {self.monitor}, {self.score:.4g}, from update {self.step:,} in epoch {self.epoch:,}"


class BestWeights(Callback):
    """Keeps a copy of the trained weights, on the CPU and in checkpoints, from when the monitored metric was best.

    The modules, and the callbacks that score a model, add it to the Trainer. It changes no weights by itself.

    Attributes:
        best: When the metric was best. It is ``None`` if no metric is monitored, or none has been measured.
        weights: The trained tensors of that moment, by their names in the module.
        metrics: The validation metrics of that moment.
        is_in_place: Whether the module has been given those weights.
    """

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._module_id: int | None = None
        self._measurement: list[str | None] | None = None  # What `_describe_measurement` returned for the best score.
        self._validated_weights: dict[str, Tensor] = {}
        self._is_epoch_over = False
        self._is_saved = False
        self.best: Best | None = None
        self.weights: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}
        self.is_in_place = False

    @classmethod
    def follow(cls, trainer: Trainer) -> None:
        """Track the best weights of the ``fit`` that is being set up, if a metric is monitored.

        A further ``fit`` keeps the best so far, provided that it measures the same metric on the same rows.
        """
        require_right_direction(trainer)
        monitor = None if is_dry_run(trainer) else find_monitor(trainer)
        if monitor is None and find_callback(trainer, cls) is None:
            return
        ensure_callback(trainer, cls)._start(trainer, monitor)

    def put_in_place(self, module: LightningModule) -> None:
        """Load the best weights into the module permanently, and log their metrics as the Trainer's latest."""
        restore_learnt_state(module, self.weights)
        self.log_metrics(module.trainer)
        self.is_in_place = True

    def log_metrics(self, trainer: Trainer) -> None:
        """Replace the Trainer's validation metrics with those of the best weights."""
        logged = trainer.callback_metrics
        for name in [name for name in logged if name.startswith(_VALIDATION_PREFIXES)]:
            del logged[name]
        logged.update({name: torch.tensor(value) for name, value in self.metrics.items()})

    def is_last(self, trainer: Trainer) -> bool:
        """Return whether the best weights are those that the module was left with by its last update."""
        return self.best is not None and self.best.step == trainer.global_step and not _is_averaging(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the best weights into the run's folder, unless they are the last. All ranks must call this."""
        if self.best is None or self.is_last(trainer) or self._is_saved:
            return
        self._is_saved = True
        path = run_folder(trainer) / "best_weights.safetensors"
        if trainer.is_global_zero:
            back_up_existing(path)
            metadata = {"format": "lightning_lora.best_weights", "version": VERSION, **asdict(self.best)}
            with atomic_path(path) as temporary:
                tensors = {name: values.contiguous() for name, values in self.weights.items()}
                save_file(tensors, temporary, {name: str(value) for name, value in metadata.items()})
        rank_zero_info(f"The module keeps its last weights. Those with {self.best}, are in {path}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        measurement = self._describe_measurement(trainer)
        if measurement != self._measurement:  # The new scores could not be compared with the earlier ones.
            self._forget()
        self._measurement = measurement

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # By the time that the score is known, WeightAveraging has taken the average out of the module again.
        if _is_averaging(trainer) and not self._validated_weights:
            self._validated_weights = learnt_state(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._record_if_best(trainer)
        self._validated_weights = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record_if_best(trainer)
        self._is_epoch_over = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up(trainer)
        self._is_epoch_over = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up(trainer)
        self._is_epoch_over = False

    def catch_up(self, trainer: Trainer) -> None:
        """Check the metric again if an epoch has ended since the last check.

        A module may log its metric in its ``on_train_epoch_end``, which runs after this callback's hook of that name.
        """
        if self._is_epoch_over:
            self._record_if_best(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.best is not None:  # A parameter that was unfrozen since then still has its value of that moment.
            for name, parameter in trainable_parameters(pl_module).items():
                if name not in self.weights:
                    self.weights[name] = parameter.detach().to("cpu", copy=True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.catch_up(trainer)
        if self.best is not None and self._monitor is not None:
            # If the checkpoint's own `state_dict` holds the best weights, they are not saved a second time.
            is_in_checkpoint = self.is_last(trainer) or (self.is_in_place and not _is_averaging(trainer))
            checkpoint[_KEY] = {
                "version": VERSION,
                "measure": self._measurement,
                "best": asdict(self.best),
                "metrics": self.metrics,
                "weights": None if is_in_checkpoint else self.weights,
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._forget()
        if trainer.state.fn != TrainerFn.FITTING or self._monitor is None:
            return
        self._measurement = self._describe_measurement(trainer)
        state = checkpoint.get(_KEY) or self._state_from_best_file(trainer, checkpoint)
        if state is None:
            return
        require_version("The checkpoint's record of the best weights", state["version"], VERSION)
        if state["measure"] != self._measurement:
            return
        self.best = Best(**state["best"])
        self.metrics = dict(state["metrics"])
        saved = state["weights"]
        self.weights = learnt_state(pl_module) if saved is None else {name: saved[name].cpu() for name in saved}
        _keep_best_checkpoints(trainer, checkpoint["callbacks"])

    def _start(self, trainer: Trainer, monitor: Monitor | None) -> None:
        module_id = id(trainer.lightning_module)
        if module_id != self._module_id or not trainer.global_step:
            self._forget()
        self._monitor = monitor
        self._module_id = module_id
        self.is_in_place = False
        self._is_saved = False

    def _forget(self) -> None:
        self.best = None
        self.weights = {}
        self.metrics = {}
        self.is_in_place = False

    def _describe_measurement(self, trainer: Trainer) -> list[str | None]:
        """Return the metric, its direction, and what identifies the rows that it is measured on."""
        return [] if self._monitor is None else [*self._monitor, *measured_rows(trainer, self._monitor.metric)]

    def _state_from_best_file(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        """Rebuild the state from ``ModelCheckpoint``'s best file, if the checkpoint was saved without this callback."""
        savers = (other for other in callbacks_of(trainer) if isinstance(other, ModelCheckpoint))
        saver = next((other for other in savers if (other.monitor, other.mode) == self._monitor), None)
        state = None if saver is None else checkpoint.get("callbacks", {}).get(saver.state_key)
        if not state or not state["best_model_path"]:
            return None
        recorded = Path(state["best_model_path"])
        places = (Path(trainer.ckpt_path or "").with_name(recorded.name), recorded)  # The run may have been moved.
        path = next((place for place in places if place.is_file()), None)
        is_found_on_all_ranks = all(distributed_context(trainer).all_gather_object(path is not None))
        if path is None or not is_found_on_all_ranks:
            return None
        stored = torch.load(path, "cpu", weights_only=True)
        score = float(state["best_model_score"])
        return {
            "version": VERSION,
            "measure": self._measurement,
            "best": asdict(Best(state["monitor"], score, stored["global_step"], stored["epoch"] + 1)),
            "metrics": {state["monitor"]: score},
            "weights": {name: stored["state_dict"][name] for name in learnt_names(trainer.lightning_module)},
        }

    def _record_if_best(self, trainer: Trainer) -> None:
        """Keep the present weights if the monitored metric has improved. All ranks must call this.

        Seeing one value twice changes nothing, because it is no better than itself.
        """
        if self._monitor is None:
            return
        metric, mode = self._monitor
        logged = trainer.callback_metrics
        # A module need not average its metrics over the ranks, so every rank takes the values of rank 0.
        names = [name for name in logged if name == metric or name.startswith(_VALIDATION_PREFIXES)]
        metrics = trainer.strategy.broadcast({name: float(logged[name]) for name in names})
        score = metrics.get(metric, math.nan)
        sign = 1 if mode == "max" else -1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best.score):
            self.best = Best(metric, score, trainer.global_step, begun_epochs(trainer))
            self.metrics = metrics
            self.weights = self._validated_weights or learnt_state(trainer.lightning_module)


def best_in_place(trainer: Trainer) -> Best | None:
    """Return the record of this ``fit``'s best weights if they have been loaded into the module, or else ``None``."""
    tracker = find_callback(trainer, BestWeights)
    return tracker.best if tracker and tracker.is_in_place and trainer.state.fn == TrainerFn.FITTING else None


@contextmanager
def best_weights(trainer: Trainer) -> Iterator[Best | None]:
    """Within the block, give the module the best weights of this ``fit``, and the Trainer their metrics.

    The context yields the record of those weights. If there are none, it yields ``None`` and changes nothing.
    """
    tracker = find_callback(trainer, BestWeights)
    module = trainer.lightning_module
    if tracker is None or tracker.best is None or tracker.is_in_place or trainer.state.fn != TrainerFn.FITTING:
        yield best_in_place(trainer)
        return
    # If the best weights are the last, `last` is empty and no weights are swapped.
    last = {} if tracker.is_last(trainer) else learnt_state(module, tracker.weights)
    last_metrics = dict(trainer.callback_metrics)
    try:
        tracker.log_metrics(trainer)
        restore_learnt_state(module, tracker.weights if last else {})
        tracker.is_in_place = True
        yield tracker.best
    finally:
        restore_learnt_state(module, last)
        trainer.callback_metrics.update(last_metrics)
        tracker.is_in_place = False


def _is_averaging(trainer: Trainer) -> bool:
    return find_callback(trainer, WeightAveraging) is not None


def _keep_best_checkpoints(trainer: Trainer, states: dict[str, Any]) -> None:
    """Let each ``ModelCheckpoint`` remember its best files, which it forgets when the resumed run has a new folder.

    A ``ModelCheckpoint`` deletes files only in its own folder, so the earlier run's files stay.
    """
    for callback in callbacks_of(trainer):
        if not isinstance(callback, ModelCheckpoint) or not callback.monitor:
            continue
        state = states.get(callback.state_key)
        if state and trainer.strategy.broadcast(Path(state["best_model_path"]).exists()):
            state["dirpath"] = callback.dirpath
