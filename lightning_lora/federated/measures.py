"""Metrics from sums, which clients can send in place of their predictions, and which add up to the pooled metrics."""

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

Sums = dict[str, Tensor]
"""``loss`` and ``targets``; and ``confusion`` for classes, ``moments`` for numbers, or the multi-label counts."""


def sums_of(loss: Tensor, targets: Tensor) -> Sums:
    return {"loss": loss.cpu().double().sum(), "targets": targets.cpu().double().sum()}


def prediction_sums(logits: Tensor, labels: Tensor) -> Sums:
    """One column of ``logits`` is a predicted number."""
    logits, labels, classes = logits.cpu().double(), labels.cpu(), logits.shape[1]
    if classes == 1:
        columns = torch.stack([torch.ones(len(labels), dtype=torch.float64), logits[:, 0], labels.double()])
        return sums_of((columns[1] - columns[2]).square(), columns[0]) | {"moments": columns @ columns.T}
    confusion = torch.sparse_coo_tensor(
        torch.stack([logits.argmax(1), labels]), torch.ones_like(labels), (classes, classes), check_invariants=True
    )
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return sums_of(losses, torch.ones_like(labels)) | {"confusion": confusion}


def multi_label_sums(logits: Tensor, labels: Tensor) -> Sums:
    """Both have the shape ``(rows, classes)``."""
    logits, labels = logits.cpu().double(), labels.cpu()
    return sums_of(multi_label_losses(logits, labels), torch.ones(len(labels))) | multi_label_counts(logits > 0, labels)


def added(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total = {name: total[name] + value if name in total else value for name, value in part.items()}
    return total


def metrics_of(sums: Sums) -> dict[str, float]:
    if not sums or not sums["targets"]:
        return {}
    metrics = {"loss": float(sums["loss"] / sums["targets"])}
    if "confusion" in sums:
        confusion = sums["confusion"].coalesce()
        predicted, labels = confusion.indices().repeat_interleave(confusion.values(), 1)
        metrics |= {name: float(value) for name, value in class_metrics(predicted, labels, len(confusion)).items()}
    if "hits" in sums:
        metrics |= {name: float(value) for name, value in multi_label_metrics(sums).items()}
    if "moments" in sums:
        moments = sums["moments"] / sums["moments"][0, 0]
        spread = moments[1:, 1:] - moments[0, 1:, None] * moments[0, 1:]
        metrics["pearson"] = float(spread[0, 1] / spread.diag().prod().sqrt())
    return metrics


def pooled(clients: Mapping[int, Sums], own: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """The metrics of all the rows together; and of the loss and the accuracy, the spread and the worst over clients."""
    metrics = metrics_of(added(clients[index] for index in sorted(clients)))
    for name, worst in (("loss", max), ("accuracy", min)):
        if values := [found[name] for found in own.values() if name in found]:
            is_finite = all(map(math.isfinite, values))
            metrics[f"{name}_worst"] = worst(values) if is_finite else math.nan
            metrics[f"{name}_spread"] = pstdev(values) if is_finite else math.nan
    return metrics
