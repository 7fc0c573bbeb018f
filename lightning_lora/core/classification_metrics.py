"""A classifier's metrics over a whole split, as GLUE reports them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef
from torchmetrics.functional.classification import binary_f1_score, multiclass_f1_score, multiclass_matthews_corrcoef


def class_metrics(predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """``f1`` is that of the second class where there are two, and else the mean over the classes that occur."""
    return {
        "accuracy": (predicted == labels).float().mean(),
        "f1": binary_f1_score(predicted, labels) if classes == 2 else multiclass_f1_score(predicted, labels, classes),
        "matthews": multiclass_matthews_corrcoef(predicted, labels, classes).float(),
    }


def regression_metrics(predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"pearson": pearson_corrcoef(predicted, labels), "spearman": spearman_corrcoef(predicted, labels)}


def multi_label_counts(predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Counts that add up over batches, from 0-or-1 predictions and labels of shape ``(rows, classes)``."""
    predicted, labels = predicted.bool(), labels.bool()
    return {
        "rows": torch.tensor(len(labels), device=labels.device),
        "right_rows": (predicted == labels).all(1).sum(),
        "hits": (predicted & labels).sum(0),
        "occurrences": predicted.sum(0) + labels.sum(0),
    }


def multi_label_metrics(counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The metrics of :func:`multi_label_counts`.

    ``accuracy`` is the share of rows whose classes are all right. ``micro_f1`` pools the decisions on all classes.
    ``macro_f1`` is the mean of each class's F1, over the classes that occur among the labels or the predictions.
    """
    hits, occurrences = counts["hits"], counts["occurrences"]
    f1_by_class = 2 * hits / occurrences.clamp(min=1)
    return {
        "accuracy": counts["right_rows"] / counts["rows"],
        "micro_f1": 2 * hits.sum() / occurrences.sum().clamp(min=1),
        "macro_f1": f1_by_class.sum() / occurrences.count_nonzero().clamp(min=1),
    }


def multi_label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's binary cross-entropy, as a mean over the classes. A row whose labels are NaN has a loss of 0."""
    losses = binary_cross_entropy_with_logits(logits, labels.nan_to_num().to(logits), reduction="none")
    return losses.mean(1) * ~labels[:, 0].isnan()
