"""Every row's gradient from a training step's own backward pass, for the price of the small products."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import RowLosses
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import block_shapes, finite_rows
from lightning_lora.gradients.capture import BatchGradients, CapturePlan
from lightning_lora.gradients.projection import Projection


@dataclass
class _Pass:
    """One forward and backward pass, over the rows at these ``positions`` of the batch, or else over all."""

    blocks: dict[str, Tensor] = field(default_factory=dict)
    positions: Sequence[int] | None = None
    losses: RowLosses | None = None
    loss_scale: float = 1.0


class StepTap:
    """Listens to one step at a time, and changes neither its arithmetic nor what it keeps in memory.

    Attributes:
        loss_scale: What the loss has been multiplied by, for the backward passes from now on.
    """

    def __init__(self, method: CapturePlan, projection: Projection) -> None:
        self._method, self._projection = method, projection
        self.shapes = block_shapes(method.parameters, projection)
        self._passes, self.loss_scale = [_Pass()], 1.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._passes, self.loss_scale = [_Pass()], 1.0
        with ExitStack() as hooks:
            for block, layer in self._method.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._tap, block)))
            yield

    def close_pass(self, positions: Sequence[int], losses: RowLosses) -> None:
        """For a module that splits its batch: the forward pass that just ended had these rows."""
        self._passes[-1].positions, self._passes[-1].losses = positions, RowLosses(losses.loss.detach(), losses.targets)
        self._passes.append(_Pass())

    def results(self, rows: int) -> Iterator[tuple[Sequence[int], BatchGradients]]:
        """Each pass's positions and gradients, without the loss scale. Losses that were never told are NaN."""
        passes, self._passes = self._passes, [_Pass()]
        for found in filter(lambda found: found.blocks, passes):
            positions, like = found.positions or range(rows), next(iter(found.blocks.values()))
            if wrong := [name for name, block in found.blocks.items() if len(block) != len(positions)]:
                raise InputError(
                    f"In the training step, {wrong[0]} saw {len(found.blocks[wrong[0]])} rows, and the batch has "
                    f"{len(positions)}. Unset gradients.during_training, and set gradients.every_n_epochs."
                )
            blocks = {
                name: found.blocks[name] if name in found.blocks else like.new_zeros(len(positions), *shape)
                for name, shape in self.shapes.items()
            }
            if found.loss_scale != 1:
                blocks = {name: block.div_(found.loss_scale) for name, block in blocks.items()}
            losses, targets = found.losses or (like.new_full((len(like),), torch.nan), like.new_ones(len(like)).long())
            yield positions, BatchGradients(losses, targets, blocks, finite_rows(blocks))

    def _tap(self, block: str, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        return _Tap.apply(output, args[0].detach(), partial(self._add, self._passes[-1], block))

    def _add(self, found: _Pass, block: str, inputs: Tensor, deltas: Tensor) -> None:
        with torch.autocast(deltas.device.type, enabled=False):
            _, left, right = self._method.term(block, inputs, deltas, len(inputs), self._projection)
            product = left.mT @ right
        found.blocks[block] = found.blocks[block] + product if block in found.blocks else product
        found.loss_scale = self.loss_scale


class _Tap(torch.autograd.Function):
    """The identity. Its input is saved as autograd's own, so activation checkpointing drops and recomputes it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, receive: Any) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.receive = receive
        return output.detach()  # No copy, and yet no view, which the model could not change in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, ...]:
        ctx.receive(*ctx.saved_tensors, deltas)
        return deltas, None, None
