"""Logging a result to the Trainer's loggers: metrics to all of them, and histograms, text and images to TensorBoard."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora.influence.report import map_image, top_rows_markdown
from lightning_lora.influence.result import BASELINE_PREFIX, InfluenceResult
from lightning_lora.runtime.tensorboard import tensorboard_writer

_MAX_HISTOGRAM_VALUES = 2**20


def log_result(trainer: Trainer, result: InfluenceResult, prefix: str) -> None:
    """Log one estimator's result under ``prefix``, and add its metrics to the Trainer's ``callback_metrics``."""
    metrics = {}
    for name, value in result.metrics.items():
        # The word-overlap baseline is the same for every estimator, so it is logged under one name.
        group = "influence" if name.startswith(BASELINE_PREFIX) else prefix
        metrics[f"{group}/{name}"] = value
    # `LightningModule.log` is not allowed once training has ended.
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()})
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if metrics:
            logger.log_metrics(metrics, trainer.global_step)
        if isinstance(logger, TensorBoardLogger):
            _log_to_tensorboard(logger, result, prefix, trainer.global_step)
        logger.save()


def _log_to_tensorboard(logger: TensorBoardLogger, result: InfluenceResult, prefix: str, step: int) -> None:
    writer = tensorboard_writer(logger)
    influence = result.influence
    histograms = {"scores": influence.scores, "harm": influence.harm, "self_influence": influence.self_influence}
    for name, tensor in histograms.items():
        values = tensor.flatten()
        if len(values):
            stride = 1 + len(values) // _MAX_HISTOGRAM_VALUES
            writer.add_histogram(f"{prefix}/{name}", values[::stride], step, bins=64)
    writer.add_text(f"{prefix}/top_rows", top_rows_markdown(result), step)
    if result.group_map is not None:
        writer.add_image(f"{prefix}/group_map", map_image(result.group_map), step, dataformats="HWC")
