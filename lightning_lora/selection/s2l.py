"""SmallToLarge (Yang et al., arXiv 2403.07384): cluster rows by how their loss develops, and draw evenly."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids

CLUSTERS, MIN_CLUSTER_SIZE = 100, 3

_ITERATIONS = 20


class Clusters(NamedTuple):
    """A source's clusters: their mean trajectories ``(clusters, steps)``, their sizes, and how many rows each gave."""

    source: Hashable
    means: NDArray[Any]
    sizes: Ids
    taken: Ids


class Selection(NamedTuple):
    """The chosen ids, ascending, and the clusters of each source that gave rows. One taken whole is one cluster."""

    rows: Ids
    clusters: list[Clusters]


def allocate(sizes: ArrayLike, budget: int) -> Ids:
    """Share ``budget`` evenly among groups. A small one is taken whole, and the rest of its share moves on.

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
    min_cluster_size: int = MIN_CLUSTER_SIZE,
    seed: int | np.random.Generator = 0,
) -> Selection:
    """Share the budget among the sources, and each source's quota among its k-means clusters.

    Args:
        losses: ``(candidates, steps)``. A candidate with a loss that is not finite is never chosen.
        budget: How many to choose.
        rows: The candidates' ids. By default 0, 1, 2 and so on.
        sources: Each candidate's source. By default there is one.
        clusters: For each source. By default 100, or its quota if that is less.
        min_cluster_size: Smaller clusters give rows only when the others run out.
        seed: Of the clustering and the draws.

    Returns:
        The chosen ids as ``rows``.

    >>> select_s2l([[9.0, 1.0]] * 50 + [[9.0, 8.0]] * 3, budget=6).rows[3:].tolist()
    [50, 51, 52]
    """
    for name, value in (("budget", budget), ("clusters", clusters), ("min_cluster_size", min_cluster_size)):
        require_positive(name, value)
    losses, random = np.asarray(losses, dtype=np.float32), np.random.default_rng(seed)
    if losses.ndim != 2 or not losses.shape[1]:
        raise InputError(f"losses has the shape {losses.shape}; give one of (candidates, steps).")
    ids = np.arange(len(losses)) if rows is None else np.asarray(rows, dtype=np.int64)
    sources = [None] * len(losses) if sources is None else sources
    if not len(losses) == len(ids) == len(sources):
        raise InputError(f"There are {len(losses)} losses, {len(ids)} rows and {len(sources)} sources; give as many.")
    numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
    (usable,) = np.isfinite(losses).all(1).nonzero()
    members = _grouped(usable, np.fromiter(map(numbers.get, sources), np.int64)[usable], len(numbers))

    chosen, found = [usable[:0]], []
    for source, own, quota in zip(numbers, members, allocate(list(map(len, members)), budget), strict=True):
        if quota:
            most = 1 if quota == len(own) else clusters or min(CLUSTERS, int(quota))
            groups = [group for group in _grouped(own, _k_means(losses[own], most, random), 1) if len(group)]
            chosen.append(drawn := _draw(groups, int(quota), min_cluster_size, random))
            is_drawn = np.zeros(len(losses), dtype=bool)
            is_drawn[drawn] = True
            columns = ((losses[group].mean(0), len(group), is_drawn[group].sum()) for group in groups)
            found.append(Clusters(source, *map(np.array, zip(*columns, strict=True))))
    return Selection(np.sort(ids[np.concatenate(chosen)]), found)


def _grouped(items: Ids, groups: Ids, fewest: int) -> list[Ids]:
    """The items of group 0, those of group 1, and so on."""
    return np.split(items[np.argsort(groups, kind="stable")], np.bincount(groups, minlength=fewest).cumsum())[:-1]


def _k_means(points: NDArray[np.float32], most: int, random: np.random.Generator) -> Ids:
    from sklearn.cluster import KMeans

    distinct = set()
    for point in points:
        distinct.add((point + 0).tobytes())  # Adding 0 turns -0 into 0.
        if len(distinct) == most:
            break
    if len(distinct) == 1:
        return np.zeros(len(points), dtype=np.int64)
    means = KMeans(len(distinct), n_init=1, max_iter=_ITERATIONS, random_state=int(random.integers(2**32)))
    with threadpool_limits(1):  # Threads add up the centres in the order in which they finish.
        return means.fit_predict(points)


def _draw(groups: list[Ids], quota: int, min_size: int, random: np.random.Generator) -> Ids:
    large, small = ([group for group in groups if (len(group) >= min_size) == wanted] for wanted in (True, False))
    quotas = allocate(list(map(len, large)), quota).tolist()
    if left := quota - sum(quotas):
        large, quotas = [*large, np.concatenate(small)], [*quotas, left]
    return np.concatenate([random.choice(*pair, replace=False) for pair in zip(large, quotas, strict=True)])
