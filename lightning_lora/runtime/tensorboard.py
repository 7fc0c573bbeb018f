"""Writing to a Trainer's loggers."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora.core.permissions import has_private_sources, restrict
from lightning_lora.core.plotting import Image, save_image


def tensorboard_writers(trainer: Trainer) -> list[Any]:
    """Return the ``SummaryWriter`` of each of the Trainer's TensorBoard loggers."""
    return [tensorboard_writer(logger) for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def tensorboard_writer(logger: TensorBoardLogger) -> Any:
    """Return the logger's writer. Its files may get the rows' text, so they are made as private as the data."""
    writer = logger.experiment
    _restrict_files(logger.log_dir)
    return writer


def restrict_logs(trainer: Trainer) -> None:
    """Make the loggers' events and ``hparams.yaml``, which name a classifier's classes, as private as the data."""
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if isinstance(logger.log_dir, str):
            _restrict_files(logger.log_dir)


def _restrict_files(log_dir: str) -> None:
    if not has_private_sources():
        return
    for pattern in ("events.out.tfevents.*", "hparams.yaml"):
        for file in Path(log_dir).glob(pattern):
            with suppress(PermissionError):  # It is from another user's run.
                restrict(file)


def log_scalars(trainer: Trainer, scalars: Mapping[str, float], step: int) -> None:
    """Log values to TensorBoard alone, at a step that need not be the Trainer's, such as a round's number."""
    for writer in tensorboard_writers(trainer):
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)


def log_image(trainer: Trainer, path: Path, image: Image, step: int) -> None:
    """Save an image as a file, and log it to TensorBoard as ``<its folder>/<its name>``."""
    save_image(path, image)
    for writer in tensorboard_writers(trainer):
        writer.add_image(f"{path.parent.name}/{path.stem}", image, step, dataformats="HWC")
