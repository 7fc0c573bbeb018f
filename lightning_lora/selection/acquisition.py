"""Acquisition functions for active learning.

Their tensors have one entry for each candidate along the first dimension. They return positions in those tensors, in
the order of choice. Ties are broken with ``random``, and a candidate with a value that is not finite is never chosen.

A *candidate* is a row that may be chosen.
"""

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

_ROWS_AT_ONCE = 2048
_CLUSTERS_AT_ONCE = 1000
_K_MEANS_ITERATIONS = 30
_UNSURE_PER_CHOSEN = 10


def highest(scores: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Return the positions of the ``count`` highest scores.

    Example:
        >>> highest(torch.tensor([0.1, 0.9, torch.nan, 0.5]), 2, np.random.default_rng(0)).tolist()
        [1, 3]
    """
    order = _shuffled_finite_positions(random, scores[:, None])
    return order[scores[order].argsort(descending=True, stable=True)[:count]]


def mutual_information(passes: Iterable[Tensor]) -> Tensor:
    """Return BALD's score: the entropy of the mean prediction, less the mean entropy (Houlsby et al., arXiv 1112.5745).

    ``passes`` yields the logits of each dropout pass, of shape ``(positions, classes)``.
    """
    count = 0
    probability_sum = torch.tensor(0.0)
    entropy_sum = torch.tensor(0.0)
    for logits in passes:
        probabilities = logits.softmax(1)
        count += 1
        probability_sum = probability_sum + probabilities
        entropy_sum = entropy_sum + torch.special.entr(probabilities).sum(1)
    return torch.special.entr(probability_sum / count).sum(1) - entropy_sum / count


def k_center(hidden: Tensor, labeled: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Repeatedly choose the candidate farthest from all labelled or chosen rows (Sener and Savarese, arXiv 1708.00489).

    ``hidden`` has the shape ``(candidates, width)``, and ``labeled`` has the shape ``(labelled rows, width)``.
    """
    order = _shuffled_finite_positions(random, hidden)
    points = hidden[order]
    mean = points.mean(0)  # Centring the points reduces the rounding error of the squared distances below.
    points -= mean
    squared_norms = torch.linalg.vector_norm(points, dim=1).square()
    nearest = _squared_distance_to_nearest(points, labeled[labeled.isfinite().all(1)] - mean)
    chosen = []
    for _ in range(min(count, len(order))):
        pick = int(nearest.argmax())
        chosen.append(pick)
        distances = squared_norms + squared_norms[pick] - 2 * (points @ points[pick])
        torch.minimum(nearest, distances, out=nearest)
        nearest[pick] = -torch.inf
    return order[chosen]


def _squared_distance_to_nearest(points: Tensor, centers: Tensor) -> Tensor:
    nearest = points.new_full((len(points),), torch.inf)
    if not len(centers):
        return nearest
    for some_centers in centers.split(_ROWS_AT_ONCE):
        for some_points, their_nearest in zip(points.split(_ROWS_AT_ONCE), nearest.split(_ROWS_AT_ONCE), strict=True):
            distances = torch.cdist(some_points, some_centers).amin(1).square()
            torch.minimum(their_nearest, distances, out=their_nearest)
    return nearest


def diverse_margin(margins: Tensor, hidden: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Choose typical candidates among ten times as many with the smallest margins (Zhdanov, arXiv 1901.05954).

    ``margins``, of shape ``(candidates,)``, is the lead of the highest probability over the second highest.
    """
    unsure = highest(-margins, _UNSURE_PER_CHOSEN * count, random)
    weights = (1 - margins[unsure]).clamp(min=1e-6)  # k-means needs weights above 0.
    return unsure[typical(hidden[unsure], count, random, weights)]


def typical(hidden: Tensor, count: int, random: np.random.Generator, weights: Tensor | None = None) -> Tensor:
    """Cluster the directions of the hidden states by k-means, and choose the candidate nearest to each centre.

    ``hidden`` has the shape ``(candidates, width)``, and ``weights`` says how much each candidate pulls on its centre.
    """
    order = _shuffled_finite_positions(random, hidden)
    if count >= len(order):
        return order
    if weights is None:
        weights = torch.ones(len(hidden))
    # The time of k-means grows with candidates times clusters, so many clusters are found in random parts.
    parts = math.ceil(count / _CLUSTERS_AT_ONCE)
    chosen = []
    for part, slots in zip(order.tensor_split(parts), torch.arange(count).tensor_split(parts), strict=True):
        points = torch.nn.functional.normalize(hidden[part].float())
        chosen.append(part[_nearest_to_centers(points, weights[part], len(slots), random)])
    return torch.cat(chosen)


def _nearest_to_centers(points: Tensor, weights: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Return the positions of ``count`` points: for each k-means centre in turn, the nearest one that is still free."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    k_means = KMeans(count, n_init=1, max_iter=_K_MEANS_ITERATIONS, random_state=int(random.integers(2**32)))
    # Several threads would add up the centres in an order that varies between runs. scikit-learn warns if there are
    # fewer distinct points than clusters, which is harmless here.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        distances = torch.from_numpy(k_means.fit_transform(points.numpy(), sample_weight=weights.float().numpy()))
    chosen = []
    for to_center in distances.T:
        chosen.append(int(to_center.argmin()))
        distances[chosen[-1]] = torch.inf
    return torch.tensor(chosen)


def badge(residuals: Tensor, hidden: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Choose candidates by k-means++ seeding among their gradient embeddings (Ash et al., arXiv 1906.03671).

    A candidate's embedding is the outer product of its ``residuals``, of shape ``(candidates, classes)``, and its
    ``hidden`` state, of shape ``(candidates, width)``. The outer products are never formed.
    """
    order = _shuffled_finite_positions(random, residuals, hidden)
    residuals = residuals[order]
    hidden = hidden[order]
    squared_norms = (torch.linalg.vector_norm(residuals, dim=1) * torch.linalg.vector_norm(hidden, dim=1)).square()
    nearest = torch.full_like(squared_norms, torch.inf)
    is_free = torch.ones_like(squared_norms, dtype=torch.bool)
    rounding_error = 16 * torch.finfo(squared_norms.dtype).eps
    chosen: list[int] = []
    for _ in range(min(count, len(order))):
        if not chosen:
            pick = int(squared_norms.argmax())
        elif nearest.any():
            pick = _sample_position(nearest, random)
        else:  # Every remaining candidate repeats one that was chosen.
            pick = _sample_position(is_free, random)
        chosen.append(pick)
        norm_sums = squared_norms + squared_norms[pick]
        distances = norm_sums - 2 * (residuals @ residuals[pick]) * (hidden @ hidden[pick])
        # A distance within rounding error counts as 0, so that a duplicate of a chosen candidate is not sampled.
        distances = distances.where(distances > rounding_error * norm_sums, 0)
        torch.minimum(nearest, distances, out=nearest)
        nearest[pick] = 0
        is_free[pick] = False
    return order[chosen]


def _sample_position(weights: Tensor, random: np.random.Generator) -> int:
    """Draw one position, with probability in proportion to its weight."""
    cumulative = weights.cumsum(0, dtype=torch.float64)
    return int(torch.searchsorted(cumulative, cumulative[-1] * random.random(), right=True))


def _shuffled_finite_positions(random: np.random.Generator, *matrices: Tensor) -> Tensor:
    """Return, in random order, the positions of the candidates whose values are finite in all the matrices."""
    order = torch.from_numpy(random.permutation(len(matrices[0])))
    # A sum is not finite if any of its terms is not.
    is_finite = torch.stack([matrix.sum(1) for matrix in matrices]).isfinite().all(0)
    return order[is_finite[order]]
