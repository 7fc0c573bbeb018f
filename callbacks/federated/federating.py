"""The course of a ``fit`` with ``FederatedRounds``. An epoch is a round."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lora.callbacks.common.round_schedule import Rounds, ValidationWatch, seed_all
from lightning_lora.callbacks.common.runner import LossFunction
from lightning_lora.callbacks.federated.best import BestRound
from lightning_lora.callbacks.federated.clients import Clients, Partitioning
from lightning_lora.callbacks.federated.evaluation import ClientEvaluator
from lightning_lora.callbacks.federated.export import export, peft_model, require_same_base
from lightning_lora.callbacks.federated.local_training import ClientSchedule, LocalSettings, LocalTraining
from lightning_lora.callbacks.federated.outputs import BEST, FOLDER, LAST, VERSION, FederationRecord, require_readable
from lightning_lora.callbacks.federated.serving import (
    Outcome,
    described_clients,
    model_of,
    restore_server,
    serve,
    server_state,
)
from lightning_lora.core.files import back_up_existing
from lightning_lora.core.rows import DATA_SAMPLE, Rows, is_same_content
from lightning_lora.datamodules.batching.plans import Plan
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Client, Upload
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.measures import Sums, metrics_of, pooled
from lightning_lora.federated.partition import participants
from lightning_lora.federated.registry import name_of
from lightning_lora.federated.upload_buffer import UploadBuffer
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.models.modes import evaluating
from lightning_lora.modules.base import RowLossModule
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, save_checkpoint, save_metrics
from lightning_lora.training.best_weights import Best
from lightning_lora.training.checkpoint import CORRECTIONS, WITHIN_ROUND
from lightning_lora.training.monitoring import find_monitor
from lightning_lora.training.update_policy import UpdatePolicy


@dataclass(frozen=True)
class Settings:
    rounds: int
    partitioning: Partitioning
    local: LocalSettings
    sample_rate: float
    client_ranks: Sequence[int] | None
    evaluate_every_n_rounds: int
    monitor: str | None
    mode: str | None
    trusted: Any
    contribution: bool
    loss_fn: LossFunction | None


class Federating(EpochSampler, UpdatePolicy):
    """All ranks must make the same calls.

    Attributes:
        saved: A checkpoint's state.
    """

    is_local = True

    def adjust_gradients(self) -> None:
        self._local.adjust_gradients()

    def __init__(self, trainer: Trainer, data: RowDataModule, aggregator: Aggregator, settings: Settings) -> None:
        self._trainer, self._data, self._aggregator, self._settings = trainer, data, aggregator, settings
        self._ranks, self._module = distributed_context(trainer), trainer.lightning_module
        self._rounds = Rounds(trainer, "federated", settings.rounds, 1, is_strict=True)
        self._rounds.set(trainer, "check_val_every_n_epoch", settings.evaluate_every_n_rounds)
        self._rounds.hold(data.use_sampler(self))
        if isinstance(self._module, RowLossModule):
            self._rounds.hold(self._module.use_update_policy(self))
        self.saved: Mapping[str, Any] | None = None
        self._validation, self._batch, self._has_client = ValidationWatch(trainer), ExitStack(), False
        self._turns: dict[int, ClientSchedule] = {}
        self._uploads: dict[int, Arrays] = {}
        self._local_sums: dict[int, Sums] = {}
        self._outcome: Outcome | None = None
        of_trainer = None if settings.monitor else find_monitor(trainer)
        self._best = BestRound(*of_trainer or (settings.monitor, settings.mode), is_required=bool(settings.monitor))
        self._is_between_rounds, self._is_idle, self._is_settled, self._held = True, False, False, ExitStack()

    def start(self) -> None:
        trainer, aggregator, self._view = self._trainer, self._aggregator, LoRAView(self._module)
        self._held.callback(self._view.release)
        described = described_clients(self._clients, self._view, self._settings.client_ranks, aggregator.shares_scale)
        aggregator.setup(self._view.read(), *described, self._data.seed)
        self._record = FederationRecord(trainer, self._clients, self._identity | self._samples)
        if self.saved is not None:
            self._restore(self.saved)
        elif trainer.ckpt_path is not None:
            raise InputError(f"The checkpoint {trainer.ckpt_path} is not federated. Name its adapter in model.adapter.")
        self._local = LocalTraining(trainer, self._view, aggregator, self._settings.local)
        self._shelf = UploadBuffer(self._record.folder.parent)
        self._held.callback(self._shelf.clear)
        self._trusted = self._trusted_rows()
        if (probe := self._trusted or self._data.splits.get("validation")) is not None:
            self._measuring.sums(probe, probe.ids[:1])  # A bad loss_fn shows now.
        if (no_sync := getattr(trainer.model, "no_sync", None)) is not None:
            self._held.enter_context(no_sync())
        self._load(aggregator.everyone)
        if self.saved is None:
            back_up_on_rank_zero(trainer, self._record.folder)
        self._record.save_partition()

    def start_round(self) -> None:
        trainer, self._is_between_rounds = self._trainer, False
        trainer.strategy.lr_scheduler_configs = []  # The rates follow each client's own steps.
        if trainer.current_epoch + 1 == self._settings.rounds:
            self._rounds.set(trainer, "check_val_every_n_epoch", 1)
        self._seed_for(0)

    def start_batch(self, index: int) -> None:
        round_ = self._trainer.current_epoch
        place, self._is_idle = self._turns[round_].place(index), not self._turns[round_].batches[index]
        if place is not None:
            if place.position == 0:
                self._local.begin(self._aggregator.clients[place.client], round_)
                self._has_client = True
            self._local.set_rate(place, round_)
        for layer in self._module.modules() if self._is_idle else ():  # A foreign idle batch has a real row.
            if getattr(layer, "track_running_stats", False):
                self._batch.enter_context(evaluating(layer))

    def before_backward(self, loss: Tensor) -> None:
        if self._is_idle:
            loss.register_hook(lambda gradient: 0 * gradient)

    def before_step(self) -> None:
        if not isinstance(self._module, RowLossModule):
            self._local.adjust_gradients()

    def end_batch(self, index: int) -> None:
        aggregator, place = self._aggregator, self._turns[self._trainer.current_epoch].place(index)
        self._batch.close()
        if place is not None and place.position + 1 == place.length:
            client = aggregator.clients[place.client]
            sent = aggregator.upload(client, aggregator.sliced(self._view.read(), client))
            self._uploads[place.client] = self._shelf.put(sent)
            if self._is_measured:
                self._local_sums |= self._sums(place.client)
        self._seed_for(index + 1)
        if self._trainer.is_last_batch:  # The end of the epoch is too late: validation comes before it.
            self._aggregate()

    def start_validation(self) -> None:
        self._load_global()
        self._rounds.pause_early_stopping(False)
        self._validation.start()

    def end_validation(self) -> None:
        """A checkpoint that is saved now has the round's figures, and can be resumed."""
        self._close_round(self._validation.metrics())

    def end_round(self) -> None:
        self._load_global()
        self._close_round({})
        self._rounds.pause_early_stopping(not self._is_measured)
        if self._is_between_rounds:
            is_best = self._best.is_round(len(self._record.rounds))
            for name in [BEST] * is_best + [LAST]:
                save_checkpoint(self._trainer, self._record.folder / name)
        if self._best.fault is not None:  # Only now, so that the round is not lost.
            raise self._best.fault

    def end_training(self) -> None:
        """The module becomes the global model, as an ordinary peft one: of the best round, if a metric is monitored."""
        trainer, aggregator, done = self._trainer, self._aggregator, len(self._record.rounds)
        if self._best.server is not None:
            self._return_to_best(self._best.server, self._best.found or {})
        elif not self._is_between_rounds and trainer.is_global_zero:
            message = f"Training was stopped within round {done + 1}. The model is that of the {done} before it."
            warnings.warn(message, InputWarning, stacklevel=1)
        self._held.close()
        if isinstance(self._module, TransformersModule):
            self._module.load_lora_state(*model_of(aggregator, None, None))
        else:
            self._view.merge_corrections(*model_of(aggregator, None, None))
        self._is_settled = True
        if trainer.is_global_zero and peft_model(self._module) is not None:
            clusters = getattr(aggregator, "clusters", 1)
            models: dict[str, int | None] = {f"cluster_{k}": k for k in range(clusters if clusters > 1 else 0)}
            for name, cluster in (
                models | ({} if isinstance(self._module, TransformersModule) else {"global": None})
            ).items():
                back_up_existing(self._record.folder / name)
                export(self._module, *model_of(aggregator, None, cluster), self._record.folder / name)
        save_metrics(trainer)

    def notes_on_weights(self) -> dict[str, Any]:
        """For a checkpoint: how the module's own weights fall short of the global model."""
        if self._has_client:
            return {WITHIN_ROUND: True}
        model = {} if self._is_settled else self._aggregator.model(self._aggregator.everyone)
        corrections = {name: array for name, array in model.items() if name.endswith(("/left", "/right"))}
        return {CORRECTIONS: corrections} if corrections else {}

    def summary(self) -> str:
        return self._record.summary(self._best.found) if self._record.rounds else ""

    def close(self) -> None:
        self._held.close()
        self._rounds.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "identity": self._identity,
            **self._samples,
            "is_between_rounds": self._is_between_rounds,
            "server": server_state(self._aggregator),
            "rounds": list(self._record.rounds),
            "lines": list(self._record.lines),
            "best": self._best.found,
            "best_server": self._best.server,
        }

    @cached_property
    def _measuring(self) -> ClientEvaluator:
        return ClientEvaluator(self._trainer, self._settings.loss_fn)

    @cached_property
    def _clients(self) -> Clients:
        """Not before a checkpoint has given the datamodule its seed."""
        return self._settings.partitioning.clients(self._data, self._ranks)

    @cached_property
    def _samples(self) -> dict[str, str | None]:
        """What identifies the base and the rows. It is taken before any aggregator can freeze a part of the adapter."""
        return identity_samples(self._module, self._data.rows("train"))

    @property
    def _identity(self) -> dict[str, Any]:
        return {"aggregator": name_of(self._aggregator), "partition_fingerprint": self._clients.fingerprint}

    @property
    def _is_measured(self) -> bool:
        number = self._trainer.current_epoch + 1
        return number % self._settings.evaluate_every_n_rounds == 0 or number == self._settings.rounds

    def _owners(self, round_: int) -> dict[int, int]:
        drawn = participants(len(self._clients.names), self._settings.sample_rate, self._data.seed, round_)
        return self._clients.owners(drawn, self._ranks.world_size)

    def plan(self, epoch: int) -> Plan:
        round_ = epoch
        if round_ not in self._turns:
            window, local = self._trainer.accumulate_grad_batches, self._settings.local
            own = (index for index, owner in self._owners(round_).items() if owner == self._ranks.rank)
            batches = {i: local.batches(self._data, self._clients.train[i], i, round_, window) for i in own}
            self._turns = {
                round_: ClientSchedule(batches, max(self._ranks.all_gather_object(sum(map(len, batches.values())))))
            }
        return [
            self._turns[round_].batches if rank == self._ranks.rank else [] for rank in range(self._ranks.world_size)
        ]

    def _restore(self, saved: Mapping[str, Any]) -> None:
        require_readable(saved)
        if not saved["is_between_rounds"]:
            raise InputError(f"The checkpoint is from within a round, with one client's weights. Give {FOLDER}/{LAST}.")
        if len(saved["rounds"]) >= self._settings.rounds:
            raise InputError(
                f"The checkpoint has {len(saved['rounds'])} rounds behind it. Raise federated.rounds, or export it."
            )
        require_same_base(saved, self._module)
        ours, theirs = server_state(self._aggregator), saved["server"]
        kinds = (
            {name: array.shape for name, array in s["arrays"].items() if name == "memberships"} for s in (ours, theirs)
        )
        is_same = saved["identity"] == self._identity and is_same_content(
            saved.get(DATA_SAMPLE), self._samples[DATA_SAMPLE]
        )
        if not is_same or theirs["clients"] != ours["clients"] or next(kinds) != next(kinds):
            raise InputError(
                f"The checkpoint has {saved['identity']['aggregator']} with {len(theirs['clients']) - 1} clients, "
                "and this run has another aggregator, or other clients, clusters or rows. Give its run's config.yaml."
            )
        restore_server(self._aggregator, theirs, self._view.read())
        self._record.rounds, self._record.lines = list(saved["rounds"]), list(saved["lines"])
        self._best.found = saved["best"]
        if saved.get("best_server") and saved["best"]["monitor"] == self._best.monitor:
            self._best.server = {name: array.cpu() for name, array in saved["best_server"].items()}

    def _return_to_best(self, server: Arrays, best: Mapping[str, Any]) -> None:
        self._aggregator.state, figures = dict(server), self._record.rounds[best["round"] - 1]
        metrics = self._trainer.callback_metrics
        for name in metrics:
            if (value := figures.get(re.sub("^val[/_]", "global/", name))) is not None:
                metrics[name] = torch.tensor(float(value))
        if isinstance(self._module, TransformersModule):
            self._module.record_best(Best(best["monitor"], best["score"], best["step"], best["round"]))

    def _trusted_rows(self) -> Rows | None:
        """Only the first process has them."""
        given = self._settings.trusted
        if not self._settings.contribution or not self._trainer.is_global_zero:
            return None
        if given is not None:
            return self._measuring.runner.answered_rows(given, "federated.trusted")
        return None if "validation" in self._data.per_process_splits else self._data.splits.get("validation")

    def _load(self, client: Client) -> None:
        self._view.write(self._aggregator.model(client), client.scales)

    def _load_global(self) -> None:
        """Also where a round is cut short, so that no client's weights pass for the model."""
        if self._has_client:
            self._load(self._aggregator.everyone)
        self._has_client = False

    def _seed_for(self, batch: int) -> None:
        """Each client has a random state of its own, from before its first batch is collated."""
        round_ = self._trainer.current_epoch
        if (place := self._turns[round_].place(batch)) is not None and place.position == 0:
            seed_all(self._data.seed, round_, place.client)

    def _sums(self, index: int) -> dict[int, Sums]:
        ids = self._clients.validation.get(index)
        return {index: self._measuring.sums(self._data.splits["validation"], ids)} if ids else {}

    def _gains(self, model: Arrays, updates: Sequence[Arrays]) -> list[float]:
        self._view.write(model, self._view.scales)
        return self._measuring.gains(self._view, self._trusted, updates, self._data.seed) if self._trusted else []

    def _aggregate(self) -> None:
        trainer, aggregator, round_ = self._trainer, self._aggregator, self._trainer.current_epoch
        uploads, outcome = [], None
        for index, owner in self._owners(round_).items():
            arrays = self._uploads.pop(index, {})
            arrays = trainer.strategy.broadcast(dict(arrays), owner) if owner else arrays
            if trainer.is_global_zero:
                uploads.append(Upload(aggregator.clients[index], self._shelf.put(arrays) if owner else arrays))
        if trainer.is_global_zero:
            outcome = serve(aggregator, uploads, round_, self._shelf, self._gains if self._trusted else None)
            for index, fault in ((index, own["rejected"]) for index, own in outcome.clients.items() if own["rejected"]):
                message = f"Round {round_ + 1} went on without client {self._clients.names[index]}'s upload: {fault}."
                warnings.warn(message, InputWarning, stacklevel=1)
        aggregator.state, (overall, clients) = trainer.strategy.broadcast((aggregator.state, outcome or ({}, {})))
        del uploads
        self._shelf.clear()
        self._outcome = Outcome({f"federated/{name}": value for name, value in overall.items()}, clients)
        if self._is_measured:
            self._measure(self._outcome)
        self._has_client = True
        self._load_global()

    def _measure(self, outcome: Outcome) -> None:
        local = {index: sums for index, sums in self._local_sums.items() if not outcome.clients[index]["rejected"]}
        kinds: dict[str, dict[int, Sums]] = {"local": local, "personalised": {}, "global": {}}
        owners, self._local_sums = self._clients.owners(range(len(self._clients.names)), self._ranks.world_size), {}
        own = [i for i, owner in owners.items() if owner == self._ranks.rank and self._clients.validation.get(i)]
        for index in own:
            self._load(self._aggregator.clients[index])
            kinds["personalised"] |= self._sums(index)
        if "validation" in self._data.per_process_splits:  # Otherwise the Trainer validates the global model.
            self._load(self._aggregator.everyone)
            kinds["global"] = {index: self._sums(index)[index] for index in own}
        for kind, parts in kinds.items():
            sums = {index: found for part in self._ranks.all_gather_object(parts) for index, found in part.items()}
            metrics = {index: metrics_of(found) for index, found in sums.items()}
            outcome.overall.update({f"{kind}/{name}": value for name, value in pooled(sums, metrics).items()})
            for index, found in metrics.items():
                outcome.clients.setdefault(index, {}).update({f"{kind}/{name}": v for name, v in found.items()})

    def _close_round(self, validation: Mapping[str, float]) -> None:
        if self._outcome is None:
            return
        (overall, clients), self._outcome, self._is_between_rounds = self._outcome, None, True
        overall |= {f"global/{re.sub('^val[/_]', '', name)}": value for name, value in validation.items()}
        self._record.add(overall, clients)
        if self._is_measured:
            position = len(self._record.rounds), self._trainer.global_step
            self._best.note({**overall, **validation}, *position, self._record.folder / BEST, self._aggregator.state)
        memberships = self._aggregator.state.get("memberships")
        self._record.save(
            self._best.found, memberships if memberships is not None and memberships.shape[1] > 1 else None
        )
