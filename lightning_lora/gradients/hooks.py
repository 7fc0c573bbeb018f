"""Forward hooks that hand a linear layer's input and output gradient to a function, during the backward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lora.compat.torch import non_reentrant_checkpointing
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import RowLosses
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import Parameters

Forward = Callable[[], RowLosses]
"""A function that runs the model on one batch and returns a loss per row."""


OnBackward = Callable[[int, Tensor, Tensor], None]
"""A function that gets the number of a layer's call, the layer's input and the gradient of its output."""


class LayerCall(NamedTuple):
    """One call of a linear layer.

    Attributes:
        block: The name of the layer's weight or bias whose gradient is wanted.
        input_shape: The shape of the layer's input.
        dtype: The type of the layer's output.
    """

    block: str
    input_shape: torch.Size
    dtype: torch.dtype


class GradientHook(torch.autograd.Function):
    """The identity on a layer's output, whose backward pass hands the layer's input and output gradient to a function.

    The input is saved through autograd, so activation checkpointing drops and recomputes it like any other activation.
    Differentiating by ``anchor``, a tensor that has no effect on the output, runs the hook for its own sake.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, inputs: Tensor, on_backward: Callable[[Tensor, Tensor], None], anchor: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.on_backward = on_backward
        # Returning `output` itself would make a view, which the model could not change in place. Detaching avoids
        # that without copying the values.
        return output.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(output_gradients.device.type, enabled=False):
            ctx.on_backward(*ctx.saved_tensors, output_gradients)
        return output_gradients, None, None, None


class CallRecorder:
    """A recorder of the calls that a forward pass makes to some linear layers, which a backward pass then visits.

    Both passes have to run inside :meth:`hooked`. Activation checkpointing repeats parts of the forward pass during
    the backward pass, and they have to build the same graph. Those repeated calls are not recorded.

    Args:
        layers: The layer to hook, by the name of the weight or bias whose gradient is wanted.

    Attributes:
        calls: The calls of the forward pass, in order.
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.calls: list[LayerCall] = []
        self._layers = layers
        self._anchor = torch.zeros((), requires_grad=True)
        self._is_recording = False
        self._on_backward: OnBackward | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keep the hooks on the layers while the context is open."""
        with non_reentrant_checkpointing(), ExitStack() as hooks:
            for block, layer in self._layers.items():
                hook = partial(self._on_forward, block)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
            yield

    def record(self, forward: Forward) -> RowLosses:
        """Run ``forward``, note its calls, and return its losses."""
        self._is_recording = True
        losses = forward()
        self._is_recording = False
        return losses

    def backward(
        self, loss: Tensor, on_backward: OnBackward, inputs: Sequence[Tensor] = (), retain_graph: bool = False
    ) -> Sequence[Tensor | None]:
        """Differentiate a scalar loss, and call ``on_backward`` for each call that it depends on.

        Returns:
            The gradient at each of ``inputs``, or ``None`` where the loss does not use it.
        """
        require_gradient(loss, has_inputs=bool(self.calls or inputs))
        with ExitStack() as changes:
            # The graph refers to this recorder, so the function is dropped again with all that it holds.
            set_temporarily(changes, self, "_on_backward", on_backward)
            return torch.autograd.grad(loss, [self._anchor, *inputs], allow_unused=True, retain_graph=retain_graph)[1:]

    def _on_forward(
        self, block: str, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        inputs = (*args, *kwargs.values())[0].detach()  # The one input may be passed by position or by keyword.
        # Under autocast, the layer has read its input in the output's type. Autograd does not need the input of a
        # frozen layer, so the model may overwrite that.
        inputs = inputs.to(output.dtype, copy=not layer.weight.requires_grad)
        visit = partial(self._visit, len(self.calls))
        if self._is_recording:
            self.calls.append(LayerCall(block, inputs.shape, output.dtype))
        return GradientHook.apply(output, inputs, visit, self._anchor)

    def _visit(self, call: int, inputs: Tensor, output_gradients: Tensor) -> None:
        if self._on_backward is not None and output_gradients.numel():
            self._on_backward(call, inputs, output_gradients)


def require_gradient(loss: Tensor, has_inputs: bool = True) -> None:
    """Raise ``InputError`` if there is nothing to differentiate the loss by."""
    if not loss.requires_grad or not has_inputs:
        raise InputError(
            "A row's loss does not depend on the parameters that are scored. Do not detach it in loss_fn, and "
            "unfreeze the layers that it comes from."
        )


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
