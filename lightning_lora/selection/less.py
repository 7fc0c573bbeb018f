"""LESS (Xia et al., arXiv 2402.04333), which scores a row by how well its Adam step agrees with target gradients.

The *target rows* are examples of what the model should get right, and may be divided into *tasks*. The *candidates* are
the rows that may be chosen. Both have a gradient at each *snapshot* of the weights, held as *blocks*: one for each
trained matrix.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.projection import Projection, Shape

DEFAULT_GRADIENT_VALUES = 8192
DEFAULT_SNAPSHOTS = 4


def projection_to(values: int, shapes: Iterable[Shape]) -> Projection:
    """Return the largest random projection under which blocks of these shapes have at most ``values`` numbers in all.

    If there are more blocks than ``values``, each keeps one number. If all numbers fit, nothing is projected.
    """
    shapes = list(shapes)

    def values_kept(dimension: int) -> int:
        return sum(min(rows, dimension) * min(columns, dimension) for rows, columns in shapes)

    largest_dimension = max(map(max, shapes))
    # This counts the dimensions from 1 up that keep at most `values` numbers, and so gives the largest of them.
    dimension = bisect_right(range(1, largest_dimension + 1), values, key=values_kept)
    return Projection(None if dimension == largest_dimension else max(dimension, 1))


def task_directions(targets: Blocks, tasks: Sequence[Hashable], rates: Sequence[float]) -> Tensor:
    """Return each task's mean unit gradient at each snapshot, weighted by that snapshot's share of the learning rate.

    A candidate's mean cosine with a task's rows is then one inner product with this mean.

    Args:
        targets: The gradients of the target rows, in blocks named ``<snapshot>/<parameter>``.
        tasks: The task of each target row.
        rates: The learning rate of each snapshot.

    Returns:
        A tensor of shape ``(tasks, snapshots, values)``.
    """
    unit_vectors = _unit_vectors(targets)
    means = []
    for task in dict.fromkeys(tasks):
        is_in_task = torch.tensor([other == task for other in tasks])
        means.append(unit_vectors[is_in_task].mean(0))
    weights = torch.tensor(rates).div(sum(rates))
    return torch.stack(means) * weights[:, None]


def less_scores(candidates: Blocks, directions: Tensor) -> Tensor:
    """Return each candidate's highest score over the tasks.

    The score for a task is the mean over its target rows of ``sum_t rate_t * cos(candidate_t, target_t)``, where ``t``
    runs over the snapshots.
    """
    return (_unit_vectors(candidates).flatten(1) @ directions.flatten(1).T).amax(1)


def _unit_vectors(blocks: Blocks) -> Tensor:
    """Join and normalise the blocks of each snapshot, into a tensor of shape ``(rows, snapshots, values)``."""
    by_snapshot = defaultdict(list)
    for name, block in blocks.items():
        snapshot, _, _ = name.partition("/")
        by_snapshot[snapshot].append(block.flatten(1))
    return torch.stack([normalize(torch.cat(parts, 1)) for parts in by_snapshot.values()], 1)
