"""SmallToLarge (Yang et al., arXiv 2403.07384): cluster rows by their loss over training, and sample evenly.

A row's *trajectory* is its loss at several steps of a training. A *source* is a part of the rows, such as one of the
data sets that they came from, and its *quota* is the number of rows to choose from it.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids

DEFAULT_CLUSTERS = 100
DEFAULT_MIN_CLUSTER_SIZE = 3

_K_MEANS_ITERATIONS = 20


class Clusters(NamedTuple):
    """The clusters of one source.

    Attributes:
        source: The source's name, or ``None`` if the rows have no sources.
        means: Each cluster's mean loss trajectory, with shape ``(clusters, steps)``.
        sizes: The number of rows in each cluster.
        taken: The number of rows that were chosen from each cluster.
    """

    source: Hashable
    means: NDArray[Any]
    sizes: Ids
    taken: Ids


class Selection(NamedTuple):
    """The result of S2L.

    Attributes:
        rows: The chosen ids, in ascending order.
        clusters: The clusters of each source that gave rows. A source that gave all its rows is one cluster.
    """

    rows: Ids
    clusters: list[Clusters]


def allocate(sizes: ArrayLike, budget: int) -> Ids:
    """Share ``budget`` evenly among groups of these sizes. What a small group cannot fill goes to the larger ones.

    Example:
        >>> allocate([2, 5, 100], 30).tolist()
        [2, 5, 23]
    """
    sizes = np.asarray(sizes, dtype=np.int64)
    quotas = np.zeros_like(sizes)
    for visited, group in enumerate(np.argsort(sizes, kind="stable")):
        quotas[group] = min(sizes[group], budget // (len(sizes) - visited))
        budget -= quotas[group]
    return quotas


def select_s2l(
    losses: ArrayLike,
    budget: int,
    *,
    rows: ArrayLike | None = None,
    sources: Sequence[Hashable] | None = None,
    clusters: int | None = None,
    min_cluster_size: int = DEFAULT_MIN_CLUSTER_SIZE,
    seed: int | np.random.Generator = 0,
) -> Selection:
    """Choose rows by S2L: share the budget evenly among the sources, and within each among its k-means clusters.

    Args:
        losses: Each candidate's loss at several steps of a training, with shape ``(candidates, steps)``. A candidate
            with a loss that is not finite is never chosen.
        budget: Number of rows to choose.
        rows: Row id of each candidate. By default the ids are 0, 1, 2 and so on.
        sources: Source of each candidate, such as the data set that it came from. By default all have one source.
        clusters: Number of clusters in each source. By default it is 100, or the source's quota if that is less.
        min_cluster_size: Clusters with fewer rows than this are used only when the others run out.
        seed: Random seed for the clustering and the sampling.

    Returns:
        A selection whose ``rows`` are the chosen ids, in ascending order.

    Example:
        >>> select_s2l([[9.0, 1.0]] * 50 + [[9.0, 8.0]] * 3, budget=6).rows[3:].tolist()
        [50, 51, 52]
    """
    require_positive("budget", budget)
    require_positive("clusters", clusters)
    require_positive("min_cluster_size", min_cluster_size)
    losses = np.asarray(losses, dtype=np.float32)
    if losses.ndim != 2 or not losses.shape[1]:
        raise InputError(f"losses has the shape {losses.shape}; give one of (candidates, steps).")
    ids = np.arange(len(losses)) if rows is None else np.asarray(rows, dtype=np.int64)
    if sources is None:
        sources = [None] * len(losses)
    if not len(losses) == len(ids) == len(sources):
        raise InputError(f"There are {len(losses)} losses, {len(ids)} rows and {len(sources)} sources; give as many.")

    random = np.random.default_rng(seed)
    members_by_source = _usable_positions_by_source(losses, sources)
    quotas = allocate([len(members) for members in members_by_source.values()], budget).tolist()
    is_chosen = np.zeros(len(losses), dtype=bool)
    all_clusters = []
    for (source, members), quota in zip(members_by_source.items(), quotas, strict=True):
        if not quota:
            continue
        cluster_count = clusters or min(DEFAULT_CLUSTERS, quota)
        if quota == len(members):  # All the source's rows are chosen, so there is no need to cluster them.
            cluster_count = 1
        assignments = _k_means(losses[members], cluster_count, random)
        groups = [group for group in _split_by_group(members, assignments, group_count=1) if len(group)]
        is_chosen[_sample_evenly(groups, quota, min_cluster_size, random)] = True
        means = np.array([losses[group].mean(0) for group in groups])
        sizes = np.array([len(group) for group in groups])
        taken = np.array([is_chosen[group].sum() for group in groups])
        all_clusters.append(Clusters(source, means, sizes, taken))
    return Selection(np.sort(ids[is_chosen]), all_clusters)


def _usable_positions_by_source(losses: NDArray[np.float32], sources: Sequence[Hashable]) -> dict[Hashable, Ids]:
    """Return the positions of each source's candidates whose losses are all finite."""
    numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
    source_numbers = np.fromiter(map(numbers.get, sources), np.int64)
    usable = np.flatnonzero(np.isfinite(losses).all(1))
    return dict(zip(numbers, _split_by_group(usable, source_numbers[usable], len(numbers)), strict=True))


def _split_by_group(items: Ids, groups: Ids, group_count: int) -> list[Ids]:
    """Return the items of group 0, those of group 1, and so on, for at least ``group_count`` groups."""
    ends = np.bincount(groups, minlength=group_count).cumsum()
    return np.split(items[np.argsort(groups, kind="stable")], ends)[:-1]


def _k_means(points: NDArray[np.float32], max_clusters: int, random: np.random.Generator) -> Ids:
    """Return each point's cluster. There are no more clusters than distinct points."""
    from sklearn.cluster import KMeans

    distinct = set()
    for point in points:
        distinct.add((point + 0).tobytes())  # Adding 0 turns -0 into 0.
        if len(distinct) == max_clusters:
            break
    if len(distinct) == 1:
        return np.zeros(len(points), dtype=np.int64)
    k_means = KMeans(len(distinct), n_init=1, max_iter=_K_MEANS_ITERATIONS, random_state=int(random.integers(2**32)))
    with threadpool_limits(1):  # Several threads would add up the centres in an order that varies between runs.
        return k_means.fit_predict(points)


def _sample_evenly(groups: list[Ids], quota: int, min_size: int, random: np.random.Generator) -> Ids:
    """Sample ``quota`` items evenly from the groups of at least ``min_size``, and any remainder from the others."""
    large = [group for group in groups if len(group) >= min_size]
    quotas = allocate([len(group) for group in large], quota).tolist()
    samples = [random.choice(group, count, replace=False) for group, count in zip(large, quotas, strict=True)]
    remainder = quota - sum(quotas)
    if remainder:
        small = np.concatenate([group for group in groups if len(group) < min_size])
        samples.append(random.choice(small, remainder, replace=False))
    return np.concatenate(samples)
