"""Heat maps of how the rows are divided among the clients, and of which clusters the clients belong to."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from lightning_lora.core.plotting import Image, heat_map

_MAX_LABELS = 100
"""The most clients, and the most classes, that a heat map shows."""


def partition_image(counts: NDArray[Any], clients: Sequence[str], classes: Sequence[str]) -> Image:
    """Draw how many training rows of each class each client has. ``counts`` has the shape ``(clients, classes)``."""
    titles = ("Client", "Class" if len(classes) > 1 else "", "Training rows")
    shown = counts[:_MAX_LABELS, :_MAX_LABELS]
    return heat_map(shown, clients[:_MAX_LABELS], classes[:_MAX_LABELS], titles, cmap="Blues", vmin=0)


def memberships_image(memberships: NDArray[Any], clients: Sequence[str]) -> Image:
    """Draw each client's share in each cluster. ``memberships`` has the shape ``(clients, clusters)``."""
    clusters = [str(cluster) for cluster in range(memberships.shape[1])]
    titles = ("Client", "Cluster", "Membership")
    return heat_map(memberships[:_MAX_LABELS], clients[:_MAX_LABELS], clusters, titles, cmap="Blues", vmin=0, vmax=1)
