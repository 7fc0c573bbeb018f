"""Forward hooks that record what goes into linear layers, and where their output gradients can be read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_lora.core.rows import RowLosses
from lightning_lora.gradients.blocks import Parameters
from lightning_lora.gradients.checkpointing import non_reentrant_checkpointing

Forward = Callable[[], RowLosses]
"""A function that runs the model on one batch and returns a loss per row."""


class LayerCall(NamedTuple):
    """One call of a linear layer.

    Attributes:
        block: The name of the layer's weight or bias whose gradient is wanted.
        inputs: The layer's input, detached from the graph.
        output: The place in the autograd graph at which the gradient of the layer's output can be asked for.
    """

    block: str
    inputs: Tensor
    output: GradientEdge


class CallRecorder:
    """A recorder of the calls that a forward pass makes to some linear layers.

    The backward pass also has to run inside :meth:`hooked`. Activation checkpointing repeats parts of the forward
    pass then, and they have to build the same graph. Those repeated calls are not recorded.

    Args:
        layers: The layer to hook, by the name of the weight or bias whose gradient is wanted.
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._layers = layers
        self._calls: list[LayerCall] | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keep the hooks on the layers while the context is open."""
        with non_reentrant_checkpointing(), ExitStack() as hooks:
            for block, layer in self._layers.items():
                hook = partial(self._on_forward, block)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
            yield

    def record(self, forward: Forward) -> tuple[RowLosses, list[LayerCall]]:
        """Run ``forward``, and return its losses and the calls that it made, in order."""
        calls: list[LayerCall] = []
        self._calls = calls
        losses = forward()
        self._calls = None
        return losses, calls

    def _on_forward(
        self, block: str, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        if not output.requires_grad:  # A frozen layer's output may be the first tensor to need a gradient.
            output = output.detach().requires_grad_()
        # A linear layer may return a view, and an in-place operation on a view would route gradients around its edge.
        output = output.clone()
        if self._calls is not None:
            inputs = (*args, *kwargs.values())[0].detach()  # The one input may be passed by position or by keyword.
            if not layer.weight.requires_grad:  # Autograd does not need this input, so the model may overwrite it.
                inputs = inputs.clone()
            self._calls.append(LayerCall(block, inputs, get_gradient_edge(output)))
        return output


@contextmanager
def requiring_grad(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Turn ``requires_grad`` on for the parameters, and put each one's own setting back afterwards."""
    with ExitStack() as flags:
        for parameter in parameters:
            flags.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        yield


@contextmanager
def requiring_grad_outside_layers(parameters: Parameters, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Let each parameter require a gradient, except while its own layer runs.

    A parameter then gets a gradient only if something other than its layer reads it, which the layer's hook would miss.
    """

    def set_requires_grad(parameter: nn.Parameter, value: bool, *_hook_arguments: Any) -> None:
        parameter.requires_grad_(value)

    with requiring_grad(parameters.values()), ExitStack() as hooks:
        for name in parameters.keys() & layers.keys():
            turn_off = partial(set_requires_grad, parameters[name], False)
            turn_on = partial(set_requires_grad, parameters[name], True)
            hooks.enter_context(layers[name].register_forward_pre_hook(turn_off))
            # Activation checkpointing stops a recomputation early by raising an exception, hence `always_call`.
            hooks.enter_context(layers[name].register_forward_hook(turn_on, always_call=True))
        yield
