"""Every row's gradient from one batched backward pass.

With inputs ``a_t`` and output gradients ``d_t`` at token ``t``, a row's gradient of a linear layer is
``sum_t d_t a_t^T``. Rows do not interact, so the backward pass of the *sum* of their losses holds each row's own
``d_t``. Only ``torch.autograd.grad`` is used: ``.grad`` is untouched, and DDP's reducer never sees the pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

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
from lightning_lora.gradients.outer_products import add_lower
from lightning_lora.gradients.projection import WHOLE, Projection, Shape

Forward = Callable[[], RowLosses]
"""Runs the model on one batch and returns a loss per row."""


class _Call(NamedTuple):
    block: str
    inputs: Tensor
    output: GradientEdge


class Term(NamedTuple):
    """One call of a layer adds ``left^T right`` to each row's block. Both are ``(rows, tokens, side)``."""

    block: str
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class CapturePlan:
    """How the per-row gradients of some of a model's ``parameters`` can be had.

    Attributes:
        layers: The layer of each block that is an ordinary linear one, to be hooked.
        obstacle: Why rows have to go one at a time, or ``None`` if they can share a batch.
    """

    parameters: Parameters
    layers: Mapping[str, nn.Module]
    obstacle: str | None = None

    @property
    def is_hooked(self) -> bool:
        """Whether every block has such a layer. If not, autograd differentiates the parameters themselves."""
        return len(self.layers) == len(self.parameters)

    def term(self, block: str, inputs: Tensor, deltas: Tensor, rows: int, projection: Projection) -> Term:
        """From a layer's inputs and output gradients, in float32 at least."""
        dtype, layer = torch.promote_types(deltas.dtype, torch.float32), self.layers[block]
        if self.parameters[block].ndim == 1:  # A bias is a weight on an input that is always 1.
            inputs = torch.ones_like(inputs[..., :1])
        elif is_transposed(layer):
            inputs, deltas = deltas, inputs
        sides = (side.reshape(rows, -1, side.shape[-1]).to(dtype) for side in (deltas, inputs))
        return Term(block, *(projection.vectors(side, block, axis) for axis, side in enumerate(sides)))


@dataclass(frozen=True)
class BatchGradients:
    """The losses and gradients of a batch, and which of its rows are ``finite`` in both."""

    losses: Tensor
    targets: Tensor
    blocks: dict[str, Tensor]
    finite: Tensor


@torch.enable_grad()
def choose_capture_plan(model: nn.Module, parameters: Parameters, forward: Forward, rows: int) -> CapturePlan:
    """Watch one pass over ``rows`` rows, at least two, and pick the fastest method that is right."""
    layers = linear_layers(model, parameters)
    local = {name: parameter for name, parameter in parameters.items() if not isinstance(parameter, DTensor)}
    with _only_outside_layers(local, layers), _recording(layers) as record:
        found, calls = record(forward)
        # The first row's loss alone shows whether it reaches the others' places in a layer.
        gradients = _gradients(found.loss[0], [*(call.output for call in calls), *local.values()])
    deltas, direct = gradients[: len(calls)], dict(zip(local, gradients[len(calls) :], strict=True))
    layers = {call.block: layers[call.block] for call in calls if direct.get(call.block) is None}
    if others := [name for name in parameters if name not in layers]:
        if len(local) < len(parameters):
            raise InputError(
                f"Cannot capture the gradients of {listing(others, 2)} while the trained parameters are sharded. "
                "Pass them to fully_shard as ignored_params."
            )
        obstacle = f"some trained parameters do not belong to linear layers ({listing(others, 2)})"
        return CapturePlan(parameters, layers, obstacle)
    mixed = _blocks_that_mix_rows(calls, rows) or [
        call.block
        for call, delta in zip(calls, deltas, strict=True)
        if delta is not None and (delta[1:].abs() > 0).any()
    ]
    if mixed:
        return CapturePlan(parameters, layers, f"some layers flatten or route the batch axis ({listing(mixed, 2)})")
    return CapturePlan(parameters, layers)


@torch.enable_grad()
def batch_gradients(
    method: CapturePlan,
    forward: Forward,
    projection: Projection = WHOLE,
    factors: Mapping[str, Factors] | None = None,
    token_masks: Sequence[Tensor] = (),
    change: Callable[[str, Tensor], Tensor] | None = None,
) -> BatchGradients:
    """Run one forward and one backward pass, and return every row's gradient of every block.

    Args:
        method: From :func:`choose_capture_plan`. If it names an obstacle, the batch must have one row.
        forward: Gives the losses to differentiate.
        projection: Of the gradients, and of the factors with them.
        factors: Running sums, to whose lower triangles the real tokens of the finite rows are added in place.
        token_masks: Each ``(rows, tokens)``, false on padding. A layer takes the one that is as wide as its input.
        change: Takes a block's name and its whole gradients, which are then formed one block at a time, and gives
            what is to be projected in their place.
    """
    early = projection if change is None and method.is_hooked else WHOLE
    if method.is_hooked:
        (losses, targets), terms = _terms(method, forward, early)
        formed = _products(terms, block_shapes(method.parameters, early), losses)
    else:
        (losses, targets), whole = _of_parameters(method.parameters, forward)
        formed, terms = iter(whole.items()), []
    # A side that is already short is not projected again.
    blocks = {name: projection.matrices(change(name, block) if change else block, name) for name, block in formed}

    finite = losses.isfinite() & finite_rows(blocks)
    if factors:
        for term in terms:
            _add_tokens(factors[term.block], term, finite, token_masks)
    return BatchGradients(losses.detach(), targets, blocks, finite)


@torch.enable_grad()
def token_shares(
    method: CapturePlan, forward: Forward, directions: Blocks, projection: Projection
) -> dict[int, Tensor]:
    """For a batch of one row: each position's part of its gradient's inner product with one row of ``directions``.

    Layers that see sequences of the same length add up, under that length. Blocks that are not hooked are left out.
    """
    shares: dict[int, Tensor] = {}
    for block, left, right in _terms(method, forward, projection)[1] if method.layers else ():
        if block in directions:
            share = ((left[0] @ directions[block][0].to(left)) * right[0]).sum(1).cpu()
            shares[len(share)] = shares.get(len(share), 0) + share
    return shares


def _terms(method: CapturePlan, forward: Forward, projection: Projection) -> tuple[RowLosses, list[Term]]:
    with _recording(method.layers) as record:
        found, calls = record(forward)
        rows = len(found.loss)
        if rows > 1 and (mixed := _blocks_that_mix_rows(calls, rows)):
            raise InputError(
                f"{listing(mixed, 2)} flattened or routed the batch axis in one batch and not in another. "
                "Set tokens_per_batch to 1, which captures one row at a time."
            )
        deltas = _gradients(found.loss.sum(), [call.output for call in calls])
    return found, [
        method.term(call.block, call.inputs, delta, rows, projection)
        for call, delta in zip(calls, deltas, strict=True)
        if delta is not None and delta.numel()
    ]


def _products(terms: Sequence[Term], shapes: Mapping[str, Shape], losses: Tensor) -> Iterator[tuple[str, Tensor]]:
    dtype, by_block = torch.promote_types(losses.dtype, torch.float32), defaultdict(list)
    for term in terms:
        by_block[term.block].append(term)
    for name, shape in shapes.items():
        block = losses.new_zeros(len(losses), *shape, dtype=dtype)
        for _, left, right in by_block[name]:
            block.baddbmm_(left.mT.to(dtype), right.to(dtype))
        yield name, block


def _of_parameters(parameters: Parameters, forward: Forward) -> tuple[RowLosses, dict[str, Tensor]]:
    with _differentiable(parameters.values()), _without_reentry():
        found = forward()
        gradients = _gradients(found.loss.squeeze(0), list(parameters.values()))
    blocks, shapes = {}, block_shapes(parameters)
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        whole = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        blocks[name] = whole.reshape(1, *shapes[name]).to(torch.promote_types(whole.dtype, torch.float32))
    return found, blocks


def _gradients(loss: Tensor, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
    if not loss.requires_grad or not inputs:
        raise InputError(
            "A row's loss does not depend on the parameters that are scored. Do not detach it in loss_fn, and "
            "unfreeze the layers that it comes from."
        )
    return torch.autograd.grad(loss, inputs, allow_unused=True)


@contextmanager
def _differentiable(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    with ExitStack() as flags:
        for parameter in parameters:
            flags.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        yield


@contextmanager
def _only_outside_layers(parameters: Parameters, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """A parameter then has a gradient only if something reads it besides its own layer, which no hook would see."""

    def switch(parameter: nn.Parameter, is_on: bool, *_: Any) -> None:
        parameter.requires_grad_(is_on)

    with _differentiable(parameters.values()), ExitStack() as hooks:
        for name in parameters.keys() & layers.keys():
            hooks.enter_context(layers[name].register_forward_pre_hook(partial(switch, parameters[name], False)))
            # Also when activation checkpointing stops a recomputation early.
            after = partial(switch, parameters[name], True)
            hooks.enter_context(layers[name].register_forward_hook(after, always_call=True))
        yield


@contextmanager
def _without_reentry() -> Iterator[None]:
    """Reentrant checkpointing hides its layers from ``torch.autograd.grad``, so the other kind stands in for it."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    with patch.object(CheckpointFunction, "apply", apply):
        yield


@contextmanager
def _recording(layers: Mapping[str, nn.Module]) -> Iterator[Callable[[Forward], tuple[RowLosses, list[_Call]]]]:
    """Gives a function that runs a forward pass and lists its calls. The backward pass belongs in the block too.

    What activation checkpointing recomputes there has to build the same graph, and is not listed.
    """
    listening: list[list[_Call]] = []

    def hook(block: str, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        # An in-place operation on a view, which a linear layer may return, would route gradients around its edge.
        # A frozen layer's output may be the first to need a gradient, and its input may be overwritten.
        output = (output if output.requires_grad else output.detach().requires_grad_()).clone()
        for calls in listening:
            inputs = (*args, *kwargs.values())[0].detach()
            calls.append(
                _Call(block, inputs if layer.weight.requires_grad else inputs.clone(), get_gradient_edge(output))
            )
        return output

    def record(forward: Forward) -> tuple[RowLosses, list[_Call]]:
        listening.append([])
        return forward(), listening.pop()

    with _without_reentry(), ExitStack() as hooks:
        for block, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, block), with_kwargs=True, prepend=True))
        yield record


def _blocks_that_mix_rows(calls: list[_Call], rows: int) -> list[str]:
    return [call.block for call in calls if call.inputs.ndim < 2 or len(call.inputs) != rows]


def _add_tokens(factors: Factors, term: Term, rows: Tensor, masks: Sequence[Tensor]) -> None:
    kept = rows[:, None].expand(term.left.shape[:2])
    for mask in masks:
        if mask.shape == kept.shape:
            kept = kept & mask.bool()
    for total, vectors in zip(factors, (term.left[kept], term.right[kept]), strict=True):
        add_lower(total, vectors)
