"""Computing the gradient of a private update from the gradients of its rows."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.rows import Rows
from lightning_lora.core.token_budget import cheapest_batch_sizes
from lightning_lora.devices.capabilities import forked_random_state
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.capture import batch_gradients
from lightning_lora.gradients.collection import map_batches, probe_capture_plan
from lightning_lora.privacy.mechanism import clipped_sum, secret_noise, secret_seed

_TOKENS_PER_PASS_ON_CPU = 1024
_OVERHEAD_OF_A_PASS = 100
"""On a CPU, starting one more pass takes about as long as this many tokens of padding."""


class PrivateGradients:
    """Adds up the clipped gradients of an update's rows, and hands them to the optimizer only together with noise.

    Args:
        trainer: The Trainer, at the start of training.
        rows: The training rows.
        max_norm: The norm to which each row's gradient is clipped.
        loss_fn: The user's loss per row, which takes the place of the module's.

    Attributes:
        non_finite: How many gradients this process has left out, because they were not finite.
    """

    def __init__(self, trainer: Trainer, rows: Rows, max_norm: float, loss_fn: LossFunction | None) -> None:
        self._device = trainer.strategy.root_device
        self._runner = LightningRunner(trainer, loss_fn, "mean", on_this_rank_only=True)
        self._rows = rows
        self._max_norm = max_norm
        self._parameters = trainable_parameters(self._runner.module)
        with forked_random_state(self._device):
            self._plan = probe_capture_plan(self._runner, self._parameters, rows)
        self._one_at_a_time = self._plan.obstacle is not None or _has_8bit_layers(self._runner.module)
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._total = torch.zeros(sum(sizes), device=self._device)
        self._sums = dict(zip(self._parameters, self._total.split(sizes), strict=True))  # These are views of the total.
        self.non_finite = 0

    def add_rows(self, ids: Sequence[int]) -> None:
        """Add the clipped gradients of these rows, in as many passes as their memory needs."""
        if not ids:
            return
        passes = self._plan_passes(ids)
        # Lightning calls a step under autocast, which the backward passes and the clipping must not use.
        with forked_random_state(self._device), torch.autocast(self._device.type, enabled=False):
            # Under a known seed, one row's presence would shift the dropout of all the others in a known way.
            torch.manual_seed(secret_seed() % 2**64)
            for _, (sums, non_finite) in map_batches(self._runner, self._rows, passes, self._clipped_sum):
                self.non_finite += non_finite
                for name, values in sums.items():
                    self._sums[name] += values

    def finish_update(self, noise_multiplier: float, expected_rows: float, ranks: DistributedContext) -> None:
        """Set each parameter's ``grad`` to the noisy sum over ``ranks``, divided by the update's expected size.

        The actual number of rows must not be the divisor, because it is secret. All of ``ranks`` must call this.
        """
        if ranks.rank == 0:
            self._total.add_(secret_noise(len(self._total), self._device), alpha=noise_multiplier * self._max_norm)
        self._total.copy_(ranks.all_reduce(self._total) / expected_rows)
        for name, parameter in self._parameters.items():
            parameter.grad = self._sums[name].view_as(parameter).to(parameter.dtype, copy=True)
        self._total.zero_()

    def _plan_passes(self, ids: Sequence[int]) -> Sequence[list[int]]:
        """Divide the rows into passes: on an accelerator as few as fit in memory, and on a CPU with little padding."""
        ids, lengths = self._rows.ids_and_lengths(ids)
        if self._device.type != "cpu" or self._one_at_a_time or lengths is None:
            return self._runner.plan(self._rows, ids, self._one_at_a_time, bytes_per_row=self._total.nbytes)
        lengths, ids = zip(*sorted(zip(lengths, ids, strict=True), reverse=True), strict=True)
        sizes = cheapest_batch_sizes(lengths, max_tokens=_TOKENS_PER_PASS_ON_CPU, overhead=_OVERHEAD_OF_A_PASS)
        remaining = iter(ids)
        return [list(islice(remaining, size)) for size in sizes]

    def _clipped_sum(self, _ids: list[int], batch: Any) -> tuple[dict[str, torch.Tensor], int]:
        gradients = batch_gradients(self._plan, partial(self._runner.losses, batch))
        return clipped_sum(gradients.blocks, self._max_norm)


def _has_8bit_layers(module: nn.Module) -> bool:
    """Return whether the module has 8-bit layers, in which one row's outliers change how the others are rounded."""
    return any(type(layer).__name__ == "Linear8bitLt" for layer in module.modules())
