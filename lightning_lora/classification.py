"""A classifier's metrics over a whole split, as GLUE reports them."""

from torch import Tensor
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
