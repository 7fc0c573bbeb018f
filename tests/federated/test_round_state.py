"""The progress of a federated run, without a Trainer."""

import math
from pathlib import Path

import pytest
import torch

from lightning_lora.federated import FedAvg
from lightning_lora.federated.clients import ClientPartition
from lightning_lora.federated.round_state import BestRound, Phase, RoundMetrics, RoundState
from lightning_lora.federated.server import cluster_memberships

PARTITION = ClientPartition(["a", "b", "c"], [9, 2, 5], train={}, validation={}, fingerprint="")


def follow(best, name, scores):
    """Give `best` one round for each score. Each round's server state is its number."""
    for number, score in enumerate(scores, 1):
        best.update({name: score}, number, 10 * number, Path("best.ckpt"), {"state": torch.tensor(number)})
    return best


def test_a_round_passes_through_its_phases_and_is_resumable_only_between_rounds():
    state = RoundState()
    state.start_round()
    assert (state.phase, state.state_dict()["is_between_rounds"]) == (Phase.TRAINING, False)
    state.finish_aggregation(RoundMetrics({"federated/bytes_up": 8}, {2: {"gain": 0.5}, 0: {"gain": 0.1}}))
    assert (state.phase, state.state_dict()["is_between_rounds"], state.rounds) == (Phase.AGGREGATED, False, [])
    metrics = state.finish_round({"val/loss": 1.5, "val_f1": 0.5}, PARTITION)
    assert (state.phase, state.state_dict()["is_between_rounds"]) == (Phase.BETWEEN_ROUNDS, True)
    assert metrics == {"federated/bytes_up": 8, "global/loss": 1.5, "global/f1": 0.5}
    assert state.rounds == [{"round": 1, **metrics}]
    assert state.client_lines == [
        {"round": 1, "client": "a", "rows": 9, "gain": 0.1},
        {"round": 1, "client": "c", "rows": 5, "gain": 0.5},
    ]


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [("global/loss", None, 2), ("global/accuracy", None, 4), ("global/loss", "max", 4), ("local/loss_spread", None, 2)],
)
def test_the_best_round_is_the_first_with_the_best_finite_score(name, mode, expected):
    best = follow(BestRound(name, mode), name, [2.0, 1.0, math.nan, 3.0, 1.0, math.inf])
    assert (best.record["round"], best.record["step"]) == (expected, 10 * expected)
    assert best.server_arrays["state"] == expected
    assert [best.is_round(number) for number in (expected, 6)] == [True, False]


def test_a_fallback_metric_picks_a_checkpoint_and_not_the_final_model():
    best = follow(BestRound(), "personalised/loss", [2.0, 1.0, 3.0])
    assert (best.record["round"], best.server_arrays) == (2, None)


def test_a_required_metric_that_is_missing_becomes_an_error_that_lists_the_others():
    best = follow(BestRound("global/los", is_required=True), "global/loss", [1.0])
    assert best.record is None
    assert "'global/los'; choose from global/loss" in str(best.error)


@pytest.mark.parametrize(("monitor", "keeps_model"), [("global/loss", True), ("global/f1", False)])
def test_a_restored_state_keeps_its_best_model_only_under_the_same_monitor(monitor, keeps_model):
    saved = RoundState(follow(BestRound("global/loss"), "global/loss", [1.0]), rounds=[{"round": 1}])
    restored = RoundState(BestRound(monitor))
    restored.load_state_dict(saved.state_dict())
    assert (restored.rounds, restored.best.record) == (saved.rounds, saved.best.record)
    assert (restored.best.server_arrays is not None) == keeps_model


def test_the_largest_clients_go_to_the_least_busy_process_unless_their_files_are_private():
    assert PARTITION.assign_processes([0, 1, 2], 2) == {0: 0, 1: 1, 2: 1}
    private = ClientPartition(**vars(PARTITION) | {"is_private": True})
    assert private.assign_processes([0, 1, 2], 2) == {0: 0, 1: 1, 2: 0}


def test_any_aggregator_with_several_clusters_has_its_memberships_recorded():
    aggregator = FedAvg()
    for memberships, is_recorded in [(torch.ones(3, 1), False), (torch.full((3, 2), 0.5), True)]:
        aggregator.state = {"memberships": memberships}
        assert (cluster_memberships(aggregator) is memberships) == is_recorded
