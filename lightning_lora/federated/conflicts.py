"""Finding two groups of clients that pull a shared model in opposite directions.

A client's *update* is the change that its training made to the weights in one round. The test follows clustered
federated learning (Sattler et al., arXiv 1910.01991), which divides clients by the cosines of their updates.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_lora.federated.clustering import centered_gram

_MAX_COSINE_BETWEEN_GROUPS = -0.5
_MIN_COSINE_WITHIN_GROUP = 0.25
"""Near an optimum the updates cancel out, so that any few clients seem opposed. A true group also agrees within."""
_MAX_BIAS_SHARE = 0.75
"""On Banking77, the ratio was below 0.45 for clients with conflicting labels, and above 1.2 for disjoint classes."""


def opposed_group(gram: Tensor) -> Tensor | None:
    """Return a mask of one of two groups of clients whose updates are opposed, or ``None`` if there are no such groups.

    Each group has at least two clients, and the first client is never in the returned one.

    Args:
        gram: The inner products of the clients' updates, of shape ``(clients, clients)``.

    Example:
        >>> updates = torch.tensor([[1.0, 0.1], [-1.0, 0.2], [1.0, -0.2], [-1.0, 0.0]])
        >>> opposed_group(updates @ updates.T).tolist()
        [False, True, False, True]
    """
    norms = gram.diag().sqrt().clamp(min=torch.finfo(gram.dtype).tiny ** 0.5)
    cosines = gram / norms / norms[:, None]
    side = (
        torch.linalg.eigh(centered_gram(cosines)).eigenvectors[:, -1] > 0
    )  # The sign of the first principal component.
    group = side != side[0]
    for members in (group, ~group):
        count = int(members.sum())
        if count < 2:
            return None
        within = cosines[members][:, members]
        if (within.sum() - within.trace()) / (count * (count - 1)) < _MIN_COSINE_WITHIN_GROUP:
            return None
    return group if cosines[group][:, ~group].mean() < _MAX_COSINE_BETWEEN_GROUPS else None


def is_label_skew(gaps: Iterable[Tensor]) -> bool:
    """Return whether two groups of clients differ mainly in how common each class is, which one model can serve.

    Such groups disagree about a head's biases. Groups that give the same input different labels disagree about its
    matrices instead.

    Args:
        gaps: For each compared parameter, the difference between the two groups' mean updates.
    """
    gaps = list(gaps)
    biases = [gap for gap in gaps if gap.ndim == 1]
    matrices = [gap.flatten() for gap in gaps if gap.ndim > 1]
    if not biases or not matrices:
        return False
    return bool(_root_mean_square(biases) > _MAX_BIAS_SHARE * _root_mean_square(matrices))


def _root_mean_square(vectors: list[Tensor]) -> Tensor:
    return torch.cat(vectors).square().mean().sqrt()
