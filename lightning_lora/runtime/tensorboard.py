"""Writing to a Trainer's loggers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora.core.permissions import has_private_sources, restrict
from lightning_lora.core.plotting import Image, save_image


def tensorboard_writers(trainer: Trainer) -> list[Any]:
    """TensorBoard's writers."""
    return [tensorboard_writer(logger) for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def tensorboard_writer(logger: TensorBoardLogger) -> Any:
    """Return the logger's writer. Its files may get the rows' text, so they are made as private as the data."""
    board = logger.experiment
    _restrict_files(logger.log_dir)
    return board


def restrict_logs(trainer: Trainer) -> None:
    """Make the loggers' events and ``hparams.yaml``, which name a classifier's classes, as private as the data."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger.log_dir, str):
            _restrict_files(logger.log_dir)


def _restrict_files(log_dir: str) -> None:
    for pattern in ("events.out.tfevents.*", "hparams.yaml") if has_private_sources() else ():
        for file in Path(log_dir).glob(pattern):
            with suppress(PermissionError):  # It is from another user's run.
                restrict(file)


def log_image(trainer: Trainer, path: Path, image: Image, step: int) -> None:
    """Save it, and give it to TensorBoard under its folder's name and its own."""
    save_image(path, image)
    for board in tensorboard_writers(trainer):
        board.add_image(f"{path.parent.name}/{path.stem}", image, step, dataformats="HWC")
