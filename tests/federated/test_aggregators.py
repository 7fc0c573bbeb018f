"""Every aggregator against dense float64 matrices, on a square layer and on ones that are not."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from lightning_lora.errors import InputError
from lightning_lora.federated import Client, FedHFT, Upload
from lightning_lora.federated.registry import AGGREGATORS, make_aggregator
from lightning_lora.federated.updates import aggregation_error, client_update
from tests.helpers.reference import assert_near

SHAPES, RANK, ALPHA = {"square": (4, 4), "wide": (4, 6), "tall": (10, 5)}, 3, 6


def client(index, rows=1, rank=RANK, scale=None):
    return Client(index, f"c{index}", rows, dict.fromkeys(SHAPES, rank), dict.fromkeys(SHAPES, scale or ALPHA / rank))


def initial(head=True):
    torch.manual_seed(0)
    arrays = {"any_name": torch.randn(2, 3).double()} if head else {}
    for layer, (outputs, inputs) in SHAPES.items():
        arrays |= {f"{layer}/B": torch.zeros(outputs, RANK).double(), f"{layer}/A": torch.randn(RANK, inputs).double()}
    return arrays


def ready(aggregator, clients, head=True):
    aggregator.setup(initial(head), clients, client(None))
    return aggregator


def trained(aggregator, who, round_):
    start = {k: v for k, v in aggregator.start(who, round_).items() if not k.endswith(("left", "right"))}
    frozen = f"/{aggregator.frozen_factor}"
    return {name: array + (not name.endswith(frozen)) * torch.randn_like(array) for name, array in start.items()}


def dense(arrays, who, layer):
    base = arrays[f"{layer}/left"] @ arrays[f"{layer}/right"] if f"{layer}/left" in arrays else 0
    return base + who.scales[layer] * arrays[f"{layer}/B"] @ arrays[f"{layer}/A"]


def best(matrix, rank):
    u, s, vt = torch.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank] * s[:rank] @ vt[:rank]


def mean(weights, values):
    return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)


@pytest.mark.parametrize("name", [name for name in AGGREGATORS if name not in ("clustered", "fedhft")])
def test_three_rounds_equal_the_dense_reference(name):
    ranks = (3, 1, 2, 3) if AGGREGATORS[name].mixes_ranks else (3,) * 4
    clients = [client(i, n, ranks[i], 2 if name == "hetlora" else None) for i, n in enumerate((9, 2, 5, 4))]
    aggregator, theta = ready(make_aggregator(name, {}), clients), initial()
    base, first, second = dict.fromkeys(SHAPES, 0), dict.fromkeys(theta, 0), dict.fromkeys(theta, 0)
    for round_, present in enumerate([clients, clients[:2], [clients[3], clients[2]]]):
        ends, sizes = [trained(aggregator, who, round_) for who in present], [who.rows for who in present]
        uploads = [Upload(who, aggregator.upload(who, end)) for who, end in zip(present, ends, strict=True)]
        before, updates = (
            aggregator.model(client(None)),
            [client_update(u, aggregator.start(u.client, round_)) for u in uploads],
        )
        assert aggregator.receive(uploads, round_) == {}

        keys = theta if len(set(ranks)) == 1 else ["any_name"]
        means = {key: mean(sizes, [end[key] for end in ends]) for key in keys}
        if name == "fedadam":
            for key in theta:
                change = means[key] - theta[key]
                first[key], second[key] = 0.9 * first[key] + 0.1 * change, 0.99 * second[key] + 0.01 * change**2
                means[key] = theta[key] + 1e-3 * first[key] / (second[key].sqrt() + 1e-3)
        theta |= means
        error = total = 0
        for layer in SHAPES:
            products = [dense(end, who, layer) for who, end in zip(present, ends, strict=True)]
            exact, norms = mean(sizes, products), [product.norm() for product in products]
            base[layer] = base[layer] + exact if name == "flora" else base[layer]
            if name == "fedex_lora":
                base[layer] = base[layer] + exact - dense(theta, client(None), layer)
            if name == "hetlora":
                b = mean(norms, [pad(e[f"{layer}/B"], (0, RANK - len(e[f"{layer}/A"]))) for e in ends])
                a = mean(norms, [pad(e[f"{layer}/A"], (0, 0, 0, RANK - len(e[f"{layer}/A"]))) for e in ends])
            for who in clients:
                rank = who.ranks[layer]
                if name == "hetlora":
                    expected = 2 * b[:, :rank] @ a[:rank]
                else:
                    usual = base[layer] + dense(theta, client(None), layer)
                    expected = {"flora": base[layer], "flexlora": best(exact, rank)}.get(name, usual)
                for arrays in (aggregator.model(who), aggregator.start(who, round_ + 1)):
                    assert_near(dense(arrays, who, layer), expected, 1e-10)
                    assert_near(arrays["any_name"], theta["any_name"], 1e-12)
                    assert arrays[f"{layer}/A"].abs().sum(1).min() > 0
            wanted = mean(sizes, [u[f"{layer}/left"] @ u[f"{layer}/right"] for u in updates])
            step = dense(aggregator.model(client(None)), client(None), layer) - dense(before, client(None), layer)
            error, total = error + (step - wanted).square().sum(), total + wanted.square().sum()
        found = aggregation_error(
            before, aggregator.model(client(None)), client(None), updates, aggregator.weights(present)
        )
        assert found == pytest.approx(math.sqrt(error / total), abs=1e-6)
        assert (found < 1e-6) == (name in ("ffa_lora", "fedex_lora", "flora"))


@pytest.mark.parametrize("state_rank", ["exact", 3])
def test_fedhft_equals_the_dense_reference(state_rank):
    clients, ratios = (
        [client(i, n, r) for i, (n, r) in enumerate([(9, 3), (2, 1), (5, 2), (4, 3)])],
        [0.5, 1, 0.25, 0.5],
    )
    aggregator = ready(FedHFT(2, 99, ratios, state_rank=state_rank, weighting="rows"), clients)
    p = aggregator.state["memberships"] = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.9995, 0.0005], [1, 0]]).double()
    sums = [{layer: torch.zeros(shape).double() for layer, shape in SHAPES.items()} for _ in range(2)]
    heads = [initial()["any_name"]] * 2
    for round_, present in enumerate([clients, clients[2:], clients[:3]]):
        ends = [trained(aggregator, who, round_) for who in present]
        aggregator.receive([Upload(w, aggregator.upload(w, e)) for w, e in zip(present, ends, strict=True)], round_)
        for k in range(2):
            if not any(c := [who.rows * float(p[who.index, k]) * (p[who.index, k] >= 1e-3).item() for who in present]):
                continue
            heads[k] = mean(c, [end["any_name"] for end in ends])
            for layer, (outputs, _) in SHAPES.items():
                top, bottom = 0, 0
                for who, end, weight in zip(present, ends, c, strict=True):
                    update, mask = dense(end, who, layer), torch.zeros(outputs, 1).double()
                    mask[update.norm(dim=1).topk(math.ceil(ratios[who.index] * outputs)).indices] = 1
                    top, bottom = top + weight * mask * update, bottom + weight * mask
                sums[k][layer] = best(sums[k][layer] + (top / bottom).nan_to_num(), 99 if state_rank == "exact" else 3)
        for who in clients:
            start = aggregator.start(who, round_ + 1)
            assert_near(start["any_name"], mean(p[who.index], heads), 1e-7)
            for layer in SHAPES:
                merged = best(sum(p[who.index, k] * sums[k][layer] for k in range(2)), who.ranks[layer])
                assert not start[f"{layer}/B"].any()
                for arrays in (start, aggregator.model(who)):
                    assert_near(dense(arrays, who, layer), merged, 1e-10)
        assert_near(dense(aggregator.cluster_model(1), client(None), "tall"), best(sums[1]["tall"], RANK), 1e-10)
    assert (aggregator.notes.get("discarded_share", 0) > 0) == (state_rank != "exact")


def constant(who, value, head=None):
    """Every entry of its update is ``value``."""
    arrays = {name: torch.zeros_like(array) for name, array in initial(head is not None).items()}
    for layer in SHAPES:
        arrays[f"{layer}/B"][:, 0], arrays[f"{layer}/A"][0] = value / 2, 1
    return Upload(who, arrays | ({} if head is None else {"any_name": arrays["any_name"] + head}))


@pytest.mark.parametrize("clusters", [1, 2, 3, 4])
def test_unit_updates_give_one_a_round_for_any_number_of_clusters(clusters):
    aggregator = ready(FedHFT(clusters, warmup_rounds=0), clients := [client(i) for i in range(6)])
    for round_ in range(3):
        aggregator.receive([constant(who, 1, head=7) for who in clients[: 6 - 2 * round_]], round_)
        assert_near(dense(found := aggregator.model(clients[5]), clients[5], "wide"), torch.full((4, 6), round_ + 1.0))
        assert_near(found["any_name"], torch.full((2, 3), 7.0))
        assert (aggregator.state["memberships"] == 1 / clusters).all()


@pytest.mark.parametrize("head", [True, False])
def test_groups_are_found_and_keep_their_clusters_in_any_order(head):
    aggregator, history = ready(FedHFT(2, warmup_rounds=0), clients := [client(i) for i in range(8)], head), []
    for round_ in range(8):
        uploads = []
        for who in (clients[index] for index in torch.randperm(8)[: 8 - round_ % 2]):
            value = (1 + 2 * (who.index % 2)) * (1 + 1e-3 * float(torch.randn(())))
            arrays, mix = dict(constant(who, value, value if head else None).arrays), torch.randn(RANK, RANK).double()
            for layer in SHAPES:  # Other factors for the same update.
                arrays[f"{layer}/B"], arrays[f"{layer}/A"] = (
                    arrays[f"{layer}/B"] @ mix,
                    mix.inverse() @ arrays[f"{layer}/A"],
                )
            uploads.append(Upload(who, arrays))
        aggregator.receive(uploads, round_)
        history.append(aggregator.state["memberships"].argmax(1).tolist())
    assert history in ([[0, 1] * 4] * 8, [[1, 0] * 4] * 8)
    for who, total in zip(clients, (2 + 7, 2 + 21), strict=False):
        assert_near(dense(aggregator.model(who), who, "tall"), torch.full((10, 5), float(total)), 0.01)


def test_a_large_head_is_clustered_through_few_dimensions():
    aggregator, clients = FedHFT(2, warmup_rounds=0), [client(i) for i in range(50)]
    aggregator.setup(initial() | {"any_name": torch.zeros(40_000).double()}, clients, client(None))
    aggregator.receive([Upload(who, trained(aggregator, who, 0)) for who in clients], 0)
    assert ((aggregator.state["memberships"] - 0.5).abs() < 0.45).any()  # Noise gives no sure clusters.


@pytest.mark.parametrize(("ratio", "kept"), [(0.5, 5), (0.9, 9), (0.8, 8), (0.7, 7), (0.01, 1)])
def test_a_mask_keeps_exactly_its_rows_and_only_those_are_sent(ratio, kept):
    sent = ready(FedHFT(keep_ratios=ratio), [client(0)]).upload(client(0), constant(client(0), 1, 1).arrays)
    assert (sent["tall/rows"].tolist(), sent["tall/B"].shape) == (list(range(kept)), (kept, RANK))


def test_resource_levels():
    def ratios(*arguments, clients=10):
        return ready(FedHFT(1, 5, *arguments), [client(i) for i in range(clients)]).state["keep_ratios"].tolist()

    assert sorted(ratios([0.25, 0.5, 1], [1 / 3] * 3)) == [0.25] * 4 + [0.5] * 3 + [1] * 3 != ratios([0.25, 0.5, 1])
    assert ratios([1, 0.5], clients=2) == ratios({"c1": 0.5, "c0": 1}, clients=2) == [1, 0.5]
    for arguments, message in [
        ((0,), "keep_ratios is 0"),
        (([1, 0.5], [0.5, 0.4]), "sum to 1"),
        (({"x": 1},), "Name each"),
    ]:
        with pytest.raises(InputError, match=message):
            ratios(*arguments)


@pytest.mark.parametrize("name", AGGREGATORS)
def test_bad_uploads_are_rejected_by_name_and_the_others_count_in_any_order(name):
    clients, options = [client(i, i + 1) for i in range(7)], {"keep_ratios": 0.5} if name == "fedhft" else {}
    aggregator, other = (ready(make_aggregator(name, options), clients) for _ in range(2))
    ends = [trained(aggregator, who, 0) for who in clients]
    ends[2]["tall/B"][0, 0] = torch.nan
    uploads = [Upload(who, dict(aggregator.upload(who, end))) for who, end in zip(clients, ends, strict=True)]
    del uploads[3].arrays["wide/B"]
    uploads[4].arrays["extra"] = torch.ones(1)
    uploads[5] = replace(uploads[5], arrays=uploads[5].arrays | {"wide/B": uploads[5].arrays["wide/B"][:, :2]})
    before = dict(aggregator.state)
    rejected = aggregator.receive(uploads[2:6], 0)
    assert all(aggregator.state[key] is before[key] for key in aggregator.state)
    expected = {
        "c2": "tall/B is not finite",
        "c3": "lacks wide/B",
        "c4": "has extra",
        "c5": "wide/B is torch.float64 of",
    }
    assert all(expected[who] in fault for who, fault in rejected.items())
    assert aggregator.receive(uploads[::-1], 0).keys() == expected.keys()
    other.receive([uploads[index] for index in (0, 1, 6)], 0)
    assert all(aggregator.state[key].equal(other.state[key]) for key in other.state)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fedavg", {}, "client c1 has 2 in square"),
        ("fedavg", {"mu": 1}, "It is for fedprox"),
        ("auto", {"mu": 1, "clusters": 2}, "It is for fedprox"),
        ("auto", {"server_momentum": 1}, "server_momentum is 1"),
        ("flor", {}, "'flora'"),
        ("fedadam", {"betas": (0.9, 99)}, "betas is 99"),
    ],
)
def test_bad_settings(name, options, message):
    with pytest.raises(InputError, match=message):
        ready(make_aggregator(name, options), [client(0), client(1, rank=2)])
