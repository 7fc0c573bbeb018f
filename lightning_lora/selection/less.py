"""LESS (Xia et al., arXiv 2402.04333): how well Adam's step for a row agrees with the gradients of target rows."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.projection import Projection, Shape

VALUES, SNAPSHOTS = 8192, 4


def projection_to(values: int, shapes: Iterable[Shape]) -> Projection:
    """The mildest one that leaves at most so many values, or else one for each block."""
    shapes = list(shapes)
    sides = range(1, max(map(max, shapes)) + 1)
    side = bisect_right(sides, values, key=lambda side: sum(min(a, side) * min(b, side) for a, b in shapes))
    return Projection(None if side == len(sides) else max(side, 1))


def task_directions(targets: Blocks, tasks: Sequence[Hashable], rates: Sequence[float]) -> Tensor:
    """``(tasks, snapshots, values)``. A mean of cosines is one product with the mean of the unit vectors."""
    units = _unit_vectors(targets)
    means = [units[torch.tensor([found == task for found in tasks])].mean(0) for task in dict.fromkeys(tasks)]
    return torch.stack(means) * torch.tensor(rates).div(sum(rates))[:, None]


def less_scores(candidates: Blocks, directions: Tensor) -> Tensor:
    """The best, over tasks, of the mean over its targets of ``sum_t rate_t cos(candidate_t, target_t)``."""
    return (_unit_vectors(candidates).flatten(1) @ directions.flatten(1).T).amax(1)


def _unit_vectors(blocks: Blocks) -> Tensor:
    """``(rows, snapshots, values)``, from blocks that are named ``<snapshot>/<parameter>``."""
    by_snapshot = defaultdict(list)
    for name, block in blocks.items():
        by_snapshot[name.partition("/")[0]].append(block.flatten(1))
    return torch.stack([normalize(torch.cat(parts, 1)) for parts in by_snapshot.values()], 1)
