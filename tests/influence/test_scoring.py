import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.sources import InMemorySource
from lightning_lora.influence import score
from lightning_lora.influence.fisher import _largest_eigenvalue, fit_lissa
from lightning_lora.influence.registry import gradient_estimators, make_estimator
from lightning_lora.influence.scoring import Scorer
from tests.helpers import reference
from tests.helpers.reference import assert_near
from tests.helpers.tiny import DEVICE

# The estimators' formulas, evaluated in float64 by other code on invented gradients.
CASES = json.loads(Path(__file__).with_name("reference_scores.json").read_text())["cases"]


def tensors(blocks):
    return {name: torch.tensor(values, device=DEVICE) for name, values in blocks.items()}


def gradients(rows, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {
        "a": torch.randn(rows, 2, 5, generator=generator, dtype=dtype).to(DEVICE),
        "b": 0.01 * torch.randn(rows, 4, 3, generator=generator, dtype=dtype).to(DEVICE),
    }


def streamed(train, queries, estimator, chunk_rows=None):
    """The unnormalised scores, and the rows' self-influence."""
    source = InMemorySource(train, chunk_rows)
    scorer = Scorer(make_estimator(estimator), source, queries)
    results = [scorer(chunk.blocks, len(chunk)) for chunk in source.chunks("")]
    scores, own = [result[:-1] for result in results], [result[-1] for result in results]
    return torch.cat(scores, 1), torch.cat(own)


@pytest.mark.parametrize("estimator", ["dot", "datainf", "exact", "lissa"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case, estimator):
    train, queries = tensors(case["train"]), tensors(case["queries"])
    name = "exact" if estimator == "lissa" else estimator
    found = score(train, queries, estimator, normalize="none").cpu()
    torch.testing.assert_close(found, torch.tensor(case["scores"][name]), rtol=1e-5, atol=1e-5)
    _, self_influence = streamed(train, queries, estimator)
    torch.testing.assert_close(self_influence.float(), torch.tensor(case["self_influence"][name]), rtol=1e-5, atol=1e-5)


@given(
    estimator=st.sampled_from(gradient_estimators()),
    normalize=st.sampled_from(["none", "train", "cosine"]),
    rows=st.integers(3, 30),
    damping=st.sampled_from([0.01, 0.1, 10]),
    seed=st.integers(0, 1000),
)
def test_equals_dense_matrices(estimator, normalize, rows, damping, seed):
    train, queries = gradients(rows, seed), gradients(3, seed + 1)
    expected, _ = reference.scores(train, queries, estimator, normalize, damping)
    assert_near(score(train, queries, estimator, normalize, damping=damping), expected, 1e-5)


@given(estimator=st.sampled_from(gradient_estimators()), size=st.integers(1, 12))
def test_chunks_of_the_stream_do_not_matter(estimator, size):
    train, queries = gradients(11), gradients(2, seed=1)
    for parts, whole in zip(
        streamed(train, queries, estimator, size), streamed(train, queries, estimator), strict=True
    ):
        assert_near(parts, whole, 1e-9)


@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("steps", [1, 2, 7, 10])
def test_lissa_takes_the_steps_of_the_plain_recursion(rows, steps):
    x, q, damping = gradients(rows)["a"].flatten(1), gradients(2, seed=1)["a"], 0.05
    hessian = x.T @ x / rows + damping * torch.eye(10, device=DEVICE)
    scale = 1.1 * float(torch.linalg.eigvalsh(x.T @ x)[-1]) / rows + damping
    h = torch.zeros_like(q.flatten(1))
    for _ in range(steps):
        h = q.flatten(1) + h - h @ hessian / scale
    lissa = fit_lissa(x, damping, DEVICE, steps, 1e-6)
    assert_near(lissa.apply(q).flatten(1), h / scale)
    residuals = (q.flatten(1) - h / scale @ hessian).norm(dim=1) / q.flatten(1).norm(dim=1)
    assert lissa.residual(q) == pytest.approx(float(residuals.max()), rel=1e-4)


def test_power_iteration():
    assert _largest_eigenvalue(torch.diag(torch.tensor([1.0, 7.0, 3.0]))) == pytest.approx(7)


def test_lissa_warns_when_it_has_not_converged():
    with pytest.warns(InputWarning, match="has not converged in 3 steps"):
        score(gradients(6), gradients(2), "lissa", lissa_steps=3)


@pytest.mark.parametrize("estimator", gradient_estimators())
def test_an_all_zero_block_contributes_nothing(estimator):
    train, queries = gradients(7), gradients(2, seed=1)
    with_zeros = score(train | {"z": 0 * train["a"]}, queries | {"z": 0 * queries["a"]}, estimator)
    assert_near(with_zeros, score(train, queries, estimator), 1e-12)


@pytest.mark.parametrize("estimator", gradient_estimators())
def test_a_row_with_no_gradient_scores_zero(estimator):
    train = gradients(7)
    for block in train.values():
        block[2] = 0
    found = score(train, gradients(2, seed=1), estimator)
    assert found.isfinite().all()
    assert not found[:, 2].any()


def test_a_non_finite_row_is_named_and_spoils_no_other():
    train, queries = gradients(7), gradients(2, seed=1)
    others = [0, 1, 2, 4, 5, 6]
    expected = score({name: block[others] for name, block in train.items()}, queries)
    train["b"][3, 0, 0] = torch.inf
    with pytest.warns(InputWarning, match="row 3"):
        found = score(train, queries)
    assert found[:, 3].isnan().all()
    assert_near(found[:, others], expected, 1e-12)


def test_half_precision_gradients_are_scored_in_float32():
    train, queries = gradients(7, dtype=torch.bfloat16), gradients(2, seed=1, dtype=torch.bfloat16)
    found = score(train, queries)
    assert found.dtype == torch.float32
    assert_near(found, reference.scores(train, queries, "ekfac", "cosine")[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"estimator": "ekfak"}, "'ekfak'; choose from ekfac, dot, datainf, exact, lissa. Did you mean 'ekfac'"),
        ({"normalize": "l2"}, "normalize is 'l2'"),
        ({"damping": 0}, "damping is 0"),
        ({"lissa_tolerance": 2}, "lissa_tolerance is 2"),
        ({"queries": {"a": torch.zeros(1, 2, 5)}}, "the same blocks"),
        ({"queries": {"a": torch.zeros(1, 5, 2), "b": torch.zeros(1, 4, 3)}}, r"queries\['a'\] has shape \(1, 5, 2\)"),
        ({"train": gradients(0)}, "no row"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        score(**{"train": gradients(3), "queries": gradients(1)} | change)
