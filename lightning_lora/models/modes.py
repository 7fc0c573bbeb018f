"""Contexts in which a model runs: evaluation mode, mixed precision, and without waits for an accelerator."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lightning_lora.compat.transformers import unread_attention_masks


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode within the block, and then give each submodule its own mode back."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training


def autocast_to(dtype: torch.dtype, model: Any) -> AbstractContextManager[Any]:
    """Return autocast on the model's device if ``dtype`` has 16 bits, and otherwise a context that does nothing.

    An adapter's float32 weights need this beside a 16-bit base, also outside the Trainer's own autocast.
    """
    return torch.autocast(model.device.type, dtype) if dtype.itemsize == 2 else nullcontext()


def without_waiting(model: Any) -> AbstractContextManager[Any]:
    """Return a context in which a forward pass on an accelerator does not make the host wait to inspect a mask."""
    return nullcontext() if model.device.type == "cpu" else unread_attention_masks()
