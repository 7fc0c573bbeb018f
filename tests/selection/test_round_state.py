"""The progress and the budget of an active-learning run, without a Trainer."""

import numpy as np
import pytest
import torch

from lightning_lora.errors import InputError
from lightning_lora.selection.budget import LabelBudget
from lightning_lora.selection.pool import Pool
from lightning_lora.selection.round_state import SelectionState


def test_a_round_has_one_point_on_the_curve_with_the_metrics_of_its_last_epoch():
    state = SelectionState()
    for number, loss in ((1, 3.0), (2, 2.0), (2, 1.0)):
        state.start_epoch(number)
        assert (state.metrics, state.is_between_rounds) == ({}, False)
        state.metrics = {"val/loss": loss}
        state.record_point(labels=10 * number)
    assert state.curve == [{"round": 1, "labels": 10, "val/loss": 3.0}, {"round": 2, "labels": 20, "val/loss": 1.0}]


def test_a_restored_state_goes_on_without_changing_the_saved_one():
    state = SelectionState(number=2, curve=[{"round": 1, "labels": 5}], initial_weights={"w": torch.ones(1)})
    saved = state.state_dict()
    restored = SelectionState()
    restored.load_state_dict(saved)
    assert restored == state
    restored.record_point(labels=9)
    assert (len(restored.curve), len(saved["curve"])) == (2, 1)


def round_sizes(initial_size, query_size, budget, prelabeled=0):
    """Return how many rows are chosen in each round from a pool of 20, until none is."""
    pool = Pool(np.arange(20), "")
    sizes = LabelBudget(initial_size=initial_size, query_size=query_size, budget=budget)
    counts = []
    while (count := sizes.next_count(pool, prelabeled)) or prelabeled:
        pool.add(pool.unlabeled[: count + prelabeled])
        counts.append(count)
        prelabeled = 0
    return counts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((None, 8, None), [8, 8, 4]),
        ((3, 8, 12), [3, 8, 1]),
        ((0.5, 0.25, 0.9), [10, 5, 3]),
        ((None, 8, None, 6), [0, 8, 6]),
        ((10, 8, 15, 6), [4, 5]),
    ],
)
def test_rounds_take_their_sizes_until_the_pool_or_the_budget_ends(options, expected):
    assert round_sizes(*options) == expected


def test_a_first_round_larger_than_the_pool_is_refused():
    with pytest.raises(InputError, match="initial_size is 21, and the pool has 20 rows"):
        round_sizes(21, 1, None)
