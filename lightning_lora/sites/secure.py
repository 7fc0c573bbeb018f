"""Secure aggregation's view of an update: one vector, of which the coordinator gets only the mean over the sites."""

import torch
from torch import Tensor

from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.registry import aggregator_name

LARGEST_CHANGE = 8.0
"""The most by which a round may change any weight. Adam moves a weight by about its learning rate in each step."""


def require_summable(aggregator: Aggregator, has_client_ranks: bool) -> None:
    """Raise ``InputError`` unless the aggregator can work from the mean of the uploads alone."""
    if not aggregator.needs_only_mean or has_client_ranks:
        raise InputError(
            f"The aggregator {aggregator_name(aggregator)} needs each site's own update, and --secure_aggregation "
            "reveals only their sum. Set --federated.aggregator to fedavg, fedprox, fedadam or ffa_lora; or to "
            "clustered, with --federated.max_clusters 1, --federated.drift_correction false and no client_ranks."
        )


def update_vector(upload: Arrays, start: Arrays) -> Tensor:
    """Return the change from ``start`` to ``upload`` as one vector, in the order of the names.

    The change is far smaller than the weights, so it loses less when it is quantised to a fixed range.
    """
    vector = torch.cat([(upload[name].double() - start[name]).flatten() for name in sorted(upload)])
    if not vector.abs().max() <= LARGEST_CHANGE:  # This is also true of NaN.
        raise InputError(
            f"The round has changed a weight by {vector.abs().max():.3g}, and secure aggregation would clip that to "
            f"{LARGEST_CHANGE:g}, so the update is not sent. Lower model.learning_rate."
        )
    return vector


def apply_update(start: Arrays, vector: Tensor) -> dict[str, Tensor]:
    """Return ``start`` after the change that :func:`update_vector` has made into a vector.

    Example:
        >>> start = {"b": torch.zeros(1), "a": torch.ones(2)}
        >>> apply_update(start, update_vector({"a": torch.tensor([2.0, 3.0]), "b": torch.ones(1)}, start))
        {'a': tensor([2., 3.]), 'b': tensor([1.])}
    """
    names = sorted(start)
    changes = vector.split([start[name].numel() for name in names])
    return {
        name: (start[name] + change.view_as(start[name])).to(start[name].dtype)
        for name, change in zip(names, changes, strict=True)
    }
