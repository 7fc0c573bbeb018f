"""The acquisition functions, over tensors with a line for each candidate. They return positions, in order of choice.

Ties are broken with ``random``, and a candidate with a value that is not finite is never chosen.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2048


def highest(scores: Tensor, count: int, random: np.random.Generator) -> Tensor:
    order = _shuffled_finite(random, scores[:, None])
    return order[scores[order].argsort(descending=True, stable=True)[:count]]


def mutual_information(passes: Iterable[Tensor]) -> Tensor:
    """BALD (Houlsby et al., arXiv 1112.5745), from each dropout pass's logits, ``(positions, classes)``."""
    count, probabilities, entropies = 0, torch.tensor(0.0), torch.tensor(0.0)
    for logits in passes:
        found = logits.softmax(1)
        count, probabilities, entropies = count + 1, probabilities + found, entropies + torch.special.entr(found).sum(1)
    return torch.special.entr(probabilities / count).sum(1) - entropies / count


def k_center(hidden: Tensor, labeled: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Add the candidate farthest from all that are labelled or chosen (Sener and Savarese, arXiv 1708.00489)."""
    order = _shuffled_finite(random, hidden)
    points = hidden[order]
    middle = points.mean(0)  # Around it, the differences of squares below lose less.
    points -= middle
    squares = torch.linalg.vector_norm(points, dim=1).square()
    nearest = torch.full_like(squares, torch.inf)
    for centres in (labeled[labeled.isfinite().all(1)] - middle).split(_CHUNK):
        for part, least in zip(points.split(_CHUNK), nearest.split(_CHUNK), strict=True) if len(centres) else ():
            torch.minimum(least, torch.cdist(part, centres).amin(1).square(), out=least)
    chosen = []
    for _ in range(min(count, len(order))):
        chosen.append(pick := int(nearest.argmax()))
        torch.minimum(nearest, squares + squares[pick] - 2 * (points @ points[pick]), out=nearest)
        nearest[pick] = -torch.inf
    return order[chosen]


def badge(residuals: Tensor, hidden: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """k-means++ seeding among the outer products of the two, which are never formed (Ash et al., arXiv 1906.03671)."""
    order = _shuffled_finite(random, residuals, hidden)
    residuals, hidden = residuals[order], hidden[order]
    squares = (torch.linalg.vector_norm(residuals, dim=1) * torch.linalg.vector_norm(hidden, dim=1)).square()
    nearest, is_free = torch.full_like(squares, torch.inf), torch.ones_like(squares, dtype=torch.bool)
    rounding, chosen = 16 * torch.finfo(squares.dtype).eps, list[int]()
    for _ in range(min(count, len(order))):
        pick = _drawn(nearest if nearest.any() else is_free, random) if chosen else int(squares.argmax())
        chosen.append(pick)
        sums = squares + squares[pick]
        distances = sums - 2 * (residuals @ residuals[pick]) * (hidden @ hidden[pick])
        torch.minimum(nearest, distances.where(distances > rounding * sums, 0), out=nearest)
        nearest[pick], is_free[pick] = 0, False
    return order[chosen]


def _drawn(weights: Tensor, random: np.random.Generator) -> int:
    sums = weights.cumsum(0, dtype=torch.float64)
    return int(torch.searchsorted(sums, sums[-1] * random.random(), right=True))


def _shuffled_finite(random: np.random.Generator, *values: Tensor) -> Tensor:
    order = torch.from_numpy(random.permutation(len(values[0])))
    return order[torch.stack([part.sum(1) for part in values]).isfinite().all(0)[order]]
