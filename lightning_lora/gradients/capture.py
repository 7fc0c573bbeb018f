"""Every row's gradient from one batched backward pass.

With inputs ``a_t`` and output gradients ``d_t`` at token ``t``, a row's gradient of a linear layer is
``sum_t d_t a_t^T``. Rows do not interact, so the backward pass of the *sum* of their losses holds each row's own
``d_t``. Only ``torch.autograd.grad`` is used: ``.grad`` is untouched, and DDP's reducer never sees the pass.

A *row* is one example of the batch. A *block* is one parameter seen as a matrix of shape ``(out, in)``, and goes by the
parameter's name.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.core.rows import RowLosses
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import (
    Blocks,
    Factors,
    Parameters,
    block_shapes,
    finite_rows,
    is_transposed,
    linear_layers,
)
from lightning_lora.gradients.checkpointing import non_reentrant_checkpointing
from lightning_lora.gradients.hooks import (
    CallRecorder,
    Forward,
    LayerCall,
    requiring_grad,
    requiring_grad_outside_layers,
)
from lightning_lora.gradients.outer_products import add_lower
from lightning_lora.gradients.projection import NO_PROJECTION, Projection, Shape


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
    """

    parameters: Parameters
    layers: Mapping[str, nn.Module]
    obstacle: str | None = None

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
    recorder = CallRecorder(layers)
    with requiring_grad_outside_layers(unsharded, layers), recorder.hooked():
        losses, calls = recorder.record(forward)
        # Only the first row's loss is differentiated, so a gradient at another row shows that a layer mixes rows.
        gradients = _differentiate(losses.loss[0], [*(call.output for call in calls), *unsharded.values()])
    output_gradients = gradients[: len(calls)]

    # Each parameter was frozen while its own linear layer ran. If it has a gradient all the same, other code reads it
    # too, and a hook on the layer would miss that part of its gradient.
    parameter_gradients = zip(unsharded, gradients[len(calls) :], strict=True)
    read_elsewhere = {name for name, gradient in parameter_gradients if gradient is not None}
    hookable = {call.block: layers[call.block] for call in calls if call.block not in read_elsewhere}
    unhookable = [name for name in parameters if name not in hookable]
    is_sharded = len(unsharded) < len(parameters)
    if unhookable and is_sharded:
        raise InputError(
            f"Cannot capture the gradients of {listing(unhookable, 2)} while the trained parameters are sharded. "
            "Pass them to fully_shard as ignored_params."
        )
    if unhookable:
        obstacle = f"some trained parameters do not belong to linear layers ({listing(unhookable, 2)})"
        return CapturePlan(parameters, hookable, obstacle)

    mixing = _blocks_without_batch_axis(calls, rows)
    if not mixing:
        mixing = _blocks_with_gradient_beyond_first_row(calls, output_gradients)
    if mixing:
        return CapturePlan(parameters, hookable, f"some layers flatten or route the batch axis ({listing(mixing, 2)})")
    return CapturePlan(parameters, hookable)


@torch.enable_grad()
def batch_gradients(
    plan: CapturePlan,
    forward: Forward,
    projection: Projection = NO_PROJECTION,
    factors: Mapping[str, Factors] | None = None,
    token_masks: Sequence[Tensor] = (),
    transform: Callable[[str, Tensor], Tensor] | None = None,
) -> BatchGradients:
    """Run one forward and one backward pass, and return every row's gradient of every block.

    Args:
        plan: The plan from :func:`choose_capture_plan`. If it names an obstacle, the batch must have one row.
        forward: Runs the model and returns the losses to differentiate.
        projection: The projection of the gradients. The factors are summed from the projected vectors too.
        factors: Running Kronecker factors by block. The outer products of the finite rows' tokens, without padding,
            are added to their lower triangles in place.
        token_masks: Masks of shape ``(rows, tokens)`` that are false on padding. Each layer uses the masks whose
            number of tokens matches its input.
        transform: A function that changes the gradients before they are projected. It is called with a block's name
            and its full gradients, of shape ``(rows, out, in)``. The full gradients are formed one block at a time.
    """
    terms: list[GradientTerm] = []
    if plan.is_hooked:
        # Projecting the terms avoids forming the full gradients, but a transform needs the full gradients.
        term_projection = projection if transform is None else NO_PROJECTION
        (losses, targets), terms = _capture_terms(plan, forward, term_projection)
        named_blocks = _sum_terms(terms, block_shapes(plan.parameters, term_projection), losses)
    else:
        (losses, targets), row_blocks = _single_row_gradients(plan.parameters, forward)
        named_blocks = iter(row_blocks.items())

    blocks = {}
    for name, block in named_blocks:
        if transform is not None:
            block = transform(name, block)
        blocks[name] = projection.matrices(block, name)  # This leaves a block alone if its terms were projected.

    finite = losses.isfinite() & finite_rows(blocks)
    if factors:
        for term in terms:
            _add_to_factors(factors[term.block], term, finite, token_masks)
    return BatchGradients(losses.detach(), targets, blocks, finite)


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
    _, terms = _capture_terms(plan, forward, projection)
    for block, left, right in terms:
        if block in directions:
            # This is d_t^T V a_t for all positions at once. The index 0 takes the only row of the batch.
            by_position = ((left[0] @ directions[block][0].to(left)) * right[0]).sum(1).cpu()
            length = len(by_position)
            contributions[length] = contributions.get(length, 0) + by_position
    return contributions


def _capture_terms(plan: CapturePlan, forward: Forward, projection: Projection) -> tuple[RowLosses, list[GradientTerm]]:
    """Run the forward and the backward pass, and return the losses and a term for each call of a hooked layer."""
    recorder = CallRecorder(plan.layers)
    with recorder.hooked():
        losses, calls = recorder.record(forward)
        rows = len(losses.loss)
        if rows > 1 and (mixing := _blocks_without_batch_axis(calls, rows)):
            raise InputError(
                f"The layers of {listing(mixing, 2)} flattened or routed the batch axis in one batch and not in "
                "another. Set tokens_per_batch to 1, which captures one row at a time."
            )
        output_gradients = _differentiate(losses.loss.sum(), [call.output for call in calls])
    terms = [
        plan.gradient_term(call.block, call.inputs, gradient, rows, projection)
        for call, gradient in zip(calls, output_gradients, strict=True)
        if gradient is not None and gradient.numel()
    ]
    return losses, terms


def _sum_terms(
    terms: Sequence[GradientTerm], shapes: Mapping[str, Shape], losses: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Yield each block's name and its gradients. A block whose layer was never called gets zeros."""
    dtype = torch.promote_types(losses.dtype, torch.float32)
    terms_by_block = defaultdict(list)
    for term in terms:
        terms_by_block[term.block].append(term)
    for name, shape in shapes.items():
        block = losses.new_zeros(len(losses), *shape, dtype=dtype)
        for _, left, right in terms_by_block[name]:
            block.baddbmm_(left.mT.to(dtype), right.to(dtype))
        yield name, block


def _single_row_gradients(parameters: Parameters, forward: Forward) -> tuple[RowLosses, dict[str, Tensor]]:
    """Return the loss of a batch of one row, and its gradients from autograd, each of shape ``(1, out, in)``."""
    with requiring_grad(parameters.values()), non_reentrant_checkpointing():
        losses = forward()
        gradients = _differentiate(losses.loss.squeeze(0), list(parameters.values()))
    shapes = block_shapes(parameters)
    blocks = {}
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        blocks[name] = dense.reshape(1, *shapes[name]).to(torch.promote_types(dense.dtype, torch.float32))
    return losses, blocks


def _differentiate(loss: Tensor, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
    """Return the gradient of the loss at each tensor or gradient edge, or ``None`` where the loss does not use it."""
    if not loss.requires_grad or not inputs:
        raise InputError(
            "A row's loss does not depend on the parameters that are scored. Do not detach it in loss_fn, and "
            "unfreeze the layers that it comes from."
        )
    return torch.autograd.grad(loss, inputs, allow_unused=True)


def _blocks_without_batch_axis(calls: Sequence[LayerCall], rows: int) -> list[str]:
    """Return the blocks whose layer got an input that does not have one entry per row along its first axis."""
    return [call.block for call in calls if call.inputs.ndim < 2 or len(call.inputs) != rows]


def _blocks_with_gradient_beyond_first_row(
    calls: Sequence[LayerCall], output_gradients: Sequence[Tensor | None]
) -> list[str]:
    """Return the blocks whose layer has a nonzero output gradient at any row but the first."""
    return [
        call.block
        for call, gradient in zip(calls, output_gradients, strict=True)
        if gradient is not None and (gradient[1:].abs() > 0).any()
    ]


def _add_to_factors(factors: Factors, term: GradientTerm, is_finite: Tensor, token_masks: Sequence[Tensor]) -> None:
    """Add the outer products of a term's vectors to the factors, leaving out padding and non-finite rows."""
    is_counted = is_finite[:, None].expand(term.left.shape[:2])
    for mask in token_masks:
        if mask.shape == is_counted.shape:
            is_counted = is_counted & mask.bool()
    add_lower(factors.outputs, term.left[is_counted])
    add_lower(factors.inputs, term.right[is_counted])
