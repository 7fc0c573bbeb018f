import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions
from lightning_lora.influence.flagging import flag_rows
from lightning_lora.influence.groups import Groups
from tests.helpers.reference import assert_near


def accumulate(scores, own, query_own, signs, options, order, chunk):
    """The ids are 0, 2, 4 and so on."""
    accumulator = ScoreAccumulator(2 * torch.arange(scores.shape[1]), signs, options)
    for at in order.split(chunk):
        accumulator.add(RowGradients(2 * at, at.float(), at, {}), scores[:, at], own[at], query_own)
    return accumulator


@given(
    seed=st.integers(0, 999),
    chunk=st.integers(1, 15),
    top_k=st.integers(1, 15),
    missing=st.integers(0, 3),
    normalize=st.sampled_from(["none", "train", "cosine"]),
)
def test_equals_the_whole_matrix_in_any_order_and_chunks(seed, chunk, top_k, missing, normalize):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(3, 12, generator=generator).double()
    own, query_own = (torch.rand(size, generator=generator).double() + 0.1 for size in (12, 3))
    signs, groups = torch.tensor([-1.0, 1, -1]), torch.tensor([0, 1, -1] * 4)
    order = torch.randperm(12, generator=generator)[missing:]
    accumulator = accumulate(scores, own, query_own, signs, ScoreOptions(normalize, top_k, groups), order, chunk)

    kept, found = order.sort().values, accumulator.influence()
    scores, own = scores[:, kept], own[kept]
    cosines = scores / own.sqrt() / query_own.sqrt()[:, None]
    shown = {"none": scores, "train": scores / own.sqrt(), "cosine": cosines}[normalize]
    assert (accumulator.rows().rows.tolist(), accumulator.rows().losses.tolist()) == (
        (2 * kept).tolist(),
        kept.tolist(),
    )
    assert_near(found.harm, -scores[0] + scores[1] - scores[2], 1e-9)
    assert_near(found.cosine_harm, -cosines[0] + cosines[1] - cosines[2], 1e-9)
    assert_near(found.scores, shown, 1e-6)
    assert torch.equal(found.highest.indices, shown.argsort(descending=True)[:, :top_k])
    assert torch.equal(found.lowest.indices, shown.argsort()[:, :top_k])
    assert_near(found.group_scores, torch.stack([shown[:, groups[kept] == code].mean(1) for code in (0, 1)], 1))


@pytest.mark.parametrize(("has_groups", "whole"), [(False, []), (True, [0, 3])])
def test_beyond_the_limit_only_the_queries_for_the_metrics_are_whole(monkeypatch, has_groups, whole):
    monkeypatch.setattr("lightning_lora.influence.accumulator.MATRIX_VALUES", 9)
    groups, scores, asked = Groups("aabb"), torch.tensor([[4.0, 3, 2, 1]] * 6).double(), list("aaabbb")
    options = ScoreOptions(groups=groups.mapped_codes if has_groups else None)
    found = accumulate(scores, torch.ones(4), torch.ones(6), torch.ones(6), options, torch.arange(4), 3).influence()
    assert (found.dense_queries.tolist(), found.scores.shape) == (whole, (len(whole), 4))
    assert found.harm.tolist() == [24, 18, 12, 6]
    if has_groups:
        assert groups.metrics(found, torch.ones(4).bool(), asked) == {"top1": 0.5, "cover": 0.5, "auc": 0.5}
        assert groups.group_map(found, asked).scores.tolist() == [[3.5, 1.5]] * 2


def test_the_rule_flags_what_stands_out_whatever_the_gradients_size_and_a_count_goes_by_harm():
    cosines = torch.cat([torch.linspace(0.01, 0.3, 98), torch.tensor([-0.5, -0.6])]).double()[None]
    own = torch.ones(100).double()
    cosines[0, 0], own[0] = -0.01, 1e8
    arguments = own, torch.ones(1), -torch.ones(1), ScoreOptions(), torch.arange(100), 100
    found = accumulate(cosines * own.sqrt(), *arguments).influence()

    def flagged(*options):
        return torch.where(flag_rows(found, *options).is_flagged)[0].tolist()

    assert flagged(1, None, True) == [98, 99]
    assert flagged(1, 2, True) == [0, 99]
    assert flagged(1, None, False) == flagged(0, None, True) == []
    assert not flag_rows(accumulate(cosines.abs(), *arguments).influence(), 1, None, True).is_flagged.any()
