"""A run's folder and checkpoints, safe from another run and from a kill."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora.core.files import atomic_path, numbered_folder


class NumberedLogger(TensorBoardLogger):
    """Claims its number by making the folder, so that runs which start together get one each."""

    @cached_property
    def version(self) -> int | str:
        """The run's number, which the progress bar shows. Only the first process claims one."""
        if getattr(rank_zero_only, "rank", 0):
            return ""
        return int(numbered_folder(Path(self.root_dir)).name.removeprefix("version_"))


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning writes in the system's temporary folder, from which a move to another disk is a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            with atomic_path(Path(path)) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
