"""A logger and a checkpoint plugin that keep a run's files safe from a concurrent run and from a crash."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora.core.files import atomic_path, numbered_folder


class NumberedLogger(TensorBoardLogger):
    """A TensorBoard logger that claims its version by creating the folder, so that concurrent runs get one each."""

    @cached_property
    def version(self) -> int | str:
        """The run's number, which the progress bar shows. Only the first process claims one."""
        if getattr(rank_zero_only, "rank", 0) != 0:  # Lightning keeps the process's rank on this decorator.
            return ""
        return int(numbered_folder(Path(self.root_dir)).name.removeprefix("version_"))


class AtomicCheckpoints(TorchCheckpointIO):
    """Writes each checkpoint beside its destination, and then renames it.

    Lightning writes into the system's temporary folder. Moving from there to another disk is a copy, and not atomic.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # A URL, such as s3://bucket/run.ckpt, is left to Lightning.
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            with atomic_path(Path(path)) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
