"""Blocks, the matrices of a model whose gradients are taken."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.gradients.projection import WHOLE, Projection, Shape

Blocks = Mapping[str, Tensor]
"""A block's name -> its gradients, ``(rows, out, in)``."""

Parameters = Mapping[str, nn.Parameter]


class Factors(NamedTuple):
    """A block's Kronecker factors: sums over tokens of the outer products of output gradients and of inputs."""

    outputs: Tensor
    inputs: Tensor


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def block_shapes(parameters: Parameters, projection: Projection = WHOLE) -> dict[str, Shape]:
    """Each block's ``(out, in)``. A vector counts as one column."""
    return {
        name: projection.shape((math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:])))
        for name, parameter in parameters.items()
    }


def is_linear(layer: nn.Module) -> bool:
    """Return whether the layer is a plain linear one. A subclass that overrides ``forward`` may compute anything."""
    is_plain = type(layer).forward is nn.Linear.forward
    return is_transposed(layer) or (isinstance(layer, nn.Linear) and is_plain)


def is_transposed(layer: nn.Module) -> bool:
    """transformers' ``Conv1D``, as in GPT-2, is a linear layer whose weight is ``(in, out)``."""
    cls = type(layer)
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def linear_layers(model: nn.Module, parameters: Parameters) -> dict[str, nn.Module]:
    """The layer of each block that is the weight or the bias of a plain linear layer and of nothing else."""
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    names = {id(parameter): name for name, parameter in parameters.items()}
    return {
        names[id(parameter)]: module
        for module in filter(is_linear, model.modules())
        for parameter in (module.weight, module.bias)
        if id(parameter) in names and owners[id(parameter)] == 1
    }


def row_count(blocks: Blocks) -> int:
    return len(next(iter(blocks.values())))


def finite_rows(blocks: Blocks) -> Tensor:
    """Which rows have no NaN or infinity in any block."""
    # A sum keeps either, and is many times faster than a test of each value.
    return torch.stack([block.flatten(1).sum(1) for block in blocks.values()]).isfinite().all(0)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that training changes, as in batch normalisation."""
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


def scale_fingerprint(model: nn.Module) -> str:
    """A digest of what is no parameter and changes the gradients: adapters' scales, and running statistics."""
    scales = [scale for layer in model.modules() if isinstance(scale := vars(layer).get("scaling"), dict)]
    return fingerprint(str([list(scale.values()) for scale in scales]), *running_statistics(model).values())


def model_fingerprint(model: nn.Module, scored: Parameters | None = None) -> str:
    """A digest of the weights that are trained or ``scored``, and of the names and shapes of the others."""
    architecture = str([(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()])
    trained = (p for name, p in model.named_parameters() if p.requires_grad or name in (scored or ()))
    return fingerprint(architecture, *(p.full_tensor() if isinstance(p, DTensor) else p for p in trained))
