"""Measuring by how much each client's update would lower the loss of trusted rows.

The *trusted* rows are examples that the user knows to be right, by default the validation rows. A client's *update* is
the change that its training made to the weights in one round.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.compat.torch import non_reentrant_checkpointing
from lightning_lora.compat.transformers import checkpointed_layers, checkpointing_in_evaluation
from lightning_lora.core.rows import Rows
from lightning_lora.federated.arrays import Arrays, full_parameter_names, get_correction
from lightning_lora.federated.lora_state import LoRAView, add_low_rank_output
from lightning_lora.federated.lowrank import LowRank, stack
from lightning_lora.gradients.collection import map_batches
from lightning_lora.gradients.loss_scaling import scaled_gradients
from lightning_lora.models.loading import base_dtype

_MAX_TRUSTED_ROWS = 256
_UPDATES_AT_ONCE = 16


def first_order_gains(
    runner: LightningRunner, view: LoRAView, trusted: Rows, seed: int, model: Arrays, updates: Sequence[Arrays]
) -> list[float]:
    """Return ``-gradient . update`` for each update: its first-order reduction of the trusted rows' mean loss.

    The gradient is taken over a fixed sample of up to 256 rows, at the weights ``model``. The module keeps those
    weights afterwards. This runs on one process, without distributed communication.
    """
    # Load `model` into the module. Each layer keeps its present LoRA scale.
    view.write(model, view.scales)
    ids = np.random.default_rng(seed).permutation(trusted.ids)[:_MAX_TRUSTED_ROWS].tolist()
    gains: list[float] = []
    for start in range(0, len(updates), _UPDATES_AT_ONCE):
        with extra_pass(runner.module):
            slopes = _directional_derivatives(runner, view, trusted, ids, updates[start : start + _UPDATES_AT_ONCE])
        gains += (-slopes).tolist()
    return gains


def _directional_derivatives(
    runner: LightningRunner, view: LoRAView, rows: Rows, ids: Sequence[int], updates: Sequence[Arrays]
) -> Tensor:
    """Return the derivative of the rows' mean loss along each update, with shape ``(updates,)``.

    The gradient of a whole layer is never formed. Each update is added to its layers with a step size of 0, and the
    loss is differentiated with respect to that step size.
    """
    step_sizes = torch.zeros(len(updates), device=runner.module.device, requires_grad=True)
    fully_trained_names = [name for name in full_parameter_names(view.tensors) if view.tensors[name].requires_grad]
    inputs = [step_sizes, *(view.tensors[name] for name in fully_trained_names)]
    totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
    target_count = 0
    uses_float16 = base_dtype(str(runner.trainer.precision)) == torch.float16

    def differentiate(_ids: list[int], batch: Any) -> tuple[list[Tensor | None], int]:
        losses = runner.losses(batch)
        return scaled_gradients(losses.loss.sum(), inputs, uses_float16), int(losses.targets.sum())

    with (
        checkpointing_in_evaluation(checkpointed_layers(runner.module)),
        non_reentrant_checkpointing(),
        ExitStack() as hooks,
    ):
        for name, layer in view.layers.items():
            # An update holds its change to each adapted layer as two low-rank factors, which are called a correction.
            changes = [get_correction(update, name) for update in updates]
            owners = torch.block_diag(*(torch.ones(change.rank, 1) for change in changes)).to(step_sizes.device)
            hook = partial(_add_scaled_updates, view.on_device(stack(changes), name), owners, step_sizes)
            hooks.enter_context(layer.register_forward_hook(hook))
        for _, (gradients, targets) in map_batches(runner, rows, runner.plan(rows, ids), differentiate):
            target_count += targets
            for total, gradient in zip(totals, gradients, strict=True):
                if gradient is not None:
                    total += gradient

    slopes, *full_gradients = (total.cpu().double() / max(target_count, 1) for total in totals)
    for name, gradient in zip(fully_trained_names, full_gradients, strict=True):
        slopes += torch.stack([(update[name] * gradient).sum() for update in updates])
    return slopes


def _add_scaled_updates(
    changes: LowRank, owners: Tensor, step_sizes: Tensor, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """Add each update, times its step size, to a layer's output.

    ``changes`` holds the low-rank factors of all updates side by side. ``owners``, of shape ``(total rank, updates)``,
    is 1 where a column of those factors belongs to an update, and 0 elsewhere.
    """
    scales = (owners * step_sizes).sum(1).to(changes.left.dtype)
    return add_low_rank_output(LowRank(changes.left * scales, changes.right), layer, args, output)
