"""The record of a training's settings and metrics, which is saved with the weights for their model card."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

METADATA_KEY = "training"
_SHOWN_METRIC = re.compile(r"train/loss|val/\w+")


class TrainingRecord:
    """Keeps the settings of the last training, and the metrics of one set of weights.

    Args:
        metadata: What was saved with the weights that the module starts from, if it continues those.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        saved = metadata.get(METADATA_KEY, {})
        self._settings: dict[str, Any] = saved.get("settings", {})
        self._metrics: dict[str, float] = saved.get("metrics", {})
        self._measured_weights: str | None = metadata.get("model_fingerprint")

    def note_settings(self, trainer: Trainer, trains_clients: bool) -> None:
        """Take the settings of a running ``fit``. Of the module's, only numbers count, as a text may be a path."""
        hyperparameters = trainer.lightning_module.hparams
        settings = {name: value for name, value in hyperparameters.items() if type(value) in (int, float)}
        settings |= {"precision": str(trainer.precision), "gradient_clip_val": trainer.gradient_clip_val}
        if not trains_clients:  # The Trainer of federated rounds counts the steps of all clients, or of none.
            data = getattr(trainer, "datamodule", None)
            size = "tokens_per_batch" if getattr(data, "tokens_per_batch", None) else "batch_size"
            settings[size] = getattr(data, size, None)
            settings["accumulate_grad_batches"] = trainer.accumulate_grad_batches
            settings["processes"] = trainer.world_size
            settings["updates"] = trainer.global_step
        self._settings = {name: value for name, value in settings.items() if type(value) in (int, float, str)}

    def note_metrics(self, trainer: Trainer, fingerprint: str) -> None:
        """Take the Trainer's latest metrics as those of the weights with this fingerprint."""
        shown = {
            name: float(value) for name, value in trainer.callback_metrics.items() if _SHOWN_METRIC.fullmatch(name)
        }
        self._metrics = {name: value for name, value in sorted(shown.items()) if math.isfinite(value)}
        self._measured_weights = fingerprint

    def metadata(self, fingerprint: str) -> dict[str, Any]:
        """Return the entry to save with the weights of this fingerprint. Other weights' metrics are left out."""
        metrics = self._metrics if fingerprint == self._measured_weights else {}
        return {METADATA_KEY: {"settings": self._settings, "metrics": metrics}} if self._settings else {}
