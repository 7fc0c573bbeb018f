"""The parameters of a model whose gradients are taken, and the tensors that training changes.

A *block* is one parameter seen as a matrix of shape ``(out, in)``. Curvature is estimated for each block on its own.
A *row* is always one example of the data, and never a row of such a matrix.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.gradients.projection import NO_PROJECTION, Projection, Shape

Blocks = Mapping[str, Tensor]
"""Per-row gradients by parameter name, each of shape ``(rows, out, in)``."""

Parameters = Mapping[str, nn.Parameter]


class Factors(NamedTuple):
    """The two Kronecker factors of a block's curvature.

    Attributes:
        outputs: The sum over tokens of ``d d^T`` for the layer's output gradient ``d``, of shape ``(out, out)``.
        inputs: The sum over tokens of ``a a^T`` for the layer's input ``a``, of shape ``(in, in)``.
    """

    outputs: Tensor
    inputs: Tensor

    @staticmethod
    def zeros(shape: Sequence[int], device: torch.device) -> "Factors":
        """Return empty sums, in float64, for a block of shape ``(out, in)``."""
        return Factors(*(torch.zeros(size, size, dtype=torch.float64, device=device) for size in shape))


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def has_sharded_parameters(model: nn.Module) -> bool:
    """Return whether the model is sharded, so that all ranks have to run it the same number of times."""
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def block_shapes(parameters: Parameters, projection: Projection = NO_PROJECTION) -> dict[str, Shape]:
    """Return each block's shape ``(out, in)`` after the projection. A vector counts as a matrix of one column."""
    shapes = {}
    for name, parameter in parameters.items():
        outputs = math.prod(parameter.shape[:1])  # A product of no sizes is 1, so a scalar has the shape (1, 1).
        inputs = math.prod(parameter.shape[1:])
        shapes[name] = projection.shape((outputs, inputs))
    return shapes


def is_linear(layer: nn.Module) -> bool:
    """Return whether the layer computes nothing but ``x W^T + b``.

    A subclass of ``nn.Linear`` that overrides ``forward`` may compute anything, so it does not count.
    """
    is_plain = type(layer).forward is nn.Linear.forward
    return is_transposed(layer) or (isinstance(layer, nn.Linear) and is_plain)


def is_transposed(layer: nn.Module) -> bool:
    """Return whether the layer is transformers' ``Conv1D``, GPT-2's linear layer with a weight of ``(in, out)``."""
    cls = type(layer)
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def linear_layers(model: nn.Module, parameters: Parameters) -> dict[str, nn.Module]:
    """Return the linear layer that each parameter belongs to, by parameter name.

    Parameters of other kinds of layer are left out, and so are parameters that several layers share.
    """
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    names = {id(parameter): name for name, parameter in parameters.items()}
    return {
        names[id(parameter)]: module
        for module in filter(is_linear, model.modules())
        for parameter in (module.weight, module.bias)
        if id(parameter) in names and owners[id(parameter)] == 1
    }


def row_count(blocks: Blocks) -> int:
    """Return the number of rows that the blocks hold gradients for."""
    return len(next(iter(blocks.values())))


def finite_rows(blocks: Blocks) -> Tensor:
    """Return a mask of shape ``(rows,)`` that is true for the rows with no NaN or infinity in any block."""
    # A NaN or an infinity survives a sum, and summing is many times faster than testing each value.
    return torch.stack([block.flatten(1).sum(1) for block in blocks.values()]).isfinite().all(0)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that training changes, such as the running mean of batch normalisation, by name."""
    return {
        f"{name}.{key}": buffer
        for name, layer in model.named_modules()
        if getattr(layer, "track_running_stats", False)
        for key, buffer in layer.named_buffers(recurse=False)
    }


def learnt_names(model: nn.Module) -> list[str]:
    """Return the names of all the tensors that training changes."""
    return [*trainable_parameters(model), *running_statistics(model)]


def learnt_state(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of all the tensors that training changes, or of those with these ``names``."""
    tensors = dict(model.named_parameters()) | running_statistics(model)
    names = learnt_names(model) if names is None else names
    return {name: tensors[name].detach().to("cpu", copy=True) for name in names}


@torch.no_grad()
def restore_learnt_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy what :func:`learnt_state` returned into the model's own tensors."""
    tensors = dict(model.named_parameters()) | running_statistics(model)
    for name, values in state.items():
        tensors[name].copy_(values)


def scales_and_statistics_fingerprint(model: nn.Module) -> str:
    """Return a digest of the two things besides the parameters that a model's gradients depend on.

    They are the factor by which each adapter layer multiplies its update (``lora_alpha / r``), and the running
    statistics of layers such as batch normalisation.
    """
    scalings = (vars(layer).get("scaling") for layer in model.modules())
    scales = [list(scaling.values()) for scaling in scalings if isinstance(scaling, dict)]
    return fingerprint(str(scales), *running_statistics(model).values())


def model_fingerprint(model: nn.Module, scored: Parameters | None = None) -> str:
    """Return a digest that changes when the model is trained or its architecture changes.

    The digest covers the name and shape of every parameter, and the values of the trainable parameters. ``scored``
    holds the parameters whose gradients are taken. Their values are covered too, even if they are frozen.
    """
    architecture = str([(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()])
    scored_names = scored or ()
    covered = (tensor for name, tensor in model.named_parameters() if tensor.requires_grad or name in scored_names)
    gathered = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in covered)
    return fingerprint(architecture, *gathered)
