"""Blocks, the trainable matrices of a model, and streams of their per-row gradients."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.files import fingerprint

Blocks = Mapping[str, Tensor]
"""A block's name -> its gradients, ``(rows, out, in)``."""

GradientStream = Iterable[Blocks]
"""Gradients, some rows at a time. It can be read again, and gives the same rows in the same order, at least once."""

_VALUES_PER_BLOCK_OF_A_CHUNK = 2**22


class Factors(NamedTuple):
    """A block's Kronecker factors: sums over tokens of the outer products of output gradients and of inputs."""

    outputs: Tensor
    inputs: Tensor


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def block_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Each block's ``(out, in)``. A vector counts as one column."""
    return {
        name: (math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:]))
        for name, parameter in trainable_parameters(model).items()
    }


def values_per_row(model: nn.Module) -> int:
    """The size of one row's gradient."""
    return sum(parameter.numel() for parameter in trainable_parameters(model).values())


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The layer of each block that is the weight or the bias of a plain linear layer and of nothing else."""
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    names = {id(parameter): name for name, parameter in trainable_parameters(model).items()}
    return {
        names[id(parameter)]: module
        for module in model.modules()
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        for parameter in (module.weight, module.bias)
        if id(parameter) in names and owners[id(parameter)] == 1
    }


def row_count(blocks: Blocks) -> int:
    return len(next(iter(blocks.values())))


def in_chunks(blocks: Blocks) -> list[Blocks]:
    """Gradients that are in memory as a stream of views, each small enough to work on."""
    step = max(64, _VALUES_PER_BLOCK_OF_A_CHUNK // max(math.prod(block.shape[1:]) for block in blocks.values()))
    starts = range(0, max(row_count(blocks), 1), step)
    return [{name: block[start : start + step] for name, block in blocks.items()} for start in starts]


def finite_rows(blocks: Blocks) -> Tensor:
    """Which rows have no NaN or infinity in any block."""
    first, *rest = (block.flatten(1).isfinite().all(1) for block in blocks.values())
    for finite in rest:
        first &= finite
    return first


def model_fingerprint(model: nn.Module) -> str:
    """A digest of the trained weights, and of the names and shapes of the frozen ones."""
    architecture = str([(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()])
    trained = trainable_parameters(model).values()
    return fingerprint(architecture, *(p.full_tensor() if isinstance(p, DTensor) else p for p in trained))
