import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.federated.lowrank import LowRank, exact_sum, inner_product, stack, truncated_svd
from tests.helpers.reference import assert_near

sides = st.integers(1, 9)


def terms(outputs, inputs, ranks):
    torch.manual_seed(0)
    return [LowRank(torch.randn(outputs, rank).double(), torch.randn(rank, inputs).double()) for rank in ranks]


@given(sides, sides, st.lists(sides, min_size=1, max_size=6), sides)
def test_the_algebra_equals_the_dense_one(outputs, inputs, ranks, rank):
    parts = terms(outputs, inputs, ranks)
    whole, total = sum(left @ right for left, right in parts), exact_sum(parts)
    assert total.rank <= 2 * min(outputs, inputs)
    assert_near(total.squared_row_norms(), whole.square().sum(1), 1e-10)
    assert stack(parts).squared_norm() == pytest.approx(float(whole.square().sum()))
    assert_near(inner_product(total, parts[0]), (whole * (parts[0].left @ parts[0].right)).sum(), 1e-9)
    (left, right), _ = truncated_svd(total, rank)
    u, s, vt = torch.linalg.svd(whole, full_matrices=False)
    assert_near(left @ right, u[:, :rank] * s[:rank] @ vt[:rank], 1e-9)
    assert len(right) == min(rank, sum(ranks), outputs, inputs)
    assert right.amax(1).equal(right.abs().amax(1))


def test_a_flat_spectrum_gives_one_exact_answer():
    basis = torch.linalg.qr(terms(30, 1, [20])[0].left).Q
    first, second = (truncated_svd(LowRank(basis, basis.T), 5)[0] for _ in range(2))
    assert first.left.equal(second.left)
    assert first.squared_norm() == pytest.approx(5)


def test_a_layer_too_large_to_form_is_merged():
    assert truncated_svd(exact_sum(terms(200_000, 300_000, [1, 2])), 2)[0].right.shape == (2, 300_000)
