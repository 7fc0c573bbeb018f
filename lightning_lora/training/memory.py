"""Telling the user which options save memory, when a Trainer's accelerator has run out of it."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_lora.devices.out_of_memory import TRAINING_ADVICE, add_advice


class MemoryAdvice(Callback):
    """Adds a note to an out-of-memory error. The error keeps its type, which Lightning's batch-size finder needs."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, torch.OutOfMemoryError):
            add_advice(exception, TRAINING_ADVICE)
