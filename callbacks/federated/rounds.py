"""The callback that trains one adapter across clients who keep their rows. Each epoch of the Trainer is a round."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.callbacks.common.results import ResultsCallback
from lightning_lora.callbacks.common.round_schedule import RoundSchedule, datamodule_for_rounds
from lightning_lora.callbacks.federated.checks import (
    require_readable,
    require_rounds_left,
    require_same_base,
    require_suitable_trainer,
)
from lightning_lora.callbacks.federated.components import Components, build_components
from lightning_lora.callbacks.federated.export import export_model, finish_module
from lightning_lora.callbacks.federated.local_training import ClientCallback, LocalUpdates
from lightning_lora.callbacks.federated.options import EvaluationOptions, LocalSchedule, TrainingOptions
from lightning_lora.callbacks.federated.outputs import BEST_CHECKPOINT, LAST_CHECKPOINT, VERSION
from lightning_lora.callbacks.federated.partition import make_partition
from lightning_lora.callbacks.federated.sampler import ClientSampler
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.datamodules.requirements import DataRequirements
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting
from lightning_lora.federated.arrays import corrections_in
from lightning_lora.federated.clients import PartitionMethod, PartitionOptions
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.registry import AGGREGATORS, AggregatorChoice
from lightning_lora.federated.round_state import Phase, RoundMetrics
from lightning_lora.federated.server import cluster_count, model_arrays, restore_server, server_state
from lightning_lora.modules.base import RowLossModule
from lightning_lora.runtime.callbacks import move_before, require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, save_checkpoint, save_metrics
from lightning_lora.training.checkpoint import CORRECTIONS, WITHIN_ROUND

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    AggregatorOption: TypeAlias = str | Aggregator
    PartitionOption: TypeAlias = PartitionMethod | Sequence[Any] | Mapping[str, Sequence[Any]]
    TrustedOption: TypeAlias = DataSource | DataLoader[Any]
else:  # The command line reads these annotations, and can only give text.
    AggregatorOption = TrustedOption = str
    PartitionOption = PartitionMethod


class FederatedRounds(ClientCallback, ResultsCallback):
    """Trains one LoRA adapter across clients who keep their rows, and writes the results to federated/.

    In each round, every client trains on the shared base model, and the server then aggregates their adapters. The
    options choose the clients, their local training, the aggregator's settings and the evaluation, in that order.

    Args:
        aggregator: Rule by which the server combines the clients' adapters: clustered, fedhft, fedavg, ffa_lora,
            fedex_lora, flora, flexlora, hetlora, fedprox or fedadam. auto is clustered, unless a resumed checkpoint
            or an option below belongs to another. Case, hyphens and the suffix _lora do not matter. It may also be the
            import path of an Aggregator subclass or, from Python, an instance of one.
        num_clients: Number of clients. By default it is 10, or as many as the column or the files name.
        rounds: Number of rounds. This replaces the Trainer's max_epochs.
        partition: How rows are assigned to clients: iid, at random; dirichlet, skewed by class; column, by
            data.group_column; or files, one client for each file of data.train. auto means dirichlet if beta is set,
            column if there is a group column and num_clients is not set, and otherwise iid. From Python it may also be
            a list that names each row's client.
        beta: Concentration of the Dirichlet split. Lower values give each client fewer classes. By default it is 0.5.
        min_client_rows: Smallest number of training rows that a client may have.
        sample_rate: Share of the clients that takes part in each round.
        client_ranks: LoRA ranks of the clients, such as [8,4], repeated over all of them. None may exceed the
            adapter's own rank, which is the default.
        local_epochs: Number of passes that a client makes over its rows in a round.
        local_schedule: Whether the learning rate is constant during a client's round, or falls linearly to 0.
        round_decay: Factor by which the learning rate is multiplied after each round.
        weighting: How much each client counts in the mean: rows, in proportion to its training rows, or equal. By
            default it is equal for fedhft, and rows for the others.
        server_momentum: Share of the last round's step by which clustered starts its clients ahead. By default 0.6.
        drift_correction: Whether the clients of clustered cancel their last round's drift. By default they do.
        max_clusters: Highest number of clusters that clustered forms of clients who conflict. By default it is 8 if
            the model has a trained head with biases, and otherwise 1.
        clusters: Number of client clusters in fedhft, each with its own update. By default there is 1.
        warmup_rounds: Number of rounds before fedhft first clusters the clients. By default it is 5.
        keep_ratios: Share of the rows of each B matrix that a fedhft client sends. Give one number for all clients,
            one for each client, or one for each resource level (a group of clients). By default all of B is sent.
        level_shares: Share of the clients that fedhft assigns to each resource level. By default the shares are equal.
        state_rank: Highest rank of the accumulated update that the server keeps, or exact for no limit. By default it
            is four times the adapter's rank for fedhft, and exact for flora and fedex_lora.
        mu: Weight of fedprox's penalty on a client's distance from its starting weights. By default it is 0.01.
        server_learning_rate: Learning rate of fedadam's optimizer on the server. By default it is 0.001.
        evaluate_every_n_rounds: Number of rounds between evaluations. The last round is always evaluated.
        monitor: Metric that picks the best round, whose model the run then ends on. By default it is the one that the
            Trainer's callbacks monitor. Without one, the run ends on the last round, and best.ckpt follows
            personalised/loss, or else global/loss.
        mode: Whether the monitored metric is best at its min or its max. By default it is min for a loss, an error or
            a spread, and max for anything else.
        trusted: Rows that are known to be right, on which each client's contribution is measured. By default these are
            the validation rows, unless those are in the clients' own files.
        contribution: Whether to measure how much each client's update lowers the loss of the trusted rows.
        loss_fn: Function (module, batch) that returns one loss per row, for a module with no row_losses method.
    """

    def __init__(
        self,
        aggregator: AggregatorOption = "auto",
        num_clients: int | None = None,
        rounds: int = 10,
        *,
        partition: PartitionOption = "auto",
        beta: float | None = None,
        min_client_rows: int = 1,
        sample_rate: float = 1.0,
        client_ranks: list[int] | None = None,
        local_epochs: int = 1,
        local_schedule: LocalSchedule = "constant",
        round_decay: float = 1.0,
        weighting: Weighting | None = None,
        server_momentum: float | None = None,
        drift_correction: bool | None = None,
        max_clusters: int | None = None,
        clusters: int | None = None,
        warmup_rounds: int | None = None,
        keep_ratios: float | list[float] | dict[str, float] | None = None,
        level_shares: list[float] | None = None,
        state_rank: StateRank | None = None,
        mu: float | None = None,
        server_learning_rate: float | None = None,
        evaluate_every_n_rounds: int = 1,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        trusted: TrustedOption | None = None,
        contribution: bool = True,
        loss_fn: LossFunction | None = None,
    ) -> None:
        self._partition_options = PartitionOptions(
            partition=partition, num_clients=num_clients, beta=beta, min_client_rows=min_client_rows
        )
        self.training = TrainingOptions(
            rounds=rounds,
            sample_rate=sample_rate,
            client_ranks=client_ranks,
            local_epochs=local_epochs,
            local_schedule=local_schedule,
            round_decay=round_decay,
        )
        self._evaluation = EvaluationOptions(
            every_n_rounds=evaluate_every_n_rounds,
            monitor=monitor,
            mode=mode,
            trusted=trusted,
            contribution=contribution,
            loss_fn=loss_fn,
        )
        aggregator_options = {
            "weighting": weighting,
            "server_momentum": server_momentum,
            "drift_correction": drift_correction,
            "max_clusters": max_clusters,
            "clusters": clusters,
            "warmup_rounds": warmup_rounds,
            "mu": mu,
            "state_rank": state_rank,
            "server_learning_rate": server_learning_rate,
            "keep_ratios": keep_ratios,
            "level_shares": level_shares,
        }
        self._choice = AggregatorChoice(aggregator, aggregator_options)

        self._cleanup = ExitStack()  # Undoes every change to the Trainer, the module and the datamodule.
        self._planned: tuple[RoundSchedule, ClientSampler] | None = None  # This is set from `setup` to the fit's end.
        self._run: Components | None = None  # This is set from `on_fit_start` to `on_train_end`.
        self._resumed_state: Mapping[str, Any] | None = None
        self._final_state: dict[str, Any] = {}
        self._summary = ""

    def data_requirements(self) -> DataRequirements:
        return DataRequirements(one_client_per_file=self._partition_options.method == "files")

    def roles(self) -> dict[Role, str]:
        roles = {Role.TRAINS_CLIENTS: "FederatedRounds"}
        if self._partition_options.method == "dirichlet" or self._partition_options.beta is not None:
            roles[Role.DIVIDES_BY_CLASS] = "A Dirichlet split"
        return roles

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], *, callback: Self | None = None) -> Self:
        """Return a callback that can :meth:`export` the models of the round at which a checkpoint was saved.

        Args:
            checkpoint: The loaded contents of a run's round.ckpt or best.ckpt.
            callback: A callback that was constructed like the run's, to load the state into. It is needed only if the
                run's aggregator was not one of the built-in names.
        """
        state = checkpoint.get("callbacks", {}).get(cls.__qualname__)
        if state is None:
            raise InputError("The checkpoint is not federated. Give a run's federated/round.ckpt or best.ckpt.")
        require_readable(state)
        name = state["identity"]["aggregator"]
        if callback is None and name in AGGREGATORS and state["options"] is not None:
            callback = cls(name, **state["options"])
        if callback is None or not callback._choice.follow(name):
            raise InputError(f"The checkpoint's aggregator is {name}. Give it as its run did, as config.yaml does.")
        callback._final_state = state
        return callback

    def export(
        self,
        module: LightningModule,
        folder: str | os.PathLike[str],
        *,
        client: str | int | None = None,
        cluster: int | None = None,
        merge: bool = False,
    ) -> None:
        """Write the run's final global model, or a client's or a cluster's, as a peft adapter.

        If the aggregator corrects the base model's weights, the correction is included in the adapter.

        Args:
            module: The module that was trained, or one that was constructed like it. Its weights do not change.
            folder: A new or empty folder to write to.
            client: Name of the client whose model to write.
            cluster: Number of the cluster whose model to write, counted from 0.
            merge: Whether to write a whole model with the adapter merged in. This needs one of this package's modules.
        """
        if not self._final_state:
            raise InputError("There is no round to export. Fit first, or use FederatedRounds.from_checkpoint.")
        module.configure_model()
        require_same_base(self._final_state, module)
        restore_server(self.aggregator, self._final_state["server"], LoRAView(module).read())
        arrays, scales = model_arrays(self.aggregator, client=client, cluster=cluster)
        export_model(module, arrays, scales, Path(folder).expanduser().resolve(), merge)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage != TrainerFn.FITTING or is_dry_run(trainer):
            return
        require_suitable_trainer(trainer, pl_module)
        data = datamodule_for_rounds(trainer, self)
        move_before(trainer, self, PeriodicCallback)  # Those callbacks score the model that this one leaves.
        schedule = RoundSchedule(
            trainer, self._cleanup, group="federated", count=self.training.rounds, epochs=1, trains_clients=True
        )
        schedule.validate_every_n_epochs(self._evaluation.every_n_rounds)
        sampler = self._make_sampler(trainer, data)
        self._cleanup.enter_context(data.use_sampler(sampler))
        if isinstance(pl_module, RowLossModule):
            self._cleanup.enter_context(pl_module.use_update_policy(LocalUpdates()))
        self._planned = schedule, sampler

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._planned is None:
            return
        if self._resumed_state is not None:
            self._require_rounds_left(self._resumed_state)
        schedule, sampler = self._planned
        self._run = build_components(
            trainer,
            self._cleanup,
            schedule=schedule,
            sampler=sampler,
            aggregator=self.aggregator,
            training=self.training,
            evaluation=self._evaluation,
            saved=self._resumed_state,
        )
        self._local = self._run.local

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        run.state.start_round()
        if run.sampler.is_last_round(trainer.current_epoch):
            run.schedule.validate_every_n_epochs(1)
        run.local.start_round(trainer.current_epoch, run.sampler.schedule(trainer.current_epoch), self.aggregator.start)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None:
            return
        if (client := run.local.end_batch(batch_idx)) is not None:
            run.exchange.submit(client, run.local.finish_client(client))
            if run.is_evaluated(trainer):
                run.evaluator.evaluate_local_model(client)
        run.local.seed_client_starting_at(batch_idx + 1)
        if trainer.is_last_batch:  # The end of the epoch would be too late, because validation comes before it.
            metrics = self._aggregate_round(trainer, run)
            run.local.load_global_model()
            run.state.finish_aggregation(metrics)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        run.local.discard_client_weights()
        run.schedule.resume_early_stopping()
        run.validation.start(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The round is recorded here, so that a checkpoint which is saved after this validation can be resumed.
        if self._run is not None and self._run.state.phase is Phase.AGGREGATED:
            self._run.record_round(trainer, self._run.validation.collect(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        run.local.discard_client_weights()
        if run.state.phase is Phase.AGGREGATED:
            run.record_round(trainer, validation={})
        run.schedule.resume_early_stopping()
        if not run.is_evaluated(trainer):
            run.schedule.pause_early_stopping()
        if run.state.phase is Phase.BETWEEN_ROUNDS:
            if run.state.best.is_round(len(run.state.rounds)):
                save_checkpoint(trainer, run.outputs.folder / BEST_CHECKPOINT)
            save_checkpoint(trainer, run.outputs.folder / LAST_CHECKPOINT)
        if run.state.best.error is not None:  # It is raised only now, so that the round is not lost.
            raise run.state.best.error

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        if run.state.best.server_arrays is None and run.state.phase is not Phase.BETWEEN_ROUNDS:
            finished = len(run.state.rounds)
            warn(f"Training was stopped within round {finished + 1}. The model is that of the {finished} before it.")
        run.training_changes.close()
        finish_module(trainer, self.aggregator, run.state, run.outputs.folder)
        is_scored = any(isinstance(callback, PeriodicCallback) for callback in callbacks_of(trainer))
        if is_scored and cluster_count(self.aggregator) > 1:
            warn("The rows are scored with the mean of the clusters' models. Score each federated/cluster_<k> instead.")
        save_metrics(trainer)
        self._final_state = self.state_dict()
        self._summary = run.outputs.summary(run.state, cluster_count(self.aggregator))
        self._run = self._local = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._summary and trainer.is_global_zero:
            print_paragraph(self._summary)
        self._release()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Note in a checkpoint that its weights are one client's, or else add the global model's corrections."""
        if self._run is None:
            return
        if self._run.local.holds_client_weights:
            checkpoint[WITHIN_ROUND] = True
        elif corrections := corrections_in(self.aggregator.model(self.aggregator.everyone)):
            checkpoint[CORRECTIONS] = corrections

    def state_dict(self) -> dict[str, Any]:
        if self._run is None:
            return self._final_state
        return {
            "version": VERSION,
            "identity": self._run.identity,
            **self._run.samples,
            "server": server_state(self.aggregator),
            **self._run.state.state_dict(),
            "options": self._choice.options,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._planned is not None:
            require_readable(state_dict)
            self._choice.follow(state_dict["identity"]["aggregator"])
            self._resumed_state = state_dict

    @property
    def aggregator(self) -> Aggregator:
        return self._choice.aggregator

    def _require_rounds_left(self, saved: Mapping[str, Any]) -> None:
        require_rounds_left(saved, self.training.rounds)

    def _make_sampler(self, trainer: Trainer, data: RowDataModule) -> ClientSampler:
        partition = partial(make_partition, self._partition_options, data, distributed_context(trainer))
        return ClientSampler(trainer, data, partition, self.training)

    def _aggregate_round(self, trainer: Trainer, run: Components) -> RoundMetrics:
        """Aggregate the uploads of the round whose last batch has ended, and measure the clients' models."""
        metrics = run.exchange.aggregate(run.sampler.participants(trainer.current_epoch))
        if run.is_evaluated(trainer):
            run.evaluator.evaluate_round(self.aggregator, metrics, distributed_context(trainer))
        return metrics

    def _release(self) -> None:
        self._cleanup.close()
        self._planned = self._run = self._local = self._resumed_state = None
        self._summary = ""
