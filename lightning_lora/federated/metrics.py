"""Metrics that are computed from sums. Clients send the sums in place of predictions, and the server adds them up."""

import math
from collections.abc import Iterable, Mapping
from statistics import pstdev

import torch
from torch import Tensor

from lightning_lora.core.classification_metrics import (
    class_metrics,
    multi_label_counts,
    multi_label_losses,
    multi_label_metrics,
)

MetricSums = dict[str, Tensor]
"""The summed ``loss`` and the number of ``targets``. A classifier adds its ``confusion`` matrix, a regressor the
``moments`` of its predictions and labels, and a multi-label classifier the result of ``multi_label_counts``.
"""


def loss_sums(loss: Tensor, targets: Tensor) -> MetricSums:
    """Add up each row's loss and number of targets."""
    return {"loss": loss.cpu().double().sum(), "targets": targets.cpu().double().sum()}


def prediction_sums(logits: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums of a classifier with logits ``(rows, classes)``, or of a regressor if there is one column."""
    logits = logits.cpu().double()
    labels = labels.cpu()
    classes = logits.shape[1]
    if classes == 1:
        return _regression_sums(logits[:, 0], labels.double())
    ones = torch.ones_like(labels)
    # Each row adds 1 to the cell (prediction, label) of a sparse matrix.
    cells = torch.stack([logits.argmax(1), labels])
    confusion = torch.sparse_coo_tensor(cells, ones, (classes, classes), check_invariants=True)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return loss_sums(losses, ones) | {"confusion": confusion}


def _regression_sums(predictions: Tensor, labels: Tensor) -> MetricSums:
    ones = torch.ones_like(labels)
    columns = torch.stack([ones, predictions, labels])
    return loss_sums((predictions - labels).square(), ones) | {"moments": columns @ columns.T}


def multi_label_sums(logits: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums of a multi-label classifier. Both arguments have the shape ``(rows, classes)``."""
    logits = logits.cpu().double()
    labels = labels.cpu()
    losses = multi_label_losses(logits, labels)
    return loss_sums(losses, torch.ones(len(labels))) | multi_label_counts(logits > 0, labels)


def add_sums(parts: Iterable[MetricSums]) -> MetricSums:
    """Add up the sums of several batches or clients."""
    total: MetricSums = {}
    for part in parts:
        total = {name: total[name] + value if name in total else value for name, value in part.items()}
    return total


def compute_metrics(sums: MetricSums) -> dict[str, float]:
    """Return the mean loss, and every other metric that follows from the sums. Without targets there are none."""
    if not sums or not sums["targets"]:
        return {}
    metrics = {"loss": sums["loss"] / sums["targets"]}
    if "confusion" in sums:
        confusion = sums["confusion"].coalesce()
        # Repeating each cell's coordinates by its count gives back one prediction and one label for each row.
        predictions, labels = confusion.indices().repeat_interleave(confusion.values(), 1)
        metrics |= class_metrics(predictions, labels, len(confusion))
    if "hits" in sums:  # Only `multi_label_counts` gives this entry.
        metrics |= multi_label_metrics(sums)
    if "moments" in sums:
        # `moments` is the sum of v v^T for v = (1, prediction, label), so its entry [0, 0] is the number of rows.
        moments = sums["moments"] / sums["moments"][0, 0]
        means = moments[0, 1:]
        covariance = moments[1:, 1:] - means[:, None] * means
        metrics["pearson"] = covariance[0, 1] / covariance.diag().prod().sqrt()
    return {name: float(value) for name, value in metrics.items()}


def pooled_metrics(
    client_sums: Mapping[int, MetricSums], client_metrics: Mapping[int, Mapping[str, float]]
) -> dict[str, float]:
    """Return the metrics of all the clients' rows together.

    For the loss and the accuracy, ``<name>_worst`` is the worst client's value, and ``<name>_spread`` is the standard
    deviation over the clients.
    """
    metrics = compute_metrics(add_sums(client_sums[index] for index in sorted(client_sums)))
    for name, worst in (("loss", max), ("accuracy", min)):
        values = [own[name] for own in client_metrics.values() if name in own]
        if values:
            is_finite = all(map(math.isfinite, values))
            metrics[f"{name}_worst"] = worst(values) if is_finite else math.nan
            metrics[f"{name}_spread"] = pstdev(values) if is_finite else math.nan
    return metrics
