"""The callback that trains with differential privacy for each row."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.results import ResultsCallback
from lightning_lora.callbacks.common.steps import replace_training_step
from lightning_lora.callbacks.federated.local_training import ClientCallback, Turn
from lightning_lora.callbacks.privacy import checks
from lightning_lora.callbacks.privacy.gradients import PrivateGradients
from lightning_lora.callbacks.privacy.sampler import PoissonSampler
from lightning_lora.compat.lightning import logging_interval
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.datamodules.requirements import DataRequirements
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.privacy.accounting import Ledger, Updates, choose_noise_multiplier, default_delta, highest_spending
from lightning_lora.privacy.ledger_files import LEDGER_FILE, ledgers_as_json, ledgers_from_json, write_ledgers
from lightning_lora.privacy.mechanism import secret_seed
from lightning_lora.runtime.callbacks import find_callback, move_before, require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder

_ALL_ROWS = "all rows"
"""The name of the ledger of a run that has no clients."""
_POINTS_ON_CURVE = 20
"""How often at most epsilon is logged within the epochs of a run. The accountant takes up to a second each time."""


@dataclass(frozen=True)
class _Mechanism:
    """How the updates on one set of rows are made private.

    Attributes:
        owner: The name of the rows' ledger.
        update: What each update adds to that ledger.
        expected_rows: The mean number of rows in an update.
        ranks: The processes that share an update.
    """

    owner: str
    update: Updates
    expected_rows: float
    ranks: DistributedContext


@dataclass
class _Run:
    """What the callback holds during one ``fit``. ``batches`` are this process's in the current epoch."""

    trainer: Trainer
    data: RowDataModule
    sampler: PoissonSampler
    gradients: PrivateGradients | None = None
    mechanism: _Mechanism | None = None
    batches: Sequence[list[int]] = ()
    planned_epoch: int | None = None


class DifferentialPrivacy(ResultsCallback):
    """Trains by DP-SGD, so that the weights reveal little about any single training row, and writes privacy.json.

    Each update samples every row independently, clips each row's gradient, and adds noise. The noise is chosen so
    that the whole run spends the budget. In federated training, each client has a budget of its own for all rounds.

    Args:
        epsilon: Privacy budget of the whole run, from 0.1 to 50. A lower value gives more privacy and more noise.
        delta: Probability with which the bound may fail. By default it is 0.00001, or a tenth of one over the number
            of rows if that is lower.
        max_grad_norm: Norm to which the gradient of each row's mean loss is clipped.
        loss_fn: Function (module, batch) that returns one loss per row, for a module with no row_losses method.

    Attributes:
        spent: The ``epsilon`` that has been spent so far, and its ``delta``. Of several clients, these are the highest.
    """

    def __init__(
        self,
        epsilon: float = 3.0,
        delta: float | None = None,
        max_grad_norm: float = 1.0,
        *,
        loss_fn: LossFunction | None = None,
    ) -> None:
        require_between("privacy.epsilon", epsilon, 0.1, 50)
        if delta is not None:
            require_between("privacy.delta", delta, 1e-12, 0.1)
        require_positive("privacy.max_grad_norm", max_grad_norm)
        self._epsilon = epsilon
        self._delta = delta
        self._max_grad_norm = max_grad_norm
        self._loss_fn = loss_fn
        self.ledgers: dict[str, Ledger] = {}
        self._cleanup = ExitStack()
        self._run: _Run | None = None

    @property
    def spent(self) -> dict[str, float]:
        return highest_spending(self.ledgers.values())

    def data_requirements(self) -> DataRequirements:
        return DataRequirements(is_private=True)

    def roles(self) -> dict[Role, str]:
        return {Role.TRAINS_PRIVATELY: "DifferentialPrivacy"}

    def check(self, trainer: Trainer, module: LightningModule, data: object) -> RowDataModule:
        """Return the datamodule, whose rows must be loaded. Raise ``InputError`` if the run cannot be private."""
        checks.require_private_trainer(trainer)
        checks.require_named_classes(module)
        return checks.require_private_data(data)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        if stage != TrainerFn.FITTING:
            return
        data = self.check(trainer, pl_module, getattr(trainer, "datamodule", None))
        move_before(trainer, self, ClientCallback)  # That callback adjusts the gradients that this one sets.
        secret = distributed_context(trainer).all_gather_object(secret_seed())[0]
        sampler = PoissonSampler(data.batch_size, trainer.accumulate_grad_batches, secret)
        self._cleanup.enter_context(data.use_sampler(sampler))
        self._run = _Run(trainer, data, sampler)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run is not None and self.state_key not in checkpoint.get("callbacks", {}):
            raise InputError(
                f"The checkpoint {trainer.ckpt_path} was trained without privacy, so no budget would cover its "
                "weights. Start a new run. If it was trained on other rows, give its adapter as model.adapter."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        checks.require_private_module(pl_module)
        rows = run.data.rows("train")
        run.gradients = PrivateGradients(trainer, rows, self._max_grad_norm, self._loss_fn)
        replace_training_step(self._cleanup, pl_module, self._add_batch)
        if find_callback(trainer, ClientCallback) is None:
            steps = trainer.estimated_stepping_batches - trainer.global_step
            if not 0 <= steps < math.inf:
                raise InputError("The noise depends on the run's length; set trainer.max_epochs or trainer.max_steps.")
            run.mechanism = self._plan(run, _ALL_ROWS, len(rows), max(int(steps), 1), distributed_context(trainer))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        run = self._run
        if run is None or run.gradients is None or (mechanism := run.mechanism) is None:
            return
        run.gradients.finish_update(mechanism.update.noise_multiplier, mechanism.expected_rows, mechanism.ranks)
        self.ledgers[mechanism.owner] = self.ledgers[mechanism.owner].after(mechanism.update)
        pl_module.log("train/learning_rate", optimizer.param_groups[0]["lr"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is None or (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        if find_callback(trainer, ClientCallback) is None:
            interval = max(logging_interval(trainer), math.ceil(trainer.estimated_stepping_batches / _POINTS_ON_CURVE))
            if trainer.global_step % interval == 0:
                self._log(trainer)
        elif trainer.is_last_batch:
            self._share_ledgers(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._log(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run is not None:
            self._tell_module(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None or self._run.gradients is None:
            return
        self._log(trainer)
        if non_finite := sum(distributed_context(trainer).all_gather_object(self._run.gradients.non_finite)):
            warn(f"Left out {counted(non_finite, 'gradient')} of single rows, for not being finite.")
        if trainer.is_global_zero:
            spent = self.spent
            print_paragraph(f"The training has spent epsilon {spent['epsilon']:.3f} at delta {spent['delta']:.3g}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._release()

    def state_dict(self) -> dict[str, Any]:
        return ledgers_as_json(self.ledgers)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.ledgers = ledgers_from_json(state_dict)

    def _add_batch(self, batch_index: int) -> None:
        """Take the place of the module's training step, and add the batch's rows to the update."""
        run = self._run
        if run is None or run.gradients is None:
            return
        trainer = run.trainer
        if (clients := find_callback(trainer, ClientCallback)) is not None:
            self._follow_turn(run, clients.turn(batch_index))
        if run.planned_epoch != trainer.current_epoch:
            run.planned_epoch = trainer.current_epoch
            run.batches = run.data.plan(trainer.current_epoch)[trainer.global_rank]
        run.gradients.add_rows(run.batches[batch_index])

    def _follow_turn(self, run: _Run, turn: Turn | None) -> None:
        """Plan the noise when a federated client starts a round. After a process's last client, there is no turn."""
        if turn is None:
            run.mechanism = None
        elif turn.is_starting:
            ranks = distributed_context(run.trainer) if turn.spans_processes else SINGLE_PROCESS
            steps = turn.epochs_left * run.sampler.updates_per_epoch(turn.client.rows, ranks.world_size)
            run.mechanism = self._plan(run, turn.client.name, turn.client.rows, steps, ranks)

    def _plan(self, run: _Run, owner: str, rows: int, steps: int, ranks: DistributedContext) -> _Mechanism:
        """Return the mechanism with which ``steps`` more updates on an owner's ``rows`` use up its budget."""
        if any((other == _ALL_ROWS) != (owner == _ALL_ROWS) for other in self.ledgers):
            raise InputError(
                "The privacy that is spent already cannot be added up with this run's, because only one of the two is "
                "federated. Resume the run with its own config.yaml."
            )
        delta = self._delta or default_delta(rows)
        if delta * rows >= 1:
            raise InputError(
                f"privacy.delta is {delta:g}, which would allow one of the {rows:,} rows to be published whole. Give "
                f"a value well below {1 / rows:.2g}, or unset it."
            )
        ledger = replace(self.ledgers.get(owner, Ledger(delta)), delta=delta)
        self.ledgers[owner] = ledger
        sample_rate = 1 / run.sampler.updates_per_epoch(rows, ranks.world_size)
        noise_multiplier = choose_noise_multiplier(ledger, sample_rate, steps, self._epsilon)
        return _Mechanism(owner, Updates(noise_multiplier, sample_rate, 1), sample_rate * rows, ranks)

    def _share_ledgers(self, trainer: Trainer) -> None:
        """Give every process each client's longest ledger, since another process may train it in the next round."""
        gathered = distributed_context(trainer).all_gather_object(self.ledgers)
        entries = [entry for ledgers in gathered for entry in ledgers.items()]
        self.ledgers = dict(sorted(entries, key=lambda entry: entry[1].steps))

    def _tell_module(self, module: LightningModule) -> None:
        """Have one of this package's modules record what has been spent with the weights that it saves."""
        if isinstance(module, TransformersModule):
            module.privacy = self.spent

    def _log(self, trainer: Trainer) -> None:
        self._tell_module(trainer.lightning_module)
        spent = self.spent
        trainer.callback_metrics["privacy/epsilon"] = torch.tensor(spent["epsilon"], dtype=torch.float64)
        if is_dry_run(trainer):
            return
        path = run_folder(trainer) / LEDGER_FILE
        if trainer.is_global_zero:
            write_ledgers(path, self.ledgers)
            for logger in trainer.loggers:
                logger.log_metrics({"privacy/epsilon": spent["epsilon"]}, trainer.global_step)

    def _release(self) -> None:
        self._cleanup.close()
        self._run = None
