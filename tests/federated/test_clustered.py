"""The default aggregator, on updates that are made up."""

import pytest
import torch

from lightning_lora.federated import Client, Clustered, Upload
from lightning_lora.federated.conflicts import opposed_group
from lightning_lora.federated.server import restore_server, server_state
from tests.helpers.reference import assert_near

HEAD = {"head.weight": (6, 20), "head.bias": (6,)}
FACTORS = {"layer/B": (30, 3), "layer/A": (3, 30)}


def client(index, rows=1, rank=3):
    return Client(index, str(index), rows, {"layer": rank}, {"layer": 2.0})


def noise(shapes, scale=1.0):
    return {name: scale * torch.randn(shape) for name, shape in shapes.items()}


def ready(clients, shapes=HEAD | FACTORS, **options):
    torch.manual_seed(0)
    (aggregator := Clustered(**options)).setup(noise(shapes), clients, client(None))
    return aggregator


def run_round(aggregator, updates):
    """Each client, given by its index, adds its update to its start and cancels its drift."""
    uploads = []
    for index, update in updates.items():
        who = aggregator.clients[index]
        start, drift = aggregator.start(who, 0), aggregator.drift(who)
        trained = {name: start[name] + update.get(name, 0) - drift.get(name, 0) for name in start}
        uploads.append(Upload(who, aggregator.upload(who, trained)))
    assert aggregator.receive(uploads, 0) == {}


def pulls(indices, direction):
    """Even clients pull in ``direction``, and odd ones against it."""
    return {
        index: {name: (-1) ** index * array + 0.3 * torch.randn_like(array) for name, array in direction.items()}
        for index in indices
    }


def clusters_of(aggregator):
    return aggregator.state["memberships"].tolist()


def test_each_rank_is_averaged_over_the_clients_that_have_it():
    aggregator = ready([client(0, rows=3, rank=1), client(1, rows=1, rank=2)])
    before = aggregator.model(client(None))
    run_round(aggregator, {0: dict.fromkeys(before, 1.0), 1: dict.fromkeys(before, 5.0)})
    change = {name: array - before[name] for name, array in aggregator.model(client(None)).items()}
    assert_near(change["layer/A"][:, 0], torch.tensor([2.0, 5.0, 0.0]))
    assert_near(change["layer/B"][0], torch.tensor([2.0, 5.0, 0.0]))
    assert_near(change["head.bias"], torch.full([6], 2.0))
    assert_near(aggregator.drift(aggregator.clients[1])["layer/A"][:, 0].float(), torch.tensor([3.0, 0.0]), 1e-2)


def test_only_the_last_rounds_clients_have_a_drift_and_none_if_it_is_off():
    for corrects in (True, False):
        aggregator = ready([client(index) for index in range(3)], drift_correction=corrects)
        for present in ((0, 1), (1, 2)):
            run_round(aggregator, {index: noise(HEAD) for index in present})
        assert [bool(aggregator.drift(who)) for who in aggregator.clients] == [False, corrects, corrects]


def test_a_variance_is_averaged_and_never_overshot():
    aggregator = ready([client(0), client(1)], FACTORS | {"norm.running_var": (2,)})
    aggregator.state["model/0/norm.running_var"] = torch.ones(2)
    run_round(aggregator, {0: {"norm.running_var": -0.9}, 1: {"norm.running_var": -0.7}})
    assert_near(aggregator.start(client(0), 1)["norm.running_var"], torch.full([2], 0.2))
    assert "norm.running_var" not in aggregator.drift(client(0))


@pytest.mark.parametrize("has_head", [True, False])
def test_opposed_groups_get_a_model_each_and_absent_clients_join_theirs(has_head):
    shapes = HEAD | FACTORS if has_head else FACTORS
    aggregator = ready([client(index) for index in range(8)], shapes, max_clusters=None if has_head else 2)
    direction = {name: array for name, array in noise(shapes).items() if name != "head.bias"}
    before = aggregator.model(client(None))
    run_round(aggregator, updates := pulls(range(6), direction))
    assert clusters_of(aggregator) == [[1, 0], [0, 1]] * 3 + [[0.5, 0.5]] * 2
    for index in (0, 1):
        mean = sum(updates[member]["layer/A"] for member in range(index, 6, 2)) / 3
        assert_near(aggregator.model(aggregator.clients[index])["layer/A"], before["layer/A"] + mean)
    restore_server(resumed := Clustered(), server_state(aggregator), before)
    run_round(resumed, pulls([7, 6], direction))
    assert clusters_of(resumed) == [[1, 0], [0, 1]] * 4


def test_groups_stay_together_if_they_differ_in_their_biases_or_no_cluster_is_left():
    direction = noise(HEAD)
    for bias_scale, options, count in ((0, {}, 2), (2, {}, 1), (0, {"max_clusters": 1}, 1)):
        aggregator = ready([client(index) for index in range(6)], **options)
        run_round(aggregator, pulls(range(6), direction | {"head.bias": bias_scale * direction["head.bias"]}))
        assert aggregator.clusters == count


@pytest.mark.parametrize("shapes", [FACTORS, FACTORS | {"score.weight": (2, 20)}], ids=["no head", "no biases"])
def test_clients_stay_together_by_default_where_skew_looks_like_a_conflict(shapes):
    aggregator = ready([client(index) for index in range(6)], shapes)
    run_round(aggregator, pulls(range(6), noise(shapes)))
    assert aggregator.clusters == 1


@pytest.mark.parametrize("clients", [1, 2, 3, 4, 5, 10])
def test_updates_that_only_cancel_out_are_no_conflict(clients):
    generator = torch.Generator().manual_seed(clients)
    for updates in torch.randn(50, clients, 200, generator=generator, dtype=torch.float64):
        updates -= updates.mean(0)  # This is how they are at an optimum.
        assert opposed_group(updates @ updates.T) is None
