"""Findings and pictures for the Trainer's loggers."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora.influence.report import map_image, top_rows_markdown
from lightning_lora.influence.result import InfluenceResult
from lightning_lora.runtime.tensorboard import tensorboard_writer

_HISTOGRAM_VALUES = 2**20


def log_findings(trainer: Trainer, findings: InfluenceResult, prefix: str) -> None:
    # `LightningModule.log` is not allowed once training has ended. The floor is the same for every estimator.
    metrics = {
        f"{'influence' if name.startswith('lexical/') else prefix}/{name}": value
        for name, value in findings.metrics.items()
    }
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()})
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if metrics:
            logger.log_metrics(metrics, trainer.global_step)
        if isinstance(logger, TensorBoardLogger):
            _draw(logger, findings, prefix, trainer.global_step)
        logger.save()


def _draw(logger: TensorBoardLogger, findings: InfluenceResult, prefix: str, step: int) -> None:
    board, influence = tensorboard_writer(logger), findings.influence
    for name in ("scores", "harm", "self_influence"):
        if len(values := getattr(influence, name).flatten()):
            board.add_histogram(f"{prefix}/{name}", values[:: 1 + len(values) // _HISTOGRAM_VALUES], step, bins=64)
    board.add_text(f"{prefix}/top_rows", top_rows_markdown(findings), step)
    if findings.group_map is not None:
        board.add_image(f"{prefix}/group_map", map_image(findings.group_map), step, dataformats="HWC")
