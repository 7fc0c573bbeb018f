"""The callback that trains on some of the rows, and chooses more round by round.

The *pool* is the set of all training rows, and each training is a *round*. S2L (SmallToLarge) and LESS are two of the
strategies that choose rows, which ``s2l.py`` and ``less.py`` describe. The *curve* has a point for each finished round.
"""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.compatibility import Role, require_compatible_callbacks
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.results import ResultsCallback
from lightning_lora.callbacks.common.round_schedule import RoundSchedule, datamodule_for_rounds
from lightning_lora.callbacks.influence.tracin import SnapshotRecorder
from lightning_lora.callbacks.selection.fit import Fit
from lightning_lora.callbacks.selection.growth import GrowingPool, open_pool
from lightning_lora.callbacks.selection.labels import serve_trained_rows
from lightning_lora.callbacks.selection.options import RoundOptions
from lightning_lora.callbacks.selection.outputs import CHECKPOINT
from lightning_lora.callbacks.selection.registry import make_selector
from lightning_lora.callbacks.selection.selectors import SelectorOptions
from lightning_lora.callbacks.selection.strategies import StrategyFunction
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.annotation.files import LabelFormat
from lightning_lora.datamodules.batching.samplers import FunctionSampler
from lightning_lora.datamodules.requirements import DataRequirements
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import learnt_state, restore_learnt_state
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback, require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import is_dry_run, save_checkpoint
from lightning_lora.selection.budget import LabelBudget
from lightning_lora.selection.files import VERSION
from lightning_lora.training.best_weights import BestWeights, best_in_place

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    StrategyOption: TypeAlias = str | StrategyFunction
    TargetsOption: TypeAlias = DataSource | DataLoader[Any]
else:  # The command line reads these annotations, and can only give text.
    StrategyOption = TargetsOption = str


# Python caches `float | int | None` and `int | float | None` as one type. If another library has used the first, a
# command line would read the count 4 as the share 4.0. The annotation makes this type a different one.
Share = Annotated[float, "a share of the pool"]


class ActiveLearning(ResultsCallback):
    """Trains on a part of the training rows, chooses more rows, and trains again. The results go to selection/.

    If the chosen rows have no labels, it writes them to a file for annotators and stops. Each training is a round, and
    all training rows together are the pool. A size is a number of rows, or a share of the pool such as 0.1. The options
    set the rounds, the labels, the strategies s2l and less, and scoring, in that order.

    Args:
        strategy: How rows are chosen. diverse_margin, margin, least_confidence, entropy, bald, badge, k_center and
            random need no labels. loss, less (also called influence) and s2l read the candidates' labels. Case and
            hyphens do not matter. It may also be a function of (candidates, count), or the import path of one.
        rounds: Number of trainings, including the first. This replaces the Trainer's max_epochs.
        initial_size: Number of rows in the first round, which are random unless the strategy is diverse_margin or s2l.
            By default these are the rows that have a label if others lack one, and otherwise as many as query_size.
        query_size: Number of rows that each later round adds.
        epochs_per_round: Number of epochs in each round. By default it is 10, or for a single round the Trainer's.
        budget: Largest number of rows that all the rounds together may use.
        restart: Whether each round starts again from the initial weights. If not, it continues from the last round's.
        max_candidates: Size of a random sample of the pool that is scored in each round. By default all rows are.
        pool: Folder of an earlier run, whose labelled rows become the first round.
        labels: File of rows that annotators have labelled, or Label Studio's export of it.
        label_format: Format of the file that is written for annotators: csv or jsonl.
        annotate: Whether annotators supply the missing labels. By default they do if over 1% of the rows lack one.
        proxy: Small model that s2l trains to record each row's losses. By default it is the base of the model that is
            being trained.
        proxy_options: Options of s2l's proxy, with the same names as the model's. By default it has LoRA on all linear
            layers.
        proxy_epochs: Number of epochs for which s2l trains its proxy. By default it is 3.
        trajectories: Loss trajectories for s2l to use instead of training a proxy. Give a run that recorded them, or a
            folder of checkpoint-<step>/losses.pt.
        find_sources: Whether s2l groups the rows into sources by their words, if no column names any. By default true.
        clusters: Number of clusters that s2l makes in each source, such as each data set that the pool mixes. By
            default it is 100, or the number of rows to take from that source if that is less.
        min_cluster_size: Clusters with fewer rows are used by s2l only when the others run out. By default it is 3.
        snapshots: Number of moments in a training that s2l or less records. By default it is 12 for s2l, and 4 for
            less, which takes them at the ends of epochs.
        targets: Rows that resemble what the model should get right, for less. By default it uses the validation rows.
        gradient_values: Largest number of values to which less projects a gradient. By default it is 8,192.
        store: Folder in which less keeps the candidates' gradients, to reuse them for other targets or after a crash.
        dropout_passes: Number of passes with dropout, for bald or a function that asks for disagreement. By default it
            is 10.
        seed: Random seed for selecting rows. By default it is the datamodule's.
        tokens_per_batch: Number of tokens in a batch while rows are scored. By default it is 256 on a CPU, and on a
            GPU as many as fit in its memory.
        loss_fn: Function (module, batch) that returns one loss per row, for a module with no row_losses method.
    """

    def __init__(
        self,
        strategy: StrategyOption = "diverse_margin",
        rounds: int = 5,
        initial_size: int | Share | None = None,
        query_size: int | Share = 100,
        epochs_per_round: int | None = None,
        *,
        budget: int | Share | None = None,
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
        find_sources: bool | None = None,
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
        self._options = RoundOptions(
            rounds=rounds,
            epochs_per_round=epochs_per_round,
            restart=restart,
            pool=None if pool is None else os.fspath(pool),
            labels=None if labels is None else os.fspath(labels),
            label_format=label_format,
            annotate=annotate,
            seed=seed,
        )
        self._budget = LabelBudget(initial_size=initial_size, query_size=query_size, budget=budget)
        selector_options = SelectorOptions(
            proxy=proxy,
            proxy_options=proxy_options,
            proxy_epochs=proxy_epochs,
            trajectories=trajectories,
            find_sources=find_sources,
            clusters=clusters,
            min_cluster_size=min_cluster_size,
            targets=targets,
            store=store,
            gradient_values=gradient_values,
            snapshots=snapshots,
            max_candidates=max_candidates,
            dropout_passes=dropout_passes,
            tokens_per_batch=tokens_per_batch,
            loss_fn=loss_fn,
        )
        self._strategy = strategy
        self._selector = make_selector(strategy, selector_options)

        self._cleanup = ExitStack()  # Undoes every change to the Trainer and the datamodule.
        self._current_fit: Fit | None = None
        self._final_state: dict[str, Any] = {}

    def data_requirements(self) -> DataRequirements:
        return DataRequirements(keep_unlabeled_rows=True)

    def roles(self) -> dict[Role, str]:
        roles = {Role.SELECTS_ROWS: "ActiveLearning"}
        if self._options.rounds > 1:
            roles[Role.TRAINS_IN_ROUNDS] = f"active_learning.rounds is {self._options.rounds}"
        if self._selector.trains_a_proxy:
            roles[Role.TRAINS_A_PROXY] = "ActiveLearning"
        return roles

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage != TrainerFn.FITTING:
            serve_trained_rows(trainer, self._cleanup, self._options, self._final_state)
            return
        require_compatible_callbacks(trainer)
        data = datamodule_for_rounds(trainer, self)
        count, epochs = (1, None) if is_dry_run(trainer) else self._options.rounds_and_epochs()
        schedule = RoundSchedule(trainer, self._cleanup, group="active_learning", count=count, epochs=epochs)
        self._current_fit = Fit(trainer, data, schedule)
        self._current_fit.validate_once_a_round()
        self._cleanup.enter_context(data.use_sampler(FunctionSampler(self._training_rows)))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        pool = self._initialize_pool()
        if trainer.ckpt_path is not None and fit.resumed_state is None:
            raise InputError(
                f"The checkpoint {trainer.ckpt_path} is not from active learning. Drop it; model.adapter names weights "
                "to start from."
            )
        fit.last_checkpoint = str(trainer.ckpt_path) if trainer.ckpt_path else None
        if self._options.restart and not fit.state.initial_weights:  # Only now do all ranks have rank 0's weights.
            fit.state.initial_weights = learnt_state(pl_module)
        if fit.schedule.count > 1:
            self._selector.check_model(trainer, pool.labels.rows)
        if pool.rounds == len(fit.state.curve):  # Every round whose rows are chosen has been trained.
            self._choose_next_round()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self._fit.schedule
        state = self._fit.state
        state.start_epoch(schedule.current + 1)
        if not schedule.is_first_epoch:
            return
        pool = self._initialize_pool()
        if self._options.restart and state.number > 1:
            restore_learnt_state(pl_module, state.initial_weights)
        schedule.start_round(pool.seed)
        self._selector.on_round_start()
        rows = f"{len(self._training_rows()):,} of {counted(len(pool.labels.pool.rows), 'row')}"
        length = f", for {counted(schedule.epochs or 0, 'epoch')}" if schedule.count > 1 else ""
        rank_zero_info(f"\nRound {state.number} of {schedule.count}: training on {rows}{length}.")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._selector.on_optimizer_step(pl_module, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_last_batch and self._fit.schedule.epochs:
            self._selector.on_epoch_trained(trainer, self._fit.schedule.epochs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self._fit.schedule.resume_early_stopping()
            self._fit.validation.start(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        self._fit.state.metrics = self._fit.validation.collect(trainer)
        # The round is recorded here, so that a checkpoint which is saved after this validation can be resumed.
        if self._fit.schedule.is_last_epoch and trainer.is_last_batch:
            self._finish_round()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        # With several rounds, only a round's last epoch validates, so EarlyStopping has no metric after the others.
        fit.schedule.resume_early_stopping()
        if fit.schedule.count > 1 and not fit.schedule.is_last_epoch:
            fit.schedule.pause_early_stopping()
        if not fit.schedule.is_last_epoch or is_dry_run(trainer):
            return
        self._finish_round()
        pool = self._initialize_pool()
        if pool.rounds != len(fit.state.curve):  # The next round has its rows already.
            return
        # The checkpoint comes before the choice of rows, which may take long, and which a resumed run makes again.
        fit.last_checkpoint = str(pool.outputs.folder / CHECKPOINT)
        save_checkpoint(trainer, pool.outputs.folder / CHECKPOINT)
        if self._selector.keeps_round_checkpoints:
            save_checkpoint(trainer, pool.outputs.folder / f"round_{fit.state.number}.ckpt")
        if not trainer.should_stop:
            self._choose_next_round()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        state = fit.state
        keeper = find_callback(trainer, BestWeights) if isinstance(pl_module, TransformersModule) else None
        best = None if keeper is None else keeper.best
        # `best.epoch` and `weights_round` count from 1, while `round_of_epoch` counts from 0.
        state.weights_round = state.number if best is None else fit.schedule.round_of_epoch(best.epoch - 1) + 1
        self._initialize_pool().outputs.save_weights_round(state.weights_round)
        if fit.schedule.count > 1:
            if best is None and not state.is_between_rounds:
                advice = f" The last whole round is in {fit.last_checkpoint}." if fit.last_checkpoint else ""
                warn(
                    f"Training was stopped within round {state.number}, so the weights are only partly trained.{advice}"
                )
        elif keeper is not None and best is not None:  # The single round ends on its best weights, and not its last.
            state.metrics = keeper.metrics
            self._record_on_curve()
        elif not state.is_between_rounds:  # The single round was ended by max_steps, or by a callback.
            self._record_on_curve()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # The summary is printed only now, or progress bars would come after it.
        if stage == TrainerFn.FITTING and trainer.is_global_zero and self._fit.pool is not None:
            if self._fit.state.curve and not is_dry_run(trainer):
                outputs = self._fit.pool.outputs
                print_paragraph(outputs.summary(self._fit.state.curve, self._selector.chooses_first_round))
            if self._fit.pool.label_request:
                print_paragraph(self._fit.pool.label_request)
        self._release()

    def state_dict(self) -> dict[str, Any]:
        fit = self._current_fit
        if fit is None:
            return self._final_state
        if fit.pool is None:
            return {}
        return {
            "version": VERSION,
            "seed": fit.pool.seed,
            "epochs_per_round": fit.schedule.epochs,
            **fit.pool.labels.state_dict(),
            **fit.state.state_dict(),
            # These two entries are always there, so that a run can be resumed with another strategy.
            "trajectories": fit.resumed_state["trajectories"] if fit.resumed_state else None,
            "snapshots": SnapshotRecorder().state_dict(),
            **self._selector.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fit = self._current_fit
        if fit is None:
            return
        fit.resumed_state = state_dict
        fit.pool = None
        if self._options.epochs_per_round is None:
            fit.follow_saved_epochs(state_dict.get("epochs_per_round"))
        if fit.trainer.strategy.restore_checkpoint_after_setup:
            # A sharding strategy loads the checkpoint after the fit has started, so the start is made again.
            fit.trainer.should_stop = False
            self.on_fit_start(fit.trainer, fit.trainer.lightning_module)

    @property
    def _fit(self) -> Fit:
        if self._current_fit is None:
            raise RuntimeError("ActiveLearning was not set up for fit.")
        return self._current_fit

    def _initialize_pool(self) -> GrowingPool:
        """Return this fit's pool. The first call makes it and chooses the first round, which may train S2L's proxy.

        Lightning asks for the training rows after it has loaded any checkpoint, and before it calls another hook. So
        the first call usually comes from the sampler.
        """
        fit = self._fit
        if fit.pool is None:
            self._selector = make_selector(self._strategy, self._selector.options)
            if fit.resumed_state is not None:
                self._options.require_resumable(fit.resumed_state, fit.schedule, fit.trainer.lightning_module)
                self._selector.load_state_dict(fit.resumed_state)
                fit.state.load_state_dict(fit.resumed_state)
            fit.pool = open_pool(
                fit.trainer,
                fit.data,
                options=self._options,
                selector=self._selector,
                budget=self._budget,
                saved=fit.resumed_state,
            )
        return fit.pool

    def _training_rows(self, epoch: int | None = None) -> Rows:
        """Return the rows of an epoch's round, or by default the rows that the current weights were trained on."""
        fit = self._fit
        pool = self._initialize_pool()
        best = best_in_place(fit.trainer)
        if epoch is None and best is not None:
            epoch = best.epoch - 1  # `best.epoch` counts from 1.
        return pool.training_rows(fit.state.number if epoch is None else fit.schedule.round_of_epoch(epoch) + 1)

    def _finish_round(self) -> None:
        if not self._fit.state.is_between_rounds:
            self._fit.state.is_between_rounds = True
            self._record_on_curve()

    def _record_on_curve(self) -> None:
        self._fit.state.record_point(labels=len(self._training_rows()))
        self._initialize_pool().outputs.save_curve(self._fit.state.curve)

    def _choose_next_round(self) -> None:
        fit = self._fit
        if len(fit.state.curve) >= fit.schedule.count:
            return
        if not self._initialize_pool().add_round(self._options.label_format, fit.last_checkpoint):
            fit.trainer.should_stop = True

    def _release(self) -> None:
        self._cleanup.close()
        self._final_state = self.state_dict()  # A checkpoint that is saved after the fit still gets the state.
        self._current_fit = None
