"""The sums from which the coordinator computes a site's metrics, as arrays that can be sent and checked."""

import torch

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.metrics import MetricSums, loss_sums, multi_label_sums, prediction_sums
from lightning_lora.sites.payloads import UnusableError

_MAX_CLASSIFIED_ROWS = 10**7
"""Computing the metrics of a confusion matrix takes memory for each row that it counts."""


def pack_sums(sums: MetricSums) -> Arrays:
    """Return the sums as dense arrays. A confusion matrix becomes a column of prediction, label and count per cell."""
    if "confusion" not in sums:
        return sums
    confusion = sums["confusion"].coalesce()
    return sums | {"confusion": torch.cat([confusion.indices(), confusion.values()[None]])}


def unpack_sums(arrays: Arrays, settings: DataSettings) -> MetricSums:
    """Undo :func:`pack_sums`. Raise ``UnusableError`` unless the sums are those of a model with these settings."""
    expected = _sums_of_one_row(settings)
    sums = dict(arrays)
    if "confusion" in sums and settings.labels:
        sums["confusion"] = _confusion_matrix(sums["confusion"], len(settings.labels))
    if _forms(sums) != _forms(expected):
        raise UnusableError("its metrics are not those of this model")
    return sums


def _confusion_matrix(cells: torch.Tensor, classes: int) -> torch.Tensor:
    has_form = cells.dtype == torch.int64 and cells.ndim == 2 and len(cells) == 3
    is_in_range = has_form and (cells >= 0).all() and (cells[:2] < classes).all()
    if not is_in_range or not 0 < cells[2].double().sum() <= _MAX_CLASSIFIED_ROWS:
        raise UnusableError(f"its confusion matrix does not count from 1 to {_MAX_CLASSIFIED_ROWS:,} rows by class")
    return torch.sparse_coo_tensor(cells[:2], cells[2], (classes, classes), check_invariants=True)


def _sums_of_one_row(settings: DataSettings) -> MetricSums:
    if settings.regression:
        return prediction_sums(torch.zeros(1, 1), torch.zeros(1))
    if not settings.labels:
        return loss_sums(torch.zeros(1), torch.ones(1))
    logits = torch.zeros(1, len(settings.labels))
    return multi_label_sums(logits, logits) if settings.multi_label else prediction_sums(logits, torch.tensor([0]))


def _forms(sums: MetricSums) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (array.shape, array.dtype) for name, array in sums.items()}
