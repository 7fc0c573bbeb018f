from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from lightning_lora.errors import InputError
from lightning_lora.influence import Cover, GroupAUC, Top1


@given(scores=st.lists(st.integers(0, 3), min_size=5, max_size=5), size=st.integers(1, 4))
def test_equal_the_mean_over_all_ways_to_break_ties(scores, size):
    groups = [int(row < size) for row in range(5)]
    rankings = [sorted(order, key=lambda row: -scores[row]) for order in permutations(range(5))]
    arguments = torch.tensor([scores], dtype=torch.float), torch.tensor([1]), torch.tensor(groups)
    for metric, k in ((Top1(), 1), (Cover(), size)):
        expected = sum(groups[row] for ranking in rankings for row in ranking[:k]) / k / len(rankings)
        assert float(metric(*arguments)) == pytest.approx(expected, abs=1e-6)
    assert float(GroupAUC()(*arguments)) == pytest.approx(roc_auc_score(groups, scores), abs=1e-6)


@pytest.mark.parametrize("kind", [Top1, Cover, GroupAUC])
def test_queries_may_come_in_parts(kind):
    generator = torch.Generator().manual_seed(0)
    scores, train, queries = torch.rand(7, 30, generator=generator), torch.arange(30) % 3, torch.arange(7) % 3
    parts = kind()
    parts.update(scores[:2], queries[:2], train)
    parts.update(scores[2:], queries[2:], train)
    assert float(parts.compute()) == pytest.approx(float(kind()(scores, queries, train)))


def test_a_query_whose_group_was_not_trained_on_is_passed_over():
    assert Top1()(torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 9]), torch.tensor([0, 1])) == 1


def test_transposed_scores_are_refused():
    with pytest.raises(InputError, match=r"shape \(3, 2\)"):
        Top1().update(torch.zeros(3, 2), torch.zeros(2), torch.zeros(3))
