"""What a client's round changed, and how far an aggregation is from the mean of that."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_lora.federated.arrays import (
    Arrays,
    Client,
    Upload,
    adapter_of,
    as_correction,
    change_of,
    correction_of,
    whole_names,
)
from lightning_lora.federated.lowrank import stacked


def update_of(upload: Upload, start: Arrays) -> dict[str, Tensor]:
    """As far as it was sent: each layer's change as a correction, and the other parameters' differences."""
    arrays = {**start, **upload.arrays}
    update = {name: arrays[name] - start[name] for name in whole_names(start)}
    for layer, scale in upload.client.scales.items():
        before, after = adapter_of(start, layer, -scale), adapter_of(arrays, layer, scale, len(start[f"{layer}/B"]))
        update |= as_correction(layer, stacked([after, before]) if before.left.any() else after)
    return update


def length_of(update: Arrays, layers: Sequence[str]) -> float:
    squares = sum(correction_of(update, layer).squared_norm() for layer in layers)
    return math.sqrt(squares + sum(float(update[name].double().square().sum()) for name in whole_names(update)))


def aggregation_error(
    before: Arrays, after: Arrays, everyone: Client, updates: Sequence[Arrays], weights: Sequence[float]
) -> float:
    """The distance of the global model's step from the exact mean update, over that one's length, in all layers."""
    error = total = 0.0
    for layer, scale in everyone.scales.items():
        mean = stacked(correction_of(update, layer).scaled(w) for update, w in zip(updates, weights, strict=True))
        apart = stacked([mean, change_of(before, layer, scale), change_of(after, layer, scale).scaled(-1)])
        error, total = error + apart.squared_norm(), total + mean.squared_norm()
    return math.sqrt(error / total) if total else 0.0
