"""Starting a classifier from a base that has a trained head, whose outputs may stand for other classes."""

from collections.abc import Sequence

import torch
from torch import nn

from lightning_lora.core.data_settings import class_key


def output_order(classes: Sequence[str], of_head: Sequence[str]) -> list[int] | None:
    """The head's output for each class, if it has the same classes in any order and spelling.

    >>> output_order(["negative", "positive"], ["POSITIVE", "NEGATIVE"])
    [1, 0]
    """
    for spelling in (str, class_key):
        ours, theirs = list(map(spelling, classes)), list(map(spelling, of_head))
        if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
            return [theirs.index(name) for name in ours]
    return None


@torch.no_grad()
def reorder_outputs(layer: nn.Linear, order: list[int] | None) -> None:
    """Put the layer's outputs in this order. Without one, what it has learnt would mislead, so it starts from zero."""
    for parameter in layer.parameters():
        parameter.copy_(torch.zeros_like(parameter) if order is None else parameter[order])


def output_layer(model: nn.Module, outputs: int) -> nn.Linear | None:
    """The last trained linear layer that has so many outputs."""
    trained = (layer for layer in _layers_with(model, outputs).values() if layer.weight.requires_grad)
    return next(trained, None)


def original_output_layer(model: nn.Module, outputs: int) -> nn.Linear | None:
    """The base's own copy of that layer, which peft keeps and which answers when the adapter is off."""
    originals = (layer for name, layer in _layers_with(model, outputs).items() if "original_module" in name.split("."))
    return next(originals, None)


def _layers_with(model: nn.Module, outputs: int) -> dict[str, nn.Linear]:
    """The linear layers that have so many outputs, by name, with the last one first."""
    modules = reversed(list(model.named_modules()))
    return {name: layer for name, layer in modules if isinstance(layer, nn.Linear) and layer.out_features == outputs}
