"""Taking over a module's training step, for a callback that gets the gradients or the weights in another way."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_lora.gradients.blocks import trainable_parameters


def replace_training_step(changes: ExitStack, module: LightningModule, work: Callable[[int], None]) -> None:
    """Have the Trainer call ``work`` with each batch's index, and not the module's step, until ``changes`` is closed.

    The Trainer gets a loss of 0 that involves every trained parameter, as DDP and gradient scalers require.
    """
    parameters = list(trainable_parameters(module).values())

    def training_step(batch: Any, batch_idx: int) -> Tensor:
        work(batch_idx)
        return 0 * torch.stack([parameter.float().sum() for parameter in parameters]).sum()

    vars(module)["training_step"] = training_step
    changes.callback(delattr, module, "training_step")
