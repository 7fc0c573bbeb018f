"""Every row's gradient from one batched backward pass.

With inputs ``a_t`` and output gradients ``d_t`` at token ``t``, a row's gradient of a linear layer is
``sum_t d_t a_t^T``. Rows do not interact, so the backward pass of the *sum* of their losses holds each row's own
``d_t``. Only ``torch.autograd.grad`` is used: ``.grad`` is untouched, and DDP's reducer never sees the pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor

from lightning_lora.errors import InputError, listing
from lightning_lora.gradients.blocks import Factors, block_shapes, finite_rows, linear_layers, trainable_parameters
from lightning_lora.rows import RowLosses

Forward = Callable[[], RowLosses]
"""Runs the model on one batch and returns a loss per row."""


class _Call(NamedTuple):
    block: str
    inputs: Tensor
    output: GradientEdge


@dataclass(frozen=True)
class Method:
    """How a model's per-row gradients can be had.

    Attributes:
        layers: The layer of every block, to be hooked. Empty if some block is not an ordinary linear layer:
            autograd then differentiates the parameters themselves.
        obstacle: Why rows have to go one at a time, or ``None`` if they can share a batch.
    """

    layers: Mapping[str, nn.Linear]
    obstacle: str | None = None


@dataclass(frozen=True)
class BatchGradients:
    """The losses and gradients of a batch, and which of its rows are ``finite`` in both."""

    losses: Tensor
    targets: Tensor
    blocks: dict[str, Tensor]
    finite: Tensor


def choose_method(model: nn.Module, forward: Forward, rows: int) -> Method:
    """Watch one forward pass over ``rows`` rows, at least two, and pick the fastest method that is right."""
    layers = linear_layers(model)
    with _recorded(layers) as calls:
        forward()
    # A layer that was not called may still have had its weight read directly.
    called = {call.block for call in calls}
    parameters = trainable_parameters(model)
    if others := [name for name in parameters if name not in called]:
        if any(isinstance(parameter, DTensor) for parameter in parameters.values()):
            raise InputError(
                f"Cannot capture the gradients of {listing(others, 2)} while the trained parameters are sharded. "
                "Pass them to fully_shard as ignored_params."
            )
        return Method({}, f"some trained parameters do not belong to linear layers ({listing(others, 2)})")
    if mixed := _blocks_that_mix_rows(calls, rows):
        return Method(layers, f"some layers flatten or route the batch axis ({listing(mixed, 2)})")
    return Method(layers)


def batch_gradients(
    model: nn.Module,
    method: Method,
    forward: Forward,
    factors: Mapping[str, Factors] | None = None,
    token_masks: Sequence[Tensor] = (),
) -> BatchGradients:
    """Run one forward and one backward pass, and return every row's gradient of every block.

    Args:
        model: Holds the blocks.
        method: From :func:`choose_method`. If it names an obstacle, the batch must have one row.
        forward: Gives the losses to differentiate.
        factors: Running sums, to which the real tokens of the finite rows are added in place.
        token_masks: Each ``(rows, tokens)``, false on padding. A layer takes the one that is as wide as its input.
    """
    # The hooks are gone before the backward pass, so what activation checkpointing recomputes is not recorded.
    with _recorded(method.layers) as calls:
        losses, targets = forward()
    rows, shapes = len(losses), block_shapes(model)
    dtype = torch.promote_types(losses.dtype, torch.float32)
    blocks = {name: losses.new_zeros(rows, *shape, dtype=dtype) for name, shape in shapes.items()}

    terms = []
    if method.layers:
        for block, inputs, deltas in _backward(calls, losses):
            inputs, deltas = (tensor.reshape(rows, -1, tensor.shape[-1]).to(dtype) for tensor in (inputs, deltas))
            blocks[block].baddbmm_(deltas.mT, inputs)
            terms.append((block, inputs, deltas))
    else:
        parameters = list(trainable_parameters(model).values())
        gradients = torch.autograd.grad(losses.squeeze(0), parameters, materialize_grads=True)
        for stored, gradient in zip(blocks.values(), gradients, strict=True):
            stored.copy_(gradient.reshape(stored.shape))

    finite = losses.isfinite() & finite_rows(blocks)
    if factors:
        for block, inputs, deltas in terms:
            _add_tokens(factors[block], deltas, inputs, finite, token_masks)
    return BatchGradients(losses.detach(), targets, blocks, finite)


@contextmanager
def _recorded(layers: Mapping[str, nn.Linear]) -> Iterator[list[_Call]]:
    calls: list[_Call] = []

    def record(block: str, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        # An in-place operation on a view, which a linear layer may return, would route gradients around its edge.
        output = output.clone()
        # A bias is a weight on an input that is always 1.
        inputs = torch.ones_like(args[0][..., :1]) if block.rpartition(".")[2] == "bias" else args[0].detach()
        calls.append(_Call(block, inputs, get_gradient_edge(output)))
        return output

    with ExitStack() as hooks:
        for block, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(record, block)))
        yield calls


def _blocks_that_mix_rows(calls: list[_Call], rows: int) -> list[str]:
    return [call.block for call in calls if call.inputs.ndim < 2 or len(call.inputs) != rows]


def _backward(calls: list[_Call], losses: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each call's block, inputs and output gradients."""
    if len(losses) > 1 and (mixed := _blocks_that_mix_rows(calls, len(losses))):
        raise InputError(
            f"{listing(mixed, 2)} flattened or routed the batch axis in one batch and not in another. "
            "Set tokens_per_batch to 1, which captures one row at a time."
        )
    deltas = torch.autograd.grad(losses.sum(), [call.output for call in calls], allow_unused=True)
    for call, delta in zip(calls, deltas, strict=True):
        if delta is not None and delta.numel():
            yield call.block, call.inputs, delta


def _add_tokens(factors: Factors, deltas: Tensor, inputs: Tensor, rows: Tensor, masks: Sequence[Tensor]) -> None:
    kept = rows[:, None].expand(inputs.shape[:2])
    for mask in masks:
        if mask.shape == kept.shape:
            kept = kept & mask.bool()
    for total, vectors in zip(factors, (deltas[kept], inputs[kept]), strict=True):
        total += (vectors.T @ vectors).to(total.device)
