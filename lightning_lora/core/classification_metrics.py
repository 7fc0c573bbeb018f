"""A classifier's metrics over a whole split, as GLUE reports them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef
from torchmetrics.functional.classification import binary_f1_score, multiclass_f1_score, multiclass_matthews_corrcoef


def class_metrics(predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Return the accuracy, the F1 score and the Matthews correlation of predicted class indices.

    With two classes, ``f1`` is that of the second. With more, it is the mean over the classes that occur.
    """
    return {
        "accuracy": (predicted == labels).float().mean(),
        "f1": binary_f1_score(predicted, labels) if classes == 2 else multiclass_f1_score(predicted, labels, classes),
        "matthews": multiclass_matthews_corrcoef(predicted, labels, classes).float(),
    }


def regression_metrics(predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the Pearson and Spearman correlations between predictions and labels."""
    return {"pearson": pearson_corrcoef(predicted, labels), "spearman": spearman_corrcoef(predicted, labels)}


def multi_label_counts(predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return counts that add up over batches, from 0-or-1 predictions and labels of shape ``(rows, classes)``.

    For each class, ``hits`` is the number of true positives, and ``occurrences`` is the number of positive predictions
    plus that of positive labels. So the class's F1 score is ``2 * hits / occurrences``.
    """
    predicted = predicted.bool()
    labels = labels.bool()
    return {
        "rows": torch.tensor(len(labels), device=labels.device),
        "right_rows": (predicted == labels).all(1).sum(),
        "hits": (predicted & labels).sum(0),
        "occurrences": predicted.sum(0) + labels.sum(0),
    }


def multi_label_metrics(counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the metrics that follow from the result of :func:`multi_label_counts`.

    ``accuracy`` is the share of rows whose classes are all right. ``micro_f1`` pools the decisions on all classes.
    ``macro_f1`` is the mean of each class's F1, over the classes that occur among the labels or the predictions.
    """
    hits = counts["hits"]
    occurrences = counts["occurrences"]
    f1_by_class = 2 * hits / occurrences.clamp(min=1)
    return {
        "accuracy": counts["right_rows"] / counts["rows"],
        "micro_f1": 2 * hits.sum() / occurrences.sum().clamp(min=1),
        "macro_f1": f1_by_class.sum() / occurrences.count_nonzero().clamp(min=1),
    }


def multi_label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's mean binary cross-entropy over the classes. A row whose labels are NaN has a loss of 0."""
    losses = binary_cross_entropy_with_logits(logits, labels.nan_to_num().to(logits), reduction="none")
    has_label = ~labels[:, 0].isnan()
    return losses.mean(1) * has_label
