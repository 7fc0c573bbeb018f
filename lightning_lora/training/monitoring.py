"""The metric that a Trainer's callbacks monitor, and the rows that it is measured on."""

import re
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.datamodules.batching.dataset_rows import DatasetRows, has_indexed_rows
from lightning_lora.datamodules.batching.loaders import Split, find_loaders
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError

_COUNTERS = ("step", "epoch", "global_step")
"""Names that are no metrics. Users give one to ``ModelCheckpoint`` as its monitor to keep the newest checkpoints."""
_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(acc|accuracy|auc|auroc|f1|matthews|pearson|spearman|rouge_l|exact_match)(?![a-z])"
)
_LOWER_IS_BETTER = re.compile("loss|error|gap|drop|diff|neg|minus|spread|std")
"""These words reverse the direction of a score, as in ``accuracy_drop``."""


class Monitor(NamedTuple):
    """A logged metric's name, and whether it is best at its ``min`` or at its ``max``."""

    metric: str
    mode: str


def find_monitor(trainer: Trainer) -> Monitor | None:
    """Return what the Trainer's first ``ModelCheckpoint`` with a metric monitors, or else its ``EarlyStopping``."""
    for kind in (ModelCheckpoint, EarlyStopping):
        for callback in callbacks_of(trainer):
            if isinstance(callback, kind) and callback.monitor and callback.monitor not in _COUNTERS:
                return Monitor(callback.monitor, callback.mode)
    return None


def require_right_direction(trainer: Trainer) -> None:
    """Refuse a callback that looks for the lowest value of a score such as accuracy, as Lightning's do by default."""
    for callback in callbacks_of(trainer):
        is_minimizing = isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.mode == "min"
        metric = getattr(callback, "monitor", None) or ""
        is_score = _HIGHER_IS_BETTER.search(metric.lower()) and not _LOWER_IS_BETTER.search(metric.lower())
        if is_minimizing and is_score:
            raise InputError(
                f"{type(callback).__name__} looks for the lowest {metric}, and higher is better. Give it mode='max'; "
                "on the command line, add --trainer.callbacks.mode max after its monitor."
            )


def measured_rows(trainer: Trainer, metric: str) -> list[str | None]:
    """Return the fingerprints of the rows that ``metric`` is measured on. All ranks must call this."""
    split: Split = "train" if metric.startswith("train") or not trainer.enable_validation else "validation"
    if isinstance(data := getattr(trainer, "datamodule", None), RowDataModule):
        row_sets = [data.splits[split]] if split in data.splits else []
    else:
        datasets = [getattr(loader, "dataset", None) for loader in find_loaders(trainer, split)]
        row_sets = [DatasetRows(dataset, None) for dataset in datasets if has_indexed_rows(dataset)]
    digests = [digest for rows in row_sets for digest in (rows.fingerprint, rows.content_sample)]
    return trainer.strategy.broadcast(digests)
