"""The partition and the memberships as pictures."""

from collections.abc import Sequence
from typing import Any

from lightning_lora.core.plotting import Image, heat_map

_MOST = 100


def partition_image(counts: Any, clients: Sequence[str], classes: Sequence[str]) -> Image:
    """``counts`` is ``(clients, classes)``."""
    shown = counts[:_MOST, :_MOST], clients[:_MOST], classes[:_MOST]
    return heat_map(*shown, ("Client", "Class" if len(classes) > 1 else "", "Training rows"), cmap="Blues", vmin=0)


def memberships_image(memberships: Any, clients: Sequence[str]) -> Image:
    shown = memberships[:_MOST], clients[:_MOST], list(map(str, range(memberships.shape[1])))
    return heat_map(*shown, ("Client", "Cluster", "Membership"), cmap="Blues", vmin=0, vmax=1)
