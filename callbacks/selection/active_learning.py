"""The callback that trains on some of the rows, and chooses more round by round."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from lightning_lora.callbacks.common.compatibility import Role, require_compatible_callbacks
from lightning_lora.callbacks.common.round_schedule import data_for_rounds
from lightning_lora.callbacks.common.runner import LossFunction
from lightning_lora.callbacks.selection.labels import LabelState
from lightning_lora.callbacks.selection.less import LESSSelector
from lightning_lora.callbacks.selection.s2l import SmallToLarge
from lightning_lora.callbacks.selection.selecting import Selecting, Settings
from lightning_lora.callbacks.selection.selectors import Chooser, Sizes
from lightning_lora.core.rows import Rows
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.datamodules.annotation.files import LabelFormat
from lightning_lora.datamodules.annotation.pool import pool_rows
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.datamodules.requirements import DataRequirements
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.runtime.callbacks import require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.selection.files import pool_notes, read_pool
from lightning_lora.selection.strategies import STRATEGIES, Choose, find_strategy

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    StrategyOption: TypeAlias = str | Choose
    TargetsOption: TypeAlias = DataSource | DataLoader[Any]
else:
    StrategyOption = TargetsOption = str  # What a command line can give.

_DROPOUT_PASSES = 10


class ActiveLearning(Callback):
    """Trains on a part of the training rows, chooses more, and trains again, into selection/.

    Where rows have no labels, it writes those to label and stops. Sizes are rows, or a share of the pool such as 0.1.

    Args:
        strategy: margin, least_confidence, entropy, bald, badge, k_center or random, which read no label; loss, less
            (or influence) or s2l, which do; or a function of (candidates, count), or its import path. In a name, case
            and hyphens do not matter.
        rounds: How many trainings, the first included. They set the Trainer's epochs.
        initial_size: The first round's rows, drawn at random or by s2l. By default those that have a label, where
            others lack one; else query_size.
        query_size: The rows that each later round adds.
        epochs_per_round: By default 5; for a single round, as the Trainer says.
        budget: The most rows in all.
        restart: Whether each round starts from the first weights, or goes on from the last.
        max_candidates: Score only a random sample of so many rows in each round.
        pool: An earlier run, whose labelled rows are to be the first round's.
        labels: A filled-in file of rows to label, or Label Studio's export of it.
        label_format: Of the rows to label: csv or jsonl.
        annotate: Whether people give the labels. By default if over 1% of the rows have none.
        proxy: For s2l: the small model whose losses are recorded. By default the target's base.
        proxy_options: For s2l: the proxy's options, as for the model. By default LoRA on all linear layers.
        proxy_epochs: For s2l: how long the proxy trains. By default 3.
        trajectories: For s2l, in place of a proxy: a run that has them, or a folder of checkpoint-<step>/losses.pt.
        clusters: For s2l: in each source. By default 100, or the source's quota if that is less.
        min_cluster_size: For s2l: smaller clusters give rows only when the others run out. By default 3.
        snapshots: How many of a training: by default 12 for s2l, and for less 4, at the ends of epochs.
        targets: For less: rows like those that the model should get right. By default the validation rows.
        gradient_values: For less: the most values that a gradient is projected to. By default 8,192.
        store: For less: a folder that keeps the candidates' gradients, for other targets or after a kill.
        dropout_passes: For bald, and for a function that asks for disagreement. By default 10.
        seed: Of the draws. By default the datamodule's.
        tokens_per_batch: Tokens in a batch of scoring. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
    """

    def __init__(
        self,
        strategy: StrategyOption = "margin",
        rounds: int = 5,
        initial_size: int | float | None = None,
        query_size: int | float = 100,
        epochs_per_round: int | None = None,
        *,
        budget: int | float | None = None,
        restart: bool = True,
        max_candidates: int | None = None,
        pool: str | None = None,
        labels: str | None = None,
        label_format: LabelFormat = "csv",
        annotate: bool | None = None,
        proxy: str | None = None,
        proxy_options: dict[str, Any] | None = None,
        proxy_epochs: int | None = None,
        trajectories: str | None = None,
        clusters: int | None = None,
        min_cluster_size: int | None = None,
        snapshots: int | None = None,
        targets: TargetsOption | None = None,
        gradient_values: int | None = None,
        store: str | None = None,
        dropout_passes: int | None = None,
        seed: int | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        for name, value in (("rounds", rounds), ("epochs_per_round", epochs_per_round), ("snapshots", snapshots)):
            require_positive(f"active_learning.{name}", value)
        require_choice("active_learning.label_format", label_format, get_args(LabelFormat))
        require_between("active_learning.seed", seed or 0, 0, 2**32 - 1)
        found = find_strategy(strategy)
        of_proxy = {"proxy": proxy, "proxy_options": proxy_options, "proxy_epochs": proxy_epochs}
        of_s2l = {"trajectories": trajectories, "clusters": clusters, "min_cluster_size": min_cluster_size}
        _require_unset(of_proxy | of_s2l, found.name != "s2l", "only the strategy s2l uses it")
        of_less = {"targets": targets, "store": store, "gradient_values": gradient_values}
        _require_unset(of_less, found.name != "less", "only the strategy less uses it")
        _require_unset({"snapshots": snapshots}, found.name not in ("s2l", "less"), "only s2l and less use it")
        _require_unset({"max_candidates": max_candidates}, found.name == "s2l", "s2l clusters all rows")
        is_other = found.name in STRATEGIES and found.name != "bald"
        _require_unset({"dropout_passes": dropout_passes}, is_other, "only the strategy bald uses it")
        self._chooser = Chooser(
            found,
            Sizes(initial_size, query_size, budget, max_candidates),
            SmallToLarge(proxy, proxy_options, proxy_epochs, trajectories, snapshots, clusters, min_cluster_size),
            LESSSelector(targets, snapshots, gradient_values, store),
            _DROPOUT_PASSES if dropout_passes is None else dropout_passes,
            tokens_per_batch,
            loss_fn,
        )
        pool, labels = (path and os.fspath(path) for path in (pool, labels))
        self._settings = Settings(rounds, epochs_per_round, restart, pool, labels, label_format, annotate, seed)
        self._selecting: Selecting | None = None
        self._last_state: dict[str, Any] = {}

        self._handle: RemovableHandle | None = None

    def data_requirements(self) -> DataRequirements:
        return DataRequirements(keep_unlabeled_rows=True)

    def roles(self) -> dict[Role, str]:
        roles = {Role.SELECTS_ROWS: "ActiveLearning"}
        if self._settings.rounds > 1:
            roles[Role.TRAINS_IN_ROUNDS] = f"active_learning.rounds is {self._settings.rounds}"
        if self._chooser.strategy.name == "s2l":
            roles[Role.TRAINS_A_PROXY] = "ActiveLearning"
        return roles

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        data, settings = getattr(trainer, "datamodule", None), self._settings
        if stage == TrainerFn.FITTING:
            require_compatible_callbacks(trainer)
            self._selecting = Selecting(trainer, data_for_rounds(trainer, self), settings, self._chooser)
        elif (self._last_state or settings.pool) and isinstance(data, RowDataModule):
            rows = cache(partial(self._trained_rows, trainer, data))  # Only influence asks for them.
            self._handle = data.use_sampler(_Fixed(rows))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.start_epoch()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._fit.note_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._selecting is not None:
            self._selecting.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._fit.end_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.end_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.end_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Not sooner, or progress bars would come after it.
        if stage == TrainerFn.FITTING and trainer.is_global_zero and (text := self._fit.summary()):
            print_paragraph(text)
        self._release(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self._last_state if self._selecting is None else self._selecting.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._selecting is not None:
            self._selecting.resume(state_dict)

    @property
    def _fit(self) -> Selecting:
        if self._selecting is None:
            raise RuntimeError("ActiveLearning was not set up for fit.")
        return self._selecting

    def _trained_rows(self, trainer: Trainer, data: RowDataModule) -> Rows:
        """Outside ``fit``: the rows behind the weights that this callback's run ended on, else the saved pool's."""
        labeling = LabelState(pool_rows(data, self._settings.annotate), trainer.is_global_zero)
        if self._last_state:
            labeling.load_state_dict(self._last_state)
            rounds = self._last_state["weights_round"] or self._last_state["begun"]
            return labeling.rows.labeled(labeling.pool.labeled_in(rounds).tolist())
        labeling.take_pool(path := self._settings.pool or "")
        ids = np.concatenate([labeling.pool.labeled, labeling.unused])
        if (rounds := pool_notes(path).get("weights_round")) is not None:
            ids = np.intersect1d(ids, read_pool(path).labeled_in(rounds))
        return labeling.rows.labeled(ids.tolist())

    def _release(self, trainer: Trainer) -> None:
        if self._handle is not None:
            self._handle.remove()
        if self._selecting is not None:
            self._last_state = self._selecting.close()
            self._selecting = None


class _Fixed(EpochSampler):
    def __init__(self, rows: Callable[[], Rows]) -> None:
        self._rows = rows

    def select_rows(self, rows: Rows, epoch: int | None) -> Rows:
        return self._rows()


def _require_unset(options: dict[str, Any], is_unused: bool, reason: str) -> None:
    if is_unused and (given := [name for name, value in options.items() if value is not None]):
        raise InputError(f"active_learning.{given[0]} is set, and {reason}. Drop one.")
