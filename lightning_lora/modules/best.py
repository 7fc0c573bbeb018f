"""Keeping the weights at which a monitored metric was best."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora.errors import InputError
from lightning_lora.files import atomic_path, require_version, set_aside
from lightning_lora.gradients.blocks import learnt_state, restore_learnt_state, trainable_parameters
from lightning_lora.run import added_callback, callbacks_of, find_callback, is_dry_run, run_folder

VERSION = 1

_KEY = "best_weights"
_COUNTERS = ("step", "epoch", "global_step")
"""``ModelCheckpoint`` is given these as its monitor to keep the newest checkpoints."""
_SCORE = re.compile(r"(val|test)/.*(accuracy|f1|matthews|pearson|spearman|rouge_l|exact_match).*")


class Monitor(NamedTuple):
    """A logged metric's name, and whether it is best at its ``min`` or at its ``max``."""

    metric: str
    mode: str


@dataclass(frozen=True)
class Best:
    """The best ``score`` of a monitored metric, and the numbers of updates and of begun epochs that led to it."""

    monitor: str
    score: float
    step: int
    epoch: int

    def __str__(self) -> str:
        return f"the best {self.monitor}, {self.score:.4g}, from update {self.step:,} in epoch {self.epoch:,}"


def monitor_of(trainer: Trainer) -> Monitor | None:
    """Return what the Trainer's first ``ModelCheckpoint`` with a metric monitors, or else its ``EarlyStopping``."""
    for kind in (ModelCheckpoint, EarlyStopping):
        for callback in callbacks_of(trainer):
            if isinstance(callback, kind) and callback.monitor and callback.monitor not in _COUNTERS:
                return Monitor(callback.monitor, callback.mode)
    return None


def require_right_direction(trainer: Trainer) -> None:
    """Refuse a callback that looks for the lowest value of one of our scores, as Lightning's do by default."""
    for callback in callbacks_of(trainer):
        is_minimizing = isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.mode == "min"
        if is_minimizing and _SCORE.fullmatch(metric := getattr(callback, "monitor", None) or ""):
            raise InputError(
                f"{type(callback).__name__} looks for the lowest {metric}, and higher is better. Give it mode='max'; "
                "on the command line, add --trainer.callbacks.mode max after its monitor."
            )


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
        self._is_epoch_over = self._is_saved = False
        self.best: Best | None = None
        self.weights: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}
        self.is_in_place = False

    @classmethod
    def follow(cls, trainer: Trainer) -> None:
        """Follow the ``fit`` that is being set up, if a metric is monitored. A further one keeps the best so far."""
        monitor = None if is_dry_run(trainer) else monitor_of(trainer)
        if monitor is None and find_callback(trainer, cls) is None:
            return
        self, module_id = added_callback(trainer, cls), id(trainer.lightning_module)
        if (monitor, module_id) != (self._monitor, self._module_id) or not trainer.global_step:
            self._forget()
        self._monitor, self._module_id = monitor, module_id
        self.is_in_place = self._is_saved = False

    def put_in_place(self, module: LightningModule) -> None:
        """Give the module the best weights for good, and the Trainer their metrics."""
        restore_learnt_state(module, self.weights)
        module.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self.metrics.items()})
        self.is_in_place = True

    def save(self, trainer: Trainer) -> None:
        """Write the best weights into the run's folder, unless they are the last. All ranks must call this."""
        if self.best is None or self.best.step == trainer.global_step or self._is_saved:
            return
        path, self._is_saved = run_folder(trainer) / "best_weights.safetensors", True
        if trainer.is_global_zero:
            set_aside(path)
            notes = {"format": "lightning_lora.best_weights", "version": VERSION, **asdict(self.best)}
            with atomic_path(path) as temporary:
                tensors = {name: values.contiguous() for name, values in self.weights.items()}
                save_file(tensors, temporary, {name: str(value) for name, value in notes.items()})
        rank_zero_info(f"The module keeps its last weights. Those with {self.best}, are in {path}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._note(trainer)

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
            is_in_checkpoint = self.is_in_place or self.best.step == trainer.global_step
            checkpoint[_KEY] = {
                "version": VERSION,
                "measure": self._measure(trainer),
                "best": asdict(self.best),
                "metrics": self.metrics,
                "weights": None if is_in_checkpoint else self.weights,
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._forget()
        if trainer.state.fn != TrainerFn.FITTING or (state := checkpoint.get(_KEY)) is None:
            return
        require_version("The checkpoint's record of the best weights", state["version"], VERSION)
        if state["measure"] != self._measure(trainer):  # The new scores could not be compared with that one.
            return
        self.best, self.metrics = Best(**state["best"]), dict(state["metrics"])
        saved = state["weights"]
        self.weights = learnt_state(pl_module) if saved is None else {name: saved[name].cpu() for name in saved}
        _keep_best_checkpoints(trainer, checkpoint["callbacks"])

    def _forget(self) -> None:
        self.best, self.weights, self.metrics, self.is_in_place = None, {}, {}, False

    def _measure(self, trainer: Trainer) -> list[str | None]:
        """Return the metric, its direction, and what identifies the rows that it is measured on."""
        rows = getattr(getattr(trainer, "datamodule", None), "splits", {}).get("validation")
        return [*(self._monitor or ()), getattr(rows, "fingerprint", None), getattr(rows, "content_sample", None)]

    def _note(self, trainer: Trainer) -> None:
        """All ranks must call this. A value that was noted before is no better than the best, so it changes nothing."""
        if self._monitor is None:
            return
        (metric, mode), logged = self._monitor, trainer.callback_metrics
        # A module need not average its metrics, so the first rank's decide.
        own = {name: float(value) for name, value in logged.items() if name == metric or name.startswith("val/")}
        metrics = trainer.strategy.broadcast(own)
        score, sign = metrics.get(metric, math.nan), 1 if mode == "max" else -1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best.score):
            epoch = trainer.fit_loop.epoch_progress.current.ready
            self.best, self.metrics = Best(metric, score, trainer.global_step, epoch), metrics
            self.weights = learnt_state(trainer.lightning_module)


def best_in_place(trainer: Trainer) -> Best | None:
    """Return when the module's present weights were reached, if they were put back as the best of this ``fit``."""
    keeper = find_callback(trainer, BestWeights)
    return keeper.best if keeper and keeper.is_in_place and trainer.state.fn == TrainerFn.FITTING else None


@contextmanager
def best_weights(trainer: Trainer) -> Iterator[Best | None]:
    """Give the module the best weights of this ``fit`` within the block, if there are any, and then its own back."""
    keeper, module = find_callback(trainer, BestWeights), trainer.lightning_module
    if keeper is None or keeper.best is None or keeper.is_in_place or trainer.state.fn != TrainerFn.FITTING:
        yield best_in_place(trainer)
        return
    last = {} if keeper.best.step == trainer.global_step else learnt_state(module, keeper.weights)
    try:
        restore_learnt_state(module, keeper.weights if last else {})
        keeper.is_in_place = True
        yield keeper.best
    finally:
        restore_learnt_state(module, last)
        keeper.is_in_place = False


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
