"""Assembling the objects that a federated ``fit`` works with, once its module, optimizers and checkpoint are loaded.

In each round, every *client* trains the adapter on its own rows, and the *aggregator* combines their uploads into the
*global* model. The *partition* says which rows each client has. A client's *contribution*, or gain, estimates by how
much its update lowers the loss of *trusted* rows, which the user knows to be right.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.round_schedule import RoundSchedule, ValidationMetrics
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.federated.checks import require_resumable, require_same_base, require_same_run
from lightning_lora.callbacks.federated.contributions import first_order_gains
from lightning_lora.callbacks.federated.evaluation import ClientEvaluator
from lightning_lora.callbacks.federated.exchange import UploadExchange
from lightning_lora.callbacks.federated.local_training import LocalTraining
from lightning_lora.callbacks.federated.options import EvaluationOptions, TrainingOptions
from lightning_lora.callbacks.federated.outputs import BEST_CHECKPOINT, FederatedOutputs
from lightning_lora.callbacks.federated.sampler import ClientSampler
from lightning_lora.core.rows import DATA_SAMPLE, Rows
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.registry import aggregator_name
from lightning_lora.federated.round_state import BestRound, RoundState
from lightning_lora.federated.server import cluster_memberships, restore_server, set_up_aggregator
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.modules.base import RowLossModule
from lightning_lora.runtime.run_folder import back_up_on_rank_zero
from lightning_lora.training.monitoring import find_monitor


@dataclass(frozen=True, kw_only=True)
class Components:
    """The objects that the hooks of ``FederatedRounds`` call.

    Attributes:
        identity: The aggregator's name and the partition's fingerprint, which a resumed run has to match.
        samples: Small samples of the base model's weights and of the training rows, by which they are recognised.
        training_changes: The changes that last while the clients train. Closing this stack removes any low-rank
            corrections of the base weights from the module, and lets DDP average gradients again.
    """

    schedule: RoundSchedule
    sampler: ClientSampler
    state: RoundState
    local: LocalTraining
    exchange: UploadExchange
    evaluator: ClientEvaluator
    validation: ValidationMetrics
    outputs: FederatedOutputs
    identity: dict[str, str]
    samples: dict[str, str | None]
    training_changes: ExitStack
    aggregator: Aggregator
    evaluation: EvaluationOptions

    def is_evaluated(self, trainer: Trainer) -> bool:
        """Return whether the models are evaluated in the current round."""
        is_due = (trainer.current_epoch + 1) % self.evaluation.every_n_rounds == 0
        return is_due or self.sampler.is_last_round(trainer.current_epoch)

    def record_round(self, trainer: Trainer, validation: Mapping[str, float]) -> None:
        """Record the round that has been aggregated, with the global model's ``validation`` metrics."""
        metrics = self.state.finish_round(validation, self.sampler.load_partition())
        trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in metrics.items()})
        if self.is_evaluated(trainer):
            self._update_best_round(trainer, {**metrics, **validation})
        self.outputs.save_rounds(self.state, cluster_memberships(self.aggregator))

    def _update_best_round(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        best = self.state.best
        # Once conflicting clients have split, the Trainer's validation measures a mean of models that disagree.
        if metrics.get("federated/clusters", 1) > 1 and not best.is_required:
            metrics = {name: value for name, value in metrics.items() if name.startswith("personalised/")}
            best.server_arrays = None
        # No training goes on from the best round's copy, so it needs no drifts.
        arrays = {name: array for name, array in self.aggregator.state.items() if not name.startswith("drift/")}
        best.update(metrics, len(self.state.rounds), trainer.global_step, self.outputs.folder / BEST_CHECKPOINT, arrays)


def build_components(
    trainer: Trainer,
    cleanup: ExitStack,
    *,
    schedule: RoundSchedule,
    sampler: ClientSampler,
    aggregator: Aggregator,
    training: TrainingOptions,
    evaluation: EvaluationOptions,
    saved: Mapping[str, Any] | None,
) -> Components:
    """Set up the aggregator, restore the ``saved`` state if there is one, and load the global model into the module.

    All ranks must call this. Closing ``cleanup`` undoes the changes to the module.
    """
    if getattr(trainer.model, "static_graph", False):
        raise InputError("DDP's static_graph is set, but federated clients do not share their gradients. Unset it.")
    module = trainer.lightning_module
    data = sampler.data
    training_changes = cleanup.enter_context(ExitStack())
    view = LoRAView(module)
    training_changes.callback(view.release)

    partition = sampler.load_partition()
    sizes = dict(zip(partition.names, partition.sizes, strict=True))
    set_up_aggregator(aggregator, sizes, view, training.client_ranks, data.seed)
    identity = {"aggregator": aggregator_name(aggregator), "partition_fingerprint": partition.fingerprint}
    samples = identity_samples(module, data.rows("train"))
    outputs = FederatedOutputs(trainer, partition, {**identity, **samples})

    state = RoundState(_best_round(trainer, evaluation))
    if saved is not None:
        require_resumable(saved)
        require_same_base(saved, module)
        require_same_run(saved, aggregator, identity, samples[DATA_SAMPLE])
        restore_server(aggregator, saved["server"], view.read())
        state.load_state_dict(saved)
    elif trainer.ckpt_path is not None:
        raise InputError(f"The checkpoint {trainer.ckpt_path} is not federated. Name its adapter in model.adapter.")

    runner = LightningRunner(trainer, evaluation.loss_fn, on_this_rank_only=True)
    evaluator = ClientEvaluator(runner, view, data, partition, has_loss_fn=evaluation.loss_fn is not None)
    trusted = _trusted_rows(runner, data, evaluation) if trainer.is_global_zero else None
    trial_rows = trusted or data.splits.get("validation")
    if trial_rows is not None:
        # A faulty loss_fn fails now, and not after the first round.
        evaluator.metric_sums(trial_rows, trial_rows.ids[:1])
    gains = partial(first_order_gains, runner, view, trusted, data.seed) if trusted else None
    exchange = UploadExchange(trainer, aggregator, outputs.folder.parent, gains)
    training_changes.callback(exchange.clear)

    local = LocalTraining(trainer, view, aggregator, training)
    training_changes.callback(local.end_padding_batch)
    if isinstance(module, RowLossModule):
        cleanup.enter_context(module.use_update_policy(local))
    no_sync = getattr(trainer.model, "no_sync", None)
    if no_sync is not None:  # DDP must not average the gradients of different clients.
        training_changes.enter_context(no_sync())
    local.load_global_model()

    if saved is None:
        back_up_on_rank_zero(trainer, outputs.folder)
    outputs.save_partition()
    return Components(
        schedule=schedule,
        sampler=sampler,
        state=state,
        local=local,
        exchange=exchange,
        evaluator=evaluator,
        validation=ValidationMetrics(),
        outputs=outputs,
        identity=identity,
        samples=samples,
        training_changes=training_changes,
        aggregator=aggregator,
        evaluation=evaluation,
    )


def _best_round(trainer: Trainer, options: EvaluationOptions) -> BestRound:
    """Return the tracker of the best round, by ``federated.monitor`` or else by the Trainer's monitored metric."""
    if options.monitor:
        return BestRound(options.monitor, options.mode, is_required=True)
    monitor = find_monitor(trainer)
    if monitor is not None:
        return BestRound(monitor.metric, monitor.mode)
    return BestRound(mode=options.mode)


def _trusted_rows(runner: LightningRunner, data: RowDataModule, options: EvaluationOptions) -> Rows | None:
    """Return the rows on which contributions are measured. Validation rows that belong to clients do not count."""
    if not options.contribution:
        return None
    if options.trusted is not None:
        return runner.answered_rows(options.trusted, "federated.trusted")
    return None if "validation" in data.per_process_splits else data.splits.get("validation")
