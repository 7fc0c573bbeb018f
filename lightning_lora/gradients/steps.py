"""Every row's gradient from a training step's own backward pass.

The step already computes each layer's inputs and output gradients. The only extra work is to multiply them row by row.
The result comes in *blocks*: for each parameter, the gradients of shape ``(rows, out, in)``.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import RowLosses
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import block_shapes, finite_rows
from lightning_lora.gradients.capture import BatchGradients, CapturePlan
from lightning_lora.gradients.hooks import GradientHook
from lightning_lora.gradients.projection import Projection


@dataclass
class _MicroBatch:
    """What was recorded of one forward and backward pass.

    Attributes:
        blocks: The gradients so far, still multiplied by ``loss_scale``.
        positions: The positions of the pass's rows in the step's batch, or ``None`` if the pass had all the rows.
        losses: The rows' losses, if the module reported them.
        loss_scale: The factor by which the loss was multiplied before the backward pass.
    """

    blocks: dict[str, Tensor] = field(default_factory=dict)
    positions: Sequence[int] | None = None
    losses: RowLosses | None = None
    loss_scale: Tensor | float = 1.0


class StepRecorder:
    """A recorder of the per-row gradients of one training step at a time.

    It changes neither the step's arithmetic nor the activations that the step keeps in memory.

    Args:
        plan: The layers to hook. The plan must let the rows share a batch, so its ``obstacle`` has to be ``None``.
        projection: The projection of the gradients.
        advice: The sentence that ends the error message if a step's layers do not see the rows of its batch.

    Attributes:
        shapes: The shape of each projected block.
        loss_scale: The factor by which the Trainer multiplies the loss. Set it before each backward pass.
    """

    def __init__(self, plan: CapturePlan, projection: Projection, advice: str) -> None:
        self.shapes = block_shapes(plan.parameters, projection)
        self.loss_scale: Tensor | float = 1.0
        self._plan = plan
        self._projection = projection
        self._advice = advice
        self._micro_batches = [_MicroBatch()]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Start a new step, and keep the hooks on the layers while the context is open."""
        self._micro_batches = [_MicroBatch()]
        self.loss_scale = 1.0
        with ExitStack() as hooks:
            for block, layer in self._plan.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._on_forward, block)))
            yield

    def end_micro_batch(self, positions: Sequence[int], losses: RowLosses) -> None:
        """Note the positions in the batch, and the losses, of the rows whose forward pass has just ended."""
        ended = self._micro_batches[-1]
        ended.positions = positions
        ended.losses = RowLosses(losses.loss.detach(), losses.targets)
        self._micro_batches.append(_MicroBatch())

    def pop_gradients(self, rows: int) -> Iterator[tuple[Sequence[int], BatchGradients]]:
        """Yield the positions and the gradients of each micro-batch of a step whose batch had this many rows.

        The loss scale is divided out of the gradients. Losses that the module did not report are NaN.
        """
        micro_batches = self._micro_batches
        self._micro_batches = [_MicroBatch()]
        for micro_batch in micro_batches:
            if micro_batch.blocks:
                positions = micro_batch.positions or range(rows)
                yield positions, self._unscaled_gradients(micro_batch, len(positions))

    def _unscaled_gradients(self, micro_batch: _MicroBatch, rows: int) -> BatchGradients:
        recorded = micro_batch.blocks
        for name, block in recorded.items():
            if len(block) != rows:
                raise InputError(
                    f"In the training step, {name} saw {len(block)} rows, and the batch has {rows}. {self._advice}"
                )
        like = next(iter(recorded.values()))  # New tensors take their type and device from this one.
        blocks = {
            name: recorded[name] if name in recorded else like.new_zeros(rows, *shape)
            for name, shape in self.shapes.items()
        }
        if isinstance(micro_batch.loss_scale, Tensor) or micro_batch.loss_scale != 1:
            for block in blocks.values():
                block.div_(micro_batch.loss_scale)
        if micro_batch.losses is None:
            losses = like.new_full((rows,), torch.nan)
            targets = like.new_ones(rows).long()
        else:
            losses, targets = micro_batch.losses
        return BatchGradients(losses, targets, blocks, finite_rows(blocks))

    def _on_forward(self, block: str, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        on_backward = partial(self._on_backward, self._micro_batches[-1], block)
        return GradientHook.apply(output, args[0].detach(), on_backward, None)

    def _on_backward(self, micro_batch: _MicroBatch, block: str, inputs: Tensor, output_gradients: Tensor) -> None:
        term = self._plan.gradient_term(block, inputs, output_gradients, len(inputs), self._projection)
        # The two sides are the projected output gradients and inputs. Their product sums over each row's tokens.
        gradients = term.left.mT @ term.right
        if block in micro_batch.blocks:
            gradients = micro_batch.blocks[block] + gradients
        micro_batch.blocks[block] = gradients
        micro_batch.loss_scale = self.loss_scale
