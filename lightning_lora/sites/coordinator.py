"""The coordinator's ``fit``: federated rounds in which the sites do all the training.

Each epoch has one idle batch, after which the round's updates are fetched. Validation, checkpoints, resuming and the
run's files are thereby those of a simulated run.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_lora.callbacks.common.steps import replace_training_step
from lightning_lora.callbacks.federated.components import Components
from lightning_lora.callbacks.federated.evaluation import add_metrics
from lightning_lora.callbacks.federated.rounds import FederatedRounds
from lightning_lora.callbacks.federated.sampler import ClientSampler, ClientSchedule, PlannedRound
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import warn
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.clients import ClientPartition
from lightning_lora.federated.metrics import MetricSums
from lightning_lora.federated.partition import sample_participants
from lightning_lora.federated.round_state import RoundMetrics
from lightning_lora.federated.server import cluster_memberships, set_client_rows
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.console import print_safely
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.runtime.signals import raise_if_interrupted
from lightning_lora.sites.agreement import describe
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.metric_sums import unpack_sums
from lightning_lora.sites.network import Failure, Network, TimeLimit
from lightning_lora.sites.payloads import Payload, Request, UnusableError, under
from lightning_lora.sites.roster import Roster, checked
from lightning_lora.sites.secure import require_summable
from lightning_lora.sites.updates import Outcome, UpdateCollector

_SECONDS_TO_RECONNECT = 60
"""How long a restarted coordinator waits for all sites, once it has enough. They try again every 20 seconds or less."""
_HOW_TO_SEND = "If it lacks that, start its join, and this command again."
_METRICS_IN_PROGRESS = ("global/loss", "global/accuracy", "privacy/epsilon")


class CoordinatedRounds(FederatedRounds):
    """``FederatedRounds`` whose clients are sites. Call :meth:`connect` before ``fit``."""

    @property
    def state_key(self) -> str:
        return FederatedRounds.__qualname__  # Its checkpoints can then be exported like a simulated run's.

    def connect(self, federation: Federation, network: Network) -> None:
        """Name the sites, and say how to reach them."""
        self._federation = federation
        self._network = network
        self._partition = ClientPartition(
            names=list(federation.sites),
            sizes=[0] * len(federation.sites),  # A site's size is known once it has joined.
            train={},
            validation={},
            fingerprint=fingerprint(*federation.sites),
            is_private=True,
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        federation = self._federation
        if federation.secure_aggregation:
            require_summable(self.aggregator, bool(self.training.client_ranks))
        patience = federation.round_timeout
        needed = federation.min_sites
        if self._resumed_state is not None:
            patience = _SECONDS_TO_RECONNECT
            if len(self._resumed_state["rounds"]) >= self.training.rounds:
                needed = 0
        description = describe(cast(TransformersModule, pl_module), self.aggregator, self.training)
        limit = TimeLimit(federation.round_timeout, lambda: raise_if_interrupted(trainer))
        self._roster = Roster(self._network, description, limit)
        self._roster.wait_for(federation.sites, needed, patience)
        self._partition.sizes[:] = [self._roster.rows.get(site, 0) for site in federation.sites]
        super().on_fit_start(trainer, pl_module)
        replace_training_step(self._cleanup, pl_module, lambda _batch_index: None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._run is not None:
            last = self._run.state.rounds[-1]
            values = "".join(f", {name} {last[name]:.4g}" for name in _METRICS_IN_PROGRESS if name in last)
            sites = counted(last["federated/sites"], "site")
            seconds = last["federated/seconds"]
            print_safely(f"Round {last['round']} of {self.training.rounds}: {sites}, {seconds:.0f} seconds{values}.")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Send each site its final model. This waits until now, so that the coordinator's own is saved first."""
        if self._run is not None:  # No round was left, so Lightning has not called the hooks that end a training.
            self._run.outputs.save_rounds(self._run.state, cluster_memberships(self.aggregator))
            self.on_train_end(trainer, pl_module)
            cast(TransformersModule, pl_module).export(run_folder(trainer) / "adapter")
        aggregator = self.aggregator
        sites = self._roster.wait_for(self._federation.sites, needed=0)
        clients = [client for client in aggregator.clients if client.name in sites]
        payloads = ((client.name, Payload({}, under("model", aggregator.model(client)))) for client in clients)
        replies = dict(self._roster.ask(Request.FINISH, payloads))
        for site in self._federation.sites:
            if isinstance(reply := replies.get(site, Failure("it is not connected")), Failure):
                warn(f"Site {site} did not get the final model, because {reply.reason}. {_HOW_TO_SEND}")

    def _require_rounds_left(self, saved: Mapping[str, Any]) -> None:
        """Accept a run whose rounds have all finished, since its final model may not have been saved and sent."""

    def _make_sampler(self, trainer: Trainer, data: RowDataModule) -> ClientSampler:
        data.splits["train"] = _NoRows()
        return _IdleSampler(trainer, data, lambda: self._partition, self.training)

    def _aggregate_round(self, trainer: Trainer, run: Components) -> RoundMetrics:
        started = time.monotonic()
        self._network.traffic.clear()
        round_ = trainer.current_epoch
        names = self._partition.names
        drawn = sample_participants(len(names), self.training.sample_rate, self.aggregator.seed, round_)
        min_sites = self._federation.min_sites
        collector = UpdateCollector(self._roster, self.aggregator, round_, [names[i] for i in drawn], min_sites)
        settings = cast(TransformersModule, trainer.lightning_module).data_settings
        outcome = collector.outcome
        if self._federation.secure_aggregation:
            mean = collector.collect_securely()
            self._update_sizes()
            self.aggregator.aggregate([mean], round_)
            metrics = RoundMetrics({}, {names.index(site): {"rejected": None} for site in outcome.senders})
        else:
            collector.collect(run.exchange.submit, settings, run.is_evaluated(trainer))
            self._update_sizes()
            metrics = run.exchange.aggregate(dict.fromkeys(sorted(map(names.index, outcome.senders)), 0))

        if run.is_evaluated(trainer):
            needs_global = "validation" not in run.sampler.data.splits
            sums = {"local": outcome.local_sums, **self._evaluate(outcome, settings, needs_global)}
            for model, by_site in sums.items():
                add_metrics(metrics, model, {names.index(site): own for site, own in by_site.items()})
        self._add_site_metrics(metrics, outcome)
        metrics.overall["federated/seconds"] = time.monotonic() - started
        return metrics

    def _update_sizes(self) -> None:
        """Weight each site by the number of rows that it has last reported."""
        set_client_rows(self.aggregator, self._roster.rows)
        self._partition.sizes[:] = [client.rows for client in self.aggregator.clients]

    def _evaluate(
        self, outcome: Outcome, settings: DataSettings, needs_global: bool
    ) -> dict[str, dict[str, MetricSums]]:
        """Return the metric sums of the personalised and perhaps the global model, by model and by site."""
        aggregator = self.aggregator
        # A site that has failed in this round may still be busy with it.
        sites = (self._roster.validating & self._network.online().keys()) - outcome.failures.keys()
        global_model = aggregator.model(aggregator.everyone)
        payloads = {}
        for client in aggregator.clients:
            if client.name in sites:
                model = aggregator.model(client)
                arrays = under("personalised", model)
                if needs_global and not _are_equal(model, global_model):
                    arrays |= under("global", global_model)
                payloads[client.name] = Payload({}, arrays)

        sums: dict[str, dict[str, MetricSums]] = {"personalised": {}, "global": {}}
        for site, reply in self._roster.ask(Request.EVALUATE, payloads.items()):
            try:
                personalised = unpack_sums(checked(reply).group("personalised"), settings)
                is_different = bool(payloads[site].group("global"))
                global_sums = unpack_sums(checked(reply).group("global"), settings) if is_different else personalised
            except UnusableError as error:
                warn(f"The round's metrics leave out site {site}, because {error}.")
                continue
            sums["personalised"][site] = personalised
            if needs_global:
                sums["global"][site] = global_sums
        return sums

    def _add_site_metrics(self, metrics: RoundMetrics, outcome: Outcome) -> None:
        """Add what only real sites have: their failures, their epsilons, and the bytes that really travelled."""
        index_of = self._partition.names.index
        traffic = self._network.traffic
        for site, own in traffic.items():
            line = metrics.clients.setdefault(index_of(site), {})
            line.update(vars(own), rejected=outcome.failures.get(site), is_counted=site in outcome.senders)
        for site, epsilon in outcome.epsilons.items():
            metrics.clients[index_of(site)]["privacy/epsilon"] = epsilon
        overall = metrics.overall
        overall["federated/bytes_up"] = sum(own.bytes_up for own in traffic.values())
        overall["federated/bytes_down"] = sum(own.bytes_down for own in traffic.values())
        overall["federated/rejected"] = len(outcome.failures)
        overall["federated/sites"] = len(outcome.senders)
        earlier_lines = self._run.state.client_lines if self._run else []
        counted_lines = [line for line in earlier_lines if line.get("is_counted")]
        epsilons = [line.get("privacy/epsilon") for line in counted_lines] + list(
            map(outcome.epsilons.get, outcome.senders)
        )
        known = [epsilon for epsilon in epsilons if epsilon is not None]
        if len(known) == len(epsilons):  # One update without privacy would make the figure false.
            overall["privacy/epsilon"] = max(known)


class _NoRows(Rows):
    """The coordinator's training split."""

    def __init__(self) -> None:
        self.ids = self.lengths = []
        self.fingerprint = ""
        self.span = 0

    def batch(self, ids: Sequence[int]) -> Mapping[str, Any]:
        return {}


class _IdleSampler(ClientSampler):
    """Gives each round one batch, which belongs to no client."""

    def _plan_round(self, round_: int) -> PlannedRound:
        return PlannedRound(round_, {}, ClientSchedule({}, length=1), uses_up_steps=False)


def _are_equal(first: Arrays, second: Arrays) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
