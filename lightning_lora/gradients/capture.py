"""Every row's gradient from one batched backward pass.

With inputs ``a_t`` and output gradients ``d_t`` at token ``t``, a row's gradient of a linear layer is
``sum_t d_t a_t^T``. Rows do not interact, so the backward pass of the *sum* of their losses holds each row's own
``d_t``. Only ``torch.autograd.grad`` is used: ``.grad`` is untouched, and DDP's reducer never sees the pass. Each
layer's ``a_t`` and ``d_t`` are multiplied as the backward pass reaches it, so checkpointing can drop them both.

A *row* is one example of the batch. A *block* is one parameter seen as a matrix of shape ``(out, in)``, and goes by the
parameter's name.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.compat.torch import non_reentrant_checkpointing
from lightning_lora.compat.transformers import checkpointed_layers, checkpointing_in_evaluation
from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.core.rows import RowLosses
from lightning_lora.core.text import listing
from lightning_lora.devices.capabilities import CPU
from lightning_lora.devices.transfers import move_together
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import (
    Blocks,
    Parameters,
    block_shapes,
    finite_rows,
    has_sharded_parameters,
    is_transposed,
    linear_layers,
)
from lightning_lora.gradients.factors import FactorSums
from lightning_lora.gradients.hooks import (
    CallRecorder,
    Forward,
    LayerCall,
    require_gradient,
    requiring_grad,
    requiring_grad_outside_layers,
)
from lightning_lora.gradients.loss_scaling import find_scales, scaled_gradients
from lightning_lora.gradients.projection import NO_PROJECTION, Projection


class GradientTerm(NamedTuple):
    """The part of each row's gradient of a block that comes from one call of the block's layer.

    That part is ``left[i].T @ right[i]`` for row ``i``. For ``nn.Linear``, ``left`` holds the output gradients and
    ``right`` the inputs. A layer that stores its weight transposed has them the other way round.

    Attributes:
        block: The parameter's name.
        left: The vectors along the block's first axis, of shape ``(rows, tokens, out)``.
        right: The vectors along the block's second axis, of shape ``(rows, tokens, in)``.
    """

    block: str
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class CapturePlan:
    """How the per-row gradients of some parameters are computed.

    Attributes:
        parameters: The parameters whose gradients are wanted, by name.
        layers: The layer to hook for each parameter that belongs to an ordinary linear layer.
        obstacle: The reason why rows have to be run one at a time, or ``None`` if they can share a batch.
        checkpointed: The layers whose activations are computed again in the backward pass.
        uses_float16: Whether the backward pass runs in float16, so that the losses have to be scaled.
    """

    parameters: Parameters
    layers: Mapping[str, nn.Module]
    obstacle: str | None = None
    checkpointed: Sequence[nn.Module] = ()
    uses_float16: bool = False

    @property
    def is_hooked(self) -> bool:
        """Whether every parameter has a layer to hook. If not, autograd differentiates the parameters themselves."""
        return len(self.layers) == len(self.parameters)

    def gradient_term(
        self, block: str, inputs: Tensor, output_gradients: Tensor, rows: int, projection: Projection
    ) -> GradientTerm:
        """Return the projected term for one call of the block's layer, in float32 or a wider type."""
        dtype = torch.promote_types(output_gradients.dtype, torch.float32)
        left, right = output_gradients, inputs
        if self.parameters[block].ndim == 1:  # A bias is a weight on an input that is always 1.
            right = torch.ones_like(inputs[..., :1])
        elif is_transposed(self.layers[block]):
            left, right = right, left

        def project(vectors: Tensor, axis: int) -> Tensor:
            return projection.vectors(vectors.reshape(rows, -1, vectors.shape[-1]).to(dtype), block, axis)

        return GradientTerm(block, project(left, axis=0), project(right, axis=1))


@dataclass(frozen=True)
class BatchGradients:
    """The losses and the gradients of the rows of one batch.

    Attributes:
        losses: The loss that was differentiated, of shape ``(rows,)``.
        targets: The number of target tokens or labels, of shape ``(rows,)``.
        blocks: The gradients by parameter name, each of shape ``(rows, out, in)``.
        finite: Whether a row's loss and gradients are all finite, of shape ``(rows,)``.
    """

    losses: Tensor
    targets: Tensor
    blocks: dict[str, Tensor]
    finite: Tensor


@torch.enable_grad()
def choose_capture_plan(model: nn.Module, parameters: Parameters, forward: Forward, rows: int) -> CapturePlan:
    """Run the model once, and return the fastest plan that gives correct per-row gradients.

    Args:
        model: The model that owns the parameters.
        parameters: The parameters whose gradients are wanted, by name.
        forward: Runs the model on a trial batch.
        rows: The number of rows in that batch, which has to be at least two.
    """
    layers = linear_layers(model, parameters)
    unsharded = {name: parameter for name, parameter in parameters.items() if not isinstance(parameter, DTensor)}
    checkpointed = checkpointed_layers(model)
    recorder = CallRecorder(layers)
    reaches_other_rows: dict[int, Tensor] = {}

    def note_other_rows(call: int, _inputs: Tensor, output_gradients: Tensor) -> None:
        reaches_other_rows[call] = (output_gradients[1:].abs() > 0).any()

    with requiring_grad_outside_layers(unsharded, layers), checkpointing_in_evaluation(checkpointed), recorder.hooked():
        losses = recorder.record(forward)
        # Only the first row's loss is differentiated, so a gradient at another row shows that a layer mixes rows.
        gradients = recorder.backward(losses.loss[0], note_other_rows, list(unsharded.values()))
    calls = recorder.calls

    # Each parameter was frozen while its own linear layer ran. If it has a gradient all the same, other code reads it
    # too, and a hook on the layer would miss that part of its gradient.
    parameter_gradients = zip(unsharded, gradients, strict=True)
    read_elsewhere = {name for name, gradient in parameter_gradients if gradient is not None}
    hookable = {call.block: layers[call.block] for call in calls if call.block not in read_elsewhere}
    unhookable = [name for name in parameters if name not in hookable]
    if unhookable and len(unsharded) < len(parameters):
        raise InputError(
            f"Cannot capture the gradients of {listing(unhookable, 2)} while the trained parameters are sharded. "
            "Pass them to fully_shard as ignored_params."
        )

    mixing = _blocks_without_batch_axis(calls, rows)
    mixing = mixing or [calls[call].block for call in sorted(reaches_other_rows) if reaches_other_rows[call]]
    obstacle = None
    if unhookable:
        obstacle = f"some trained parameters do not belong to linear layers ({listing(unhookable, 2)})"
    elif mixing:
        obstacle = f"some layers flatten or route the batch axis ({listing(mixing, 2)})"
    dtypes = {call.dtype for call in calls} | {parameter.dtype for parameter in model.parameters()}
    # The search for the scales makes more backward passes on some ranks than on others, which sharding forbids.
    uses_float16 = torch.float16 in dtypes and not has_sharded_parameters(model)
    return CapturePlan(parameters, hookable, obstacle, checkpointed, uses_float16)


@torch.enable_grad()
def batch_gradients(
    plan: CapturePlan,
    forward: Forward,
    projection: Projection = NO_PROJECTION,
    factors: FactorSums | None = None,
    transform: Callable[[str, Tensor], Tensor] | None = None,
) -> BatchGradients:
    """Run one forward and one backward pass, and return every row's gradient of every block.

    Args:
        plan: The plan from :func:`choose_capture_plan`. If it names an obstacle, the batch must have one row.
        forward: Runs the model and returns the losses to differentiate.
        projection: The projection of the gradients. The factors are summed from the projected vectors too.
        factors: Running Kronecker factors, to which the tokens of the batch are added.
        transform: A function that changes the gradients before they are projected. It is called with a block's name
            and its full gradients, of shape ``(rows, out, in)``. The full gradients are formed one block at a time.
    """

    def finish(name: str, block: Tensor) -> Tensor:
        if transform is not None:
            block = transform(name, block)
        return projection.matrices(block, name)  # This leaves a block alone if its terms were projected.

    if plan.is_hooked:
        # Projecting the terms avoids forming the full gradients, but a transform needs the full gradients.
        term_projection = projection if transform is None else NO_PROJECTION
        (losses, targets), blocks = _hooked_gradients(plan, forward, term_projection, factors, finish)
    else:
        (losses, targets), row_blocks = _single_row_gradients(plan, forward)
        blocks = {name: finish(name, block) for name, block in row_blocks.items()}
    return BatchGradients(losses.detach(), targets, blocks, losses.isfinite() & finite_rows(blocks))


@torch.enable_grad()
def token_contributions(
    plan: CapturePlan, forward: Forward, directions: Blocks, projection: Projection
) -> dict[int, Tensor]:
    """Split the inner product of one row's gradient with ``directions`` into a part for each token position.

    Position ``t`` contributes ``d_t^T V a_t`` for a block with the direction ``V``. Blocks that have no hooked layer
    are left out.

    Args:
        plan: The plan from :func:`choose_capture_plan`.
        forward: Runs the model on a batch of one row.
        directions: One direction for each block, of shape ``(1, out, in)``.
        projection: The projection that was applied to the directions.

    Returns:
        For each sequence length that a layer saw, the contributions of shape ``(length,)``, summed over those
        layers. An encoder and a decoder usually see different lengths.
    """
    contributions: dict[int, Tensor] = {}
    if not plan.layers:
        return contributions

    def add_term(_call: int, term: GradientTerm) -> None:
        if term.block in directions:
            # This is d_t^T V a_t for all positions at once. The index 0 takes the only row of the batch.
            by_position = ((term.left[0] @ directions[term.block][0].to(term.left)) * term.right[0]).sum(1)
            length = len(by_position)
            contributions[length] = contributions.get(length, 0) + by_position

    with _recorded_forward(plan, forward) as (recorder, losses):
        _visit_terms(plan, recorder, losses, projection, add_term)
    return move_together(contributions, CPU)


def _hooked_gradients(
    plan: CapturePlan,
    forward: Forward,
    projection: Projection,
    factors: FactorSums | None,
    finish: Callable[[str, Tensor], Tensor],
) -> tuple[RowLosses, dict[str, Tensor]]:
    """Return the losses and each block's gradients, to which ``finish`` is applied as soon as they are complete."""
    shapes = block_shapes(plan.parameters, projection)
    sums: dict[str, Tensor] = {}
    blocks: dict[str, Tensor] = {}
    with _recorded_forward(plan, forward) as (recorder, losses):
        dtype = torch.promote_types(losses.loss.dtype, torch.float32)
        has_finite_loss = losses.loss.isfinite()
        calls_left = Counter(call.block for call in recorder.calls)

        def add_term(call: int, term: GradientTerm) -> None:
            name, left, right = term
            if factors is not None:
                factors.add(call, name, (left, right), has_finite_loss)
            product = left.mT.to(dtype) @ right.to(dtype)
            sums[name] = sums[name] + product if name in sums else product
            calls_left[name] -= 1
            if not calls_left[name]:
                blocks[name] = finish(name, sums.pop(name))

        _visit_terms(plan, recorder, losses, projection, add_term)
    for name in shapes.keys() - blocks.keys():  # The loss depends on only some calls of these layers, or on none.
        zeros = losses.loss.new_zeros(len(losses.loss), *shapes[name], dtype=dtype)
        blocks[name] = finish(name, sums.get(name, zeros))
    return losses, {name: blocks[name] for name in shapes}


@contextmanager
def _recorded_forward(plan: CapturePlan, forward: Forward) -> Iterator[tuple[CallRecorder, RowLosses]]:
    """Run the forward pass, and provide its record and its losses for backward passes within the context."""
    recorder = CallRecorder(plan.layers)
    with checkpointing_in_evaluation(plan.checkpointed), recorder.hooked():
        losses = recorder.record(forward)
        rows = len(losses.loss)
        if rows > 1 and (mixing := _blocks_without_batch_axis(recorder.calls, rows)):
            raise InputError(
                f"The layers of {listing(mixing, 2)} flattened or routed the batch axis in one batch and not in "
                "another. Set tokens_per_batch to 1, which captures one row at a time."
            )
        yield recorder, losses


def _visit_terms(
    plan: CapturePlan,
    recorder: CallRecorder,
    losses: RowLosses,
    projection: Projection,
    on_term: Callable[[int, GradientTerm], None],
) -> None:
    """Run the backward pass, and call ``on_term`` with the number and the term of each call of a hooked layer."""
    rows = len(losses.loss)
    scales = None
    if plan.uses_float16:
        scales = find_scales(losses.loss, losses.targets > 0, partial(_gradient_peaks, recorder, losses.loss))

    def on_backward(call: int, inputs: Tensor, output_gradients: Tensor) -> None:
        if scales is not None:
            output_gradients = output_gradients.reshape(rows, -1, output_gradients.shape[-1]) / scales[:, None, None]
        on_term(call, plan.gradient_term(recorder.calls[call].block, inputs, output_gradients, rows, projection))

    recorder.backward((losses.loss if scales is None else losses.loss * scales).sum(), on_backward)


def _gradient_peaks(recorder: CallRecorder, losses: Tensor, scales: Tensor) -> Tensor:
    """Return each row's largest output gradient at any hooked layer, when its loss is multiplied by its scale."""
    peaks = [torch.zeros_like(scales)]

    def note_peaks(_call: int, _inputs: Tensor, output_gradients: Tensor) -> None:
        peaks.append(output_gradients.reshape(len(losses), -1).abs().amax(1).float())

    recorder.backward((losses * scales).sum(), note_peaks, retain_graph=True)
    return torch.stack(peaks).amax(0)


def _single_row_gradients(plan: CapturePlan, forward: Forward) -> tuple[RowLosses, dict[str, Tensor]]:
    """Return the loss of a batch of one row, and its gradients from autograd, each of shape ``(1, out, in)``."""
    parameters = plan.parameters
    with (
        requiring_grad(parameters.values()),
        checkpointing_in_evaluation(plan.checkpointed),
        non_reentrant_checkpointing(),
    ):
        losses = forward()
        require_gradient(losses.loss)
        gradients = scaled_gradients(losses.loss.squeeze(0), list(parameters.values()), plan.uses_float16)
    shapes = block_shapes(parameters)
    blocks = {}
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        dense = torch.zeros_like(parameter) if gradient is None else gradient
        blocks[name] = at_least_float32(dense).reshape(1, *shapes[name])
    return losses, blocks


def _blocks_without_batch_axis(calls: Sequence[LayerCall], rows: int) -> list[str]:
    """Return the blocks whose layer got an input that does not have one entry per row along its first axis."""
    return [call.block for call in calls if len(call.input_shape) < 2 or call.input_shape[0] != rows]
