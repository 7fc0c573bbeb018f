"""What a client changed in a round, and how far an aggregation is from the mean of those changes.

A client's *upload* holds the tensors that it sends after training, and its *update* is their change in that round. A
*correction* is a low-rank change of a layer's weight, as :mod:`lightning_lora.federated.arrays` describes.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_lora.federated.arrays import (
    Arrays,
    Client,
    Upload,
    adapter_product,
    correction_arrays,
    full_parameter_names,
    get_correction,
    weight_change,
)
from lightning_lora.federated.lowrank import stack


def client_update(upload: Upload, start: Arrays) -> dict[str, Tensor]:
    """Return the difference between a client's upload and the arrays that it started from.

    The change of each adapted layer is stored as a correction. An array that the client did not send is unchanged.
    """
    trained = {**start, **upload.arrays}
    update = {name: trained[name] - start[name] for name in full_parameter_names(start)}
    for layer, scale in upload.client.scales.items():
        minus_start = adapter_product(start, layer, -scale)
        # A client may send only some rows of B. `out_features` restores its full height, with 0 in the other rows.
        change = adapter_product(trained, layer, scale, out_features=len(start[f"{layer}/B"]))
        if minus_start.left.any():  # A new adapter starts with B = 0, and then there is nothing to subtract.
            change = stack([change, minus_start])
        update |= correction_arrays(layer, change)
    return update


def update_norm(update: Arrays, layers: Sequence[str]) -> float:
    """Return the Euclidean norm of an update, over its adapted ``layers`` and its fully trained parameters."""
    layer_squares = sum(get_correction(update, layer).squared_norm() for layer in layers)
    parameter_squares = sum(float(update[name].double().square().sum()) for name in full_parameter_names(update))
    return math.sqrt(layer_squares + parameter_squares)


def aggregation_error(
    before: Arrays, after: Arrays, everyone: Client, updates: Sequence[Arrays], weights: Sequence[float]
) -> float:
    """Return ``|(after - before) - mean update| / |mean update|``, over the weights of all adapted layers.

    ``before`` and ``after`` are the global model on either side of an aggregation. An exact aggregator gives 0.
    ``everyone`` stands for the global model, and gives each layer's scale.
    """
    squared_error = 0.0
    squared_norm = 0.0
    for layer, scale in everyone.scales.items():
        terms = [get_correction(update, layer).scaled(weight) for update, weight in zip(updates, weights, strict=True)]
        mean_update = stack(terms)
        error = stack([mean_update, weight_change(before, layer, scale), weight_change(after, layer, scale).scaled(-1)])
        squared_error += error.squared_norm()
        squared_norm += mean_update.squared_norm()
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
