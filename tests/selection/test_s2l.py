from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.errors import InputError
from lightning_lora.selection import select_s2l
from lightning_lora.selection.s2l import allocate
from lightning_lora.selection.sources import find_sources


def blobs(*sizes):
    """Trajectories in groups that are far apart, and each one's group."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return 100.0 * groups[:, None] + np.random.default_rng(0).random((len(groups), 3)), groups


@pytest.mark.parametrize(
    ("sizes", "budget", "quotas"),
    [((2, 5, 100), 30, [2, 5, 23]), ((10, 10, 10), 8, [2, 3, 3]), ((4, 50, 200), 60, [4, 28, 28])],
)
def test_the_published_allocations(sizes, budget, quotas):
    assert allocate(sizes, budget).tolist() == quotas


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(0, 150))
def test_an_allocation_is_whole_and_even(sizes, budget):
    quotas = allocate(sizes, budget)
    assert quotas.sum() == min(budget, sum(sizes))
    assert all(quota == size or size > quota >= quotas.max() - 1 for quota, size in zip(quotas, sizes, strict=True))


@pytest.mark.parametrize(
    ("budget", "smallest", "taken"),
    [(20, 3, [0, 4, 8, 8]), (20, 1, [2, 4, 7, 7]), (75, 3, [1, 4, 30, 40]), (2, 3, [0, 0, 1, 1])],
)
def test_clusters_share_the_budget_and_tiny_ones_come_last(budget, smallest, taken):
    losses, groups = blobs(2, 4, 30, 40)
    rows, (clusters,) = select_s2l(losses, budget, clusters=4, min_cluster_size=smallest)
    assert np.bincount(groups[rows], minlength=4).tolist() == taken == clusters.taken[clusters.sizes.argsort()].tolist()


def test_each_source_is_clustered_apart_and_a_small_one_is_taken_whole():
    losses, groups = blobs(3, 10, 50, 10, 50)
    sources = [[None, "a", "a", "b", "b"][group] for group in groups]
    rows = select_s2l(losses, 23, sources=sources, clusters=2).rows
    assert Counter(groups[rows]) == {0: 3, 1: 5, 2: 5, 3: 5, 4: 5}


def test_it_gives_ids_of_candidates_and_never_one_whose_loss_is_not_finite():
    losses, _ = blobs(10, 10)
    losses[3, 1], losses[4, 0] = np.nan, np.inf
    assert select_s2l(losses, 50, rows=range(20, 40)).rows.tolist() == [r for r in range(20, 40) if r not in (23, 24)]
    assert set(select_s2l(losses, 10, rows=range(20, 40)).rows) < set(range(20, 40)) - {23, 24}


def test_the_seed_alone_decides():
    losses, _ = blobs(50, 50)
    np.random.seed(1)
    first, after = select_s2l(losses, 10, seed=3).rows.tolist(), np.random.random()
    assert select_s2l(losses, 10, seed=3).rows.tolist() == first != select_s2l(losses, 10, seed=4).rows.tolist()
    assert after == np.random.RandomState(1).random()


@pytest.mark.filterwarnings("error")
def test_there_are_no_more_clusters_than_distinct_rows():
    (clusters,) = select_s2l([[1.0, 0.0]] * 5 + [[1.0, -0.0]] * 5 + [[3.0, 1.0]] * 5, 6, clusters=100).clusters
    assert sorted(clusters.sizes) == [5, 10]


@pytest.mark.parametrize(("options", "message"), [({"clusters": -1}, "clusters is -1"), ({"rows": [1]}, "1 rows")])
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        select_s2l(blobs(5)[0], 2, **options)


def test_sources_are_found_in_a_mixture_and_not_in_texts_of_one_kind():
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in random.integers(60, size=8)) for _ in range(400)]
    assert find_sources(texts, random) is None
    assert find_sources([""] * 400, random) is find_sources(["the same"] * 400, random) is None
    openings = ["Name the topic of this :"] * 300 + ["Is it true ? Say why ."] * 70 + ["# Write code in C ;"] * 30
    found = find_sources([f"{opening} {text}" for opening, text in zip(openings, texts, strict=True)], random)
    assert len(set(zip(openings, found, strict=True))) == len(set(found)) == 3
