"""Starting a classifier from a base that has a trained head, whose outputs may stand for other classes."""

from collections.abc import Sequence

import torch
from torch import nn

from lightning_lora.core.class_names import class_key


def output_order(classes: Sequence[str], head_classes: Sequence[str]) -> list[int] | None:
    """Return the index of the head's output for each class, or ``None`` if the head has other classes.

    The order and the spelling of the names may differ. Exact names are tried first, and then normalised ones.

    >>> output_order(["negative", "positive"], ["POSITIVE", "NEGATIVE"])
    [1, 0]
    """
    for spelling in (str, class_key):
        names = [spelling(name) for name in classes]
        head_names = [spelling(name) for name in head_classes]
        if sorted(names) == sorted(head_names) and len(set(names)) == len(names):
            return [head_names.index(name) for name in names]
    return None


@torch.no_grad()
def reorder_outputs(layer: nn.Linear, order: list[int] | None) -> None:
    """Put the layer's outputs in this order, in place.

    An ``order`` of ``None`` means that the outputs stand for other classes, and sets the layer's parameters to zero.
    """
    for parameter in layer.parameters():
        parameter.copy_(torch.zeros_like(parameter) if order is None else parameter[order])


def output_layer(model: nn.Module, outputs: int) -> nn.Linear | None:
    """Return the last trainable linear layer that has this number of outputs."""
    trained = (layer for layer in _layers_with(model, outputs).values() if layer.weight.requires_grad)
    return next(trained, None)


def original_output_layer(model: nn.Module, outputs: int) -> nn.Linear | None:
    """Return the base's own output layer, which peft keeps and uses while the adapter is switched off."""
    originals = (layer for name, layer in _layers_with(model, outputs).items() if "original_module" in name.split("."))
    return next(originals, None)


def _layers_with(model: nn.Module, outputs: int) -> dict[str, nn.Linear]:
    """Return the linear layers that have this number of outputs, by name, with the last one first."""
    modules = reversed(list(model.named_modules()))
    return {name: layer for name, layer in modules if isinstance(layer, nn.Linear) and layer.out_features == outputs}
