"""The callback that trains one adapter across clients who keep their rows."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.compatibility import Role, require_compatible_callbacks
from lightning_lora.callbacks.common.round_schedule import data_for_rounds
from lightning_lora.callbacks.common.runner import LossFunction
from lightning_lora.callbacks.federated.clients import Kind, Partitioning
from lightning_lora.callbacks.federated.export import export, require_same_base
from lightning_lora.callbacks.federated.federating import Federating, Settings
from lightning_lora.callbacks.federated.local_training import LocalSettings, Schedule
from lightning_lora.callbacks.federated.outputs import require_readable
from lightning_lora.callbacks.federated.serving import model_of, restore_server
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.datamodules.requirements import DataRequirements
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.registry import AGGREGATORS, make_aggregator, name_of
from lightning_lora.runtime.callbacks import require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import is_spawned
from lightning_lora.runtime.run_folder import is_dry_run
from lightning_lora.training.monitoring import require_right_direction

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    AggregatorOption: TypeAlias = str | Aggregator
    PartitionOption: TypeAlias = Kind | Sequence[Any] | Mapping[str, Sequence[Any]]
    TrustedOption: TypeAlias = DataSource | DataLoader[Any]
else:
    AggregatorOption, PartitionOption, TrustedOption = str, Kind, str  # What a command line can give.


class FederatedRounds(Callback):
    """Trains each client's adapter in turn on one base model, and aggregates them after each round, into federated/.

    Args:
        aggregator: fedhft, fedavg, ffa_lora, fedex_lora, flora, flexlora, hetlora, fedprox or fedadam; or the import
            path of an Aggregator's class; from Python, also an Aggregator. In a name, case, hyphens and _lora do
            not matter.
        num_clients: By default 10, or as many as the column or the files name.
        rounds: They set the Trainer's epochs.
        partition: iid; dirichlet; column, by data.group_column; or files, a client for each of data.train. auto is
            dirichlet if beta is set, else column if there is one and num_clients is not set, else iid. From Python,
            also each row's client.
        beta: Of the Dirichlet split; lower is more skewed. By default 0.5.
        min_client_rows: The fewest training rows that a client may have.
        sample_rate: The share of the clients that takes part in a round.
        client_ranks: The clients' LoRA ranks, repeated as needed. At most the adapter's own, which is the default.
        local_epochs: A client's passes over its rows in a round.
        local_schedule: Whether the rate is constant within a client's round, or falls to 0 in a line.
        round_decay: The rate is multiplied by this after each round.
        weighting: Whether clients count by their rows or are equal. By default equal for fedhft, and else by rows.
        clusters: For fedhft. By default 1.
        warmup_rounds: For fedhft: before clients are clustered. By default 5.
        keep_ratios: For fedhft: the share of each B's rows that is sent, for all clients, for each, or for each
            resource level. By default 1.
        level_shares: For fedhft: the share of the clients that is dealt into each level. By default equal shares.
        state_rank: The rank at which the server keeps accumulated updates, or exact. By default four times the
            adapter's for fedhft, and exact for flora and fedex_lora.
        mu: For fedprox. By default 0.01.
        server_learning_rate: For fedadam. By default 0.001.
        evaluate_every_n_rounds: How often the models are measured. They always are after the last round.
        monitor: What picks the best round, whose model the run then ends on. By default what the Trainer's callbacks
            monitor. With no such metric the run ends on the last round, and best.ckpt follows personalised/loss, or
            else global/loss.
        mode: Whether that is best at its min or its max. By default min for a loss, an error or a spread.
        trusted: The rows that contributions are measured against. By default the validation rows, unless those are
            the clients' own files.
        contribution: Whether to measure that.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
    """

    def __init__(
        self,
        aggregator: AggregatorOption = "fedhft",
        num_clients: int | None = None,
        rounds: int = 10,
        *,
        partition: PartitionOption = "auto",
        beta: float | None = None,
        min_client_rows: int = 1,
        sample_rate: float = 1.0,
        client_ranks: list[int] | None = None,
        local_epochs: int = 1,
        local_schedule: Schedule = "constant",
        round_decay: float = 1.0,
        weighting: Weighting | None = None,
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
        for name, value in (
            ("rounds", rounds),
            ("evaluate_every_n_rounds", evaluate_every_n_rounds),
            ("sample_rate", sample_rate),
        ):
            require_positive(f"federated.{name}", value)
        require_between("federated.sample_rate", sample_rate, 0, 1)
        require_choice("federated.mode", mode or "min", ["min", "max"])
        options: dict[str, Any] = {
            "weighting": weighting,
            "clusters": clusters,
            "warmup_rounds": warmup_rounds,
            "mu": mu,
        }
        options |= {"state_rank": state_rank, "server_learning_rate": server_learning_rate}
        self._options: dict[str, Any] = {**options, "keep_ratios": keep_ratios, "level_shares": level_shares}
        self._aggregator, self._is_by_name = make_aggregator(aggregator, self._options), isinstance(aggregator, str)
        self._settings = Settings(
            rounds,
            Partitioning(partition, num_clients, beta, min_client_rows),
            LocalSettings(local_epochs, local_schedule, round_decay),
            sample_rate,
            client_ranks,
            evaluate_every_n_rounds,
            monitor,
            mode,
            trusted,
            contribution,
            loss_fn,
        )
        self._federating: Federating | None = None
        self._state: dict[str, Any] = {}

    def data_requirements(self) -> DataRequirements:
        return DataRequirements(one_client_per_file=self._settings.partitioning.is_by_files)

    def roles(self) -> dict[Role, str]:
        return {Role.TRAINS_CLIENTS: "FederatedRounds"}

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], *, callback: Self | None = None) -> Self:
        """One that can :meth:`export` that round's models.

        Args:
            checkpoint: A loaded round.ckpt or best.ckpt.
            callback: One that is made as the run's was, to load into. It is needed if the aggregator was not named.
        """
        if (state := checkpoint.get("callbacks", {}).get(cls.__qualname__)) is None:
            raise InputError("The checkpoint is not federated. Give a run's federated/round.ckpt or best.ckpt.")
        require_readable(state)
        name = state["identity"]["aggregator"]
        if callback is None and name in AGGREGATORS and state["options"] is not None:
            callback = cls(name, **state["options"])
        if callback is None or name_of(callback._aggregator) != name:
            raise InputError(f"The checkpoint's aggregator is {name}. Give it as its run did, as config.yaml does.")
        callback._state = state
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
        """Write the run's final global model, or a client's or a cluster's, as a peft adapter with any correction.

        Args:
            module: The one that was trained, or one like it. It is left as it is.
            folder: A new or empty folder.
            client: Its name.
            cluster: Its number, from 0.
            merge: For our own modules: write a whole model instead.
        """
        if not self._state:
            raise InputError("There is no round to export. Fit first, or use FederatedRounds.from_checkpoint.")
        module.configure_model()
        require_same_base(self._state, module)
        restore_server(self._aggregator, self._state["server"], LoRAView(module).read())
        export(module, *model_of(self._aggregator, client, cluster), Path(folder).expanduser().resolve(), merge)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage != TrainerFn.FITTING or is_dry_run(trainer):
            return
        _require_suitable(trainer, pl_module)
        self._federating = Federating(trainer, data_for_rounds(trainer, self), self._aggregator, self._settings)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            if getattr(trainer.model, "static_graph", False):
                raise InputError("DDP's static_graph is set, and clients do not share gradients. Unset it.")
            self._federating.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            self._federating.start_round()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._federating is not None:
            self._federating.start_batch(batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._federating is not None:
            self._federating.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._federating is not None:
            self._federating.before_step()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._federating is not None:
            self._federating.end_batch(batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            self._federating.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            self._federating.end_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            self._federating.end_round()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._federating is not None:
            self._federating.end_training()
            self._state = self.state_dict()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._federating is not None and trainer.is_global_zero and (text := self._federating.summary()):
            print_paragraph(text)
        self._release()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._federating is not None:
            checkpoint |= self._federating.notes_on_weights()

    def state_dict(self) -> dict[str, Any]:
        if self._federating is None:
            return self._state
        return self._federating.state_dict() | {"options": self._options if self._is_by_name else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._federating is not None:
            self._federating.saved = state_dict

    def _release(self) -> None:
        if self._federating is not None:
            self._federating.close()
        self._federating = None


def _require_suitable(trainer: Trainer, module: LightningModule) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy) or is_spawned(trainer):
        raise InputError(
            "Federated rounds need processes that last, each with a whole model. Set trainer.strategy to ddp."
        )
    if not isinstance(trainer.limit_train_batches, float) or trainer.limit_train_batches != 1:
        raise InputError("trainer.limit_train_batches is set, and would cut into the rounds. Unset it.")
    require_right_direction(trainer)
    if not module.automatic_optimization:
        raise InputError(f"{type(module).__name__} optimises by hand, which the rounds cannot follow. Let Lightning.")
    require_compatible_callbacks(trainer)
