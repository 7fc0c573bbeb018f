import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical

from lightning_lora.models.uncertainty import uncertainty
from lightning_lora.selection import acquisition
from lightning_lora.selection.less import projection_to
from tests.helpers.reference import assert_near

rng = np.random.default_rng


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_ties_are_broken_at_random_and_what_is_not_finite_is_never_ranked():
    scores = torch.tensor([1, torch.nan, 1, torch.inf, 2, 1, 0])
    assert {tuple(acquisition.highest(scores, 2, rng(seed)).tolist()) for seed in range(20)} == {(4, 0), (4, 2), (4, 5)}
    assert sorted(acquisition.highest(scores, 7, rng(0)).tolist()) == [0, 2, 4, 5, 6]


def test_uncertainty_of_extreme_logits():
    found = uncertainty(torch.tensor([[0, -200, -torch.inf], [0, 0, -torch.inf]]))
    assert_near(found[:, :3], [[0, 1, 1], [np.log(2), 0.5, 0]])


def test_folded_residuals_keep_their_inner_products():
    logits = 4 * normal(6, 5000)
    whole = logits.softmax(1) - torch.eye(5000)[logits.argmax(1)]
    folded = uncertainty(logits)[:, 3:]
    assert folded.shape == (6, 1024)
    assert_near(folded @ folded.T, whole @ whole.T, 0.05)


def test_bald():
    passes = normal(5, 4, 3)
    expected = Categorical(passes.softmax(2).mean(0)).entropy() - Categorical(logits=passes).entropy().mean(0)
    assert_near(acquisition.mutual_information(passes), expected)


@given(st.integers(0, 99), st.integers(0, 4))
def test_k_center_is_the_greedy_loop(seed, known):
    points, labeled = normal(12, 3, seed=seed), normal(known, 3, seed=seed + 100)
    chosen = acquisition.k_center(points.clone(), labeled, 6, rng(seed)).tolist()
    for step in range(not known, 6):
        centres = torch.cat([labeled, points[chosen[:step]]])
        assert chosen[step] == (points[:, None] - centres).norm(dim=2).amin(1).argmax()


@given(st.integers(0, 99))
def test_badge_is_k_means_plus_plus_on_the_explicit_gradients(seed):
    residuals, hidden, random = normal(15, 3, seed=seed), normal(15, 4, seed=seed + 100), rng(seed)
    order = random.permutation(15)
    gradients = torch.einsum("nc,nw->ncw", residuals, hidden).flatten(1)[order]
    picks = [int(gradients.norm(dim=1).argmax())]
    while len(picks) < 7:
        weights = (gradients[:, None] - gradients[picks]).square().sum(2).amin(1)
        picks.append(int((weights.cumsum(0) <= weights.sum() * random.random()).sum()))
    assert acquisition.badge(residuals, hidden, 7, rng(seed)).tolist() == order[picks].tolist()


@pytest.mark.parametrize("name", ["k_center", "badge"])
def test_equal_rows_are_each_chosen_once_and_broken_ones_never(name):
    rows = torch.full((6, 3), 0.3)
    rows[2, 0] = torch.nan
    assert sorted(getattr(acquisition, name)(rows, rows, 9, rng(0)).tolist()) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("name", ["k_center", "badge"])
def test_no_matrix_of_all_pairs_is_formed(name):
    rows = normal(5000, 2).float()
    with torch.profiler.profile(profile_memory=True) as profile:
        getattr(acquisition, name)(rows, rows, 3, rng(0))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 5000**2


@pytest.mark.parametrize(("values", "side"), [(1, 1), (49, 6), (480, 60), (1120, None)])
def test_the_projection_for_less_is_the_mildest_that_fits(values, side):
    assert projection_to(values, [(4, 200), (80, 4)]).dim == side


def blobs():
    """Return 30 points in each of four directions, of which the first lies at the centre of its group."""
    offsets = 0.05 * normal(4, 30, 4)
    offsets[:, 0] = 0
    offsets[:, 1:] -= offsets[:, 1:].mean(1, keepdim=True)
    return (torch.eye(4)[:, None] + offsets).flatten(0, 1)


def test_typical_rows_are_the_centres_of_their_groups_whatever_their_lengths():
    points = blobs() * normal(120, 1).exp()
    assert sorted(acquisition.typical(points, 4, rng(0)).tolist()) == [0, 30, 60, 90]


def test_diverse_margin_takes_one_row_from_each_unsure_group():
    margins = torch.tensor([0.1, 0.9, 0.2, 0.9]).repeat_interleave(30)
    margins[10:30] = margins[70:90] = 0.8
    chosen = acquisition.diverse_margin(margins, blobs(), 2, rng(0))
    assert sorted(margins[chosen].tolist()) == pytest.approx([0.1, 0.2])


@pytest.mark.parametrize("count", [1, 7, 11, 12])
def test_typical_rows_are_distinct_and_finite_among_duplicates_and_in_parts(monkeypatch, count):
    monkeypatch.setattr(acquisition, "_CLUSTERS_AT_ONCE", 3)
    points = torch.cat([torch.full((1, 2), torch.nan), torch.eye(2).repeat(6, 1)])
    chosen = acquisition.typical(points, count, rng(count)).tolist()
    assert len(chosen) == len(set(chosen) - {0}) == count
