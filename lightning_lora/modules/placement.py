"""Remembering where the user has put a module, and in which type, also before its network has been built."""

from typing import Any, Self

import torch
from lightning.pytorch import LightningModule

from lightning_lora.compat.lightning import attached_trainer
from lightning_lora.devices.capabilities import default_device, has_fast_bfloat16
from lightning_lora.gradients.blocks import trainable_parameters


class PlacedModule(LightningModule):
    """A module that follows ``to`` and its shorthands, and that otherwise picks the accelerator by itself."""

    _has_chosen_device = False
    _chosen_dtype: torch.dtype | None = None
    _has_automatic_dtype = False  # Whether the type was chosen for generation, and not by the user or a Trainer.

    def to(self, *args: Any, **kwargs: Any) -> Self:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.dtype | torch.Tensor):
                self._chosen_dtype = value if isinstance(value, torch.dtype) else value.dtype
                self._has_automatic_dtype = False
            if isinstance(value, str | torch.device | torch.Tensor) or type(value) is int:
                self._has_chosen_device = True
        is_half = self._chosen_dtype is not None and self._chosen_dtype.itemsize < 4
        trained = {name: weight.data for name, weight in trainable_parameters(self).items()} if is_half else {}
        super().to(*args, **kwargs)
        for name, values in trained.items():  # Trained weights stay in float32 beside a base of 16 bits.
            weight = self.get_parameter(name)
            if weight.dtype != values.dtype:
                weight.grad = None
                weight.data = values.to(weight.device)
        return self

    def cpu(self) -> Self:
        self._has_chosen_device = True
        return super().cpu()

    def cuda(self, device: torch.device | int | None = None) -> Self:
        self._has_chosen_device = True
        return super().cuda(device)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def half(self) -> Self:
        return self.to(torch.float16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def double(self) -> Self:
        return self.to(torch.float64)

    def teardown(self, stage: str) -> None:
        self._has_chosen_device = False  # Lightning has just moved the module to the CPU, and the user has not.

    def _move_to_accelerator(self, is_built: bool) -> None:
        """Move to the last Trainer's device, or else to the machine's accelerator, unless the user has chosen one.

        A network that is still to be built there, with no Trainer and no chosen type, gets bfloat16 if that is fast.
        """
        if self._has_chosen_device:
            return
        trainer = attached_trainer(self)
        device = default_device() if trainer is None else trainer.strategy.root_device
        if not is_built and trainer is None and self._chosen_dtype is None and has_fast_bfloat16(device):
            self._chosen_dtype = torch.bfloat16
            self._has_automatic_dtype = True
        self.to(device)
