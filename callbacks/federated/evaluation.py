"""Evaluating the local, personalised and global models on the clients' own validation rows.

A client's *local* model is the one that it has just trained, and its *personalised* model is the one that it gets back
after aggregation. The *global* model is the server's result for all clients.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Client
from lightning_lora.federated.clients import ClientPartition
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.metrics import (
    MetricSums,
    add_sums,
    compute_metrics,
    loss_sums,
    multi_label_sums,
    pooled_metrics,
    prediction_sums,
)
from lightning_lora.federated.round_state import RoundMetrics
from lightning_lora.gradients.collection import map_batches
from lightning_lora.modules.classifier import LoRAClassifier


class ClientEvaluator:
    """Measures models on each client's validation rows.

    Args:
        runner: Runs the module on this process only, without distributed communication.
        view: Writes each model into the module.
        data: The datamodule with the validation rows.
        partition: The rows that belong to each client.
        has_loss_fn: Whether the user gave a ``loss_fn``. Only the loss is measured then.
    """

    def __init__(
        self,
        runner: LightningRunner,
        view: LoRAView,
        data: RowDataModule,
        partition: ClientPartition,
        has_loss_fn: bool,
    ) -> None:
        self._runner = runner
        self._view = view
        self._data = data
        self._partition = partition
        self._has_loss_fn = has_loss_fn
        self._local_sums: dict[int, MetricSums] = {}

    def metric_sums(self, rows: Rows, ids: Sequence[int]) -> MetricSums:
        """Evaluate the module's current weights on some rows."""
        return metric_sums(self._runner, rows, ids, self._has_loss_fn)

    def evaluate_local_model(self, client: int) -> None:
        """Evaluate the weights that a client has just trained, and keep the result for :meth:`evaluate_round`."""
        if self._partition.validation.get(client):
            self._local_sums[client] = self._client_sums(client)

    def evaluate_round(self, aggregator: Aggregator, metrics: RoundMetrics, ranks: DistributedContext) -> None:
        """Add the metrics of each kind of model to those of an aggregated round. All ranks must call this.

        The module is left with the weights of the model that was evaluated last.
        """
        # A client whose upload the server rejected is left out.
        local = {client: sums for client, sums in self._local_sums.items() if not metrics.clients[client]["rejected"]}
        self._local_sums = {}
        add_metrics(metrics, "local", ranks.all_gather_dict(local))

        processes = self._partition.assign_processes(range(len(self._partition.names)), ranks.world_size)
        own_clients = [client for client, rank in processes.items() if rank == ranks.rank]
        own_clients = [client for client in own_clients if self._partition.validation.get(client)]
        personalised = {}
        for client in own_clients:
            self._load_model(aggregator, aggregator.clients[client])
            personalised[client] = self._client_sums(client)
        add_metrics(metrics, "personalised", ranks.all_gather_dict(personalised))

        # The Trainer's own validation measures the global model, unless each process has only its own clients' rows.
        if "validation" in self._data.per_process_splits:
            self._load_model(aggregator, aggregator.everyone)
            global_sums = {client: self._client_sums(client) for client in own_clients}
            add_metrics(metrics, "global", ranks.all_gather_dict(global_sums))

    def _load_model(self, aggregator: Aggregator, client: Client) -> None:
        self._view.write(aggregator.model(client), client.scales)

    def _client_sums(self, client: int) -> MetricSums:
        return self.metric_sums(self._data.splits["validation"], self._partition.validation[client])


def metric_sums(runner: LightningRunner, rows: Rows, ids: Sequence[int], has_loss_fn: bool = False) -> MetricSums:
    """Evaluate the module's current weights on some rows. With a user's ``loss_fn``, only the loss is measured."""
    with extra_pass(runner.module), torch.no_grad():
        plan = runner.plan(rows, ids)
        results = map_batches(runner, rows, plan, lambda _, batch: _batch_sums(runner, batch, has_loss_fn))
        return add_sums(sums for _, sums in results)


def _batch_sums(runner: LightningRunner, batch: Any, has_loss_fn: bool) -> MetricSums:
    """Return the sums from which a batch's metrics follow.

    For a classifier or a regressor they cover its predictions too. For any other model they cover only the loss.
    """
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if has_loss_fn or not isinstance(labels, Tensor):
        return loss_sums(*runner.losses(batch))
    if labels.ndim == 1 and not runner.generates:
        # A missing label is NaN for a regressor, and negative for a classifier.
        is_labeled = labels.isfinite() if labels.is_floating_point() else labels >= 0
        return prediction_sums(runner.logits(batch).logits[is_labeled], labels[is_labeled])
    if isinstance(runner.module, LoRAClassifier):
        # A multi-label classifier gives a pair of logits for each class: (absent, present).
        logits = runner.logits(batch).logits[:, 1].view_as(labels)
        is_labeled = labels[:, 0].isfinite()
        return multi_label_sums(logits[is_labeled], labels[is_labeled])
    return loss_sums(*runner.losses(batch))


def add_metrics(metrics: RoundMetrics, prefix: str, client_sums: Mapping[int, MetricSums]) -> None:
    """Add each client's metrics, and those of all clients' rows together, under ``<prefix>/<name>``."""
    client_metrics = {client: compute_metrics(sums) for client, sums in client_sums.items()}
    for name, value in pooled_metrics(client_sums, client_metrics).items():
        metrics.overall[f"{prefix}/{name}"] = value
    for client, own in client_metrics.items():
        line = metrics.clients.setdefault(client, {})
        line.update({f"{prefix}/{name}": value for name, value in own.items()})
