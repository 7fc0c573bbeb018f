"""The record of a training's settings and metrics, which is saved with the weights for their model card."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_lora.models.model_card import is_local

METADATA_KEY = "training"
_SHOWN_METRIC = re.compile(r"train/loss|val/\w+")


class Origin(NamedTuple):
    """The model that a training started from, if any, and its revision. A record names any local model as ``.``."""

    base: str | None
    revision: str | None


class TrainingRecord:
    """Keeps the settings of the last training, and the metrics of one set of weights.

    Args:
        metadata: What was saved with the weights that the module starts from, if it continues those.

    Attributes:
        origin: What the last training started from, or ``None`` if no training is known.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        saved = metadata.get(METADATA_KEY, {})
        self.origin = Origin(**saved["origin"]) if "origin" in saved else None
        self._settings: dict[str, Any] = saved.get("settings", {})
        self._metrics: dict[str, float] = saved.get("metrics", {})
        # A whole model has the fingerprint of the adapter that was merged into it. Only training changes its weights.
        is_whole_model = metadata.get("format") == "lightning_lora.model"
        self._measured_weights: str | None = None if is_whole_model else metadata.get("model_fingerprint")

    def note_settings(self, trainer: Trainer, origin: Origin, trains_clients: bool) -> None:
        """Take the settings of a running ``fit``. Of the module's, only numbers count, as a text may be a path."""
        self.origin = origin._replace(base=".") if origin.base is not None and is_local(origin.base) else origin
        if self._measured_weights is None:
            self._metrics = {}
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
        if self.origin is None:
            return {}
        metrics = self._metrics if self._measured_weights in (None, fingerprint) else {}
        return {METADATA_KEY: {"origin": self.origin._asdict(), "settings": self._settings, "metrics": metrics}}
