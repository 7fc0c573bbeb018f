"""Sampling, clipping, noise and accounting, against Opacus and against plain statistics."""

import logging
import subprocess
import sys
from itertools import accumulate, combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lora.core.token_budget import cheapest_batch_sizes
from lightning_lora.errors import InputError
from lightning_lora.privacy.accounting import Ledger, Updates, choose_noise_multiplier
from lightning_lora.privacy.mechanism import clipped_sum, poisson_sample, secret_noise
from tests.helpers.privacy import opacus_epsilon


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(1e-3, 10), st.sampled_from([1e-4, 1, 1e6, 1e30, torch.inf, torch.nan]))
def test_one_more_row_moves_the_sum_by_at_most_the_clipping_norm(seed, max_norm, scale):
    generator = torch.Generator().manual_seed(seed)
    blocks = {name: torch.randn(5, 3, width, generator=generator) for name, width in (("a", 2), ("b", 1))}
    blocks["a"][0] *= scale
    with_row, left_out = clipped_sum(blocks, max_norm)
    without_row, _ = clipped_sum({name: block[1:] for name, block in blocks.items()}, max_norm)
    distance = torch.cat([with_row[name] - without_row[name] for name in blocks]).norm()
    assert distance <= max_norm * (1 + 1e-5)
    assert left_out == (not scale < 1e20)


def test_rows_are_sampled_independently_at_the_sample_rate():
    random = np.random.default_rng(0)
    is_in = np.zeros((8000, 6))
    for draw in is_in:
        draw[poisson_sample(6, 0.25, random)] = 1
    assert is_in.mean(0) == pytest.approx(0.25, abs=0.02)
    assert np.cov(is_in.T) == pytest.approx(0.25 * 0.75 * np.eye(6), abs=0.01)


def test_the_noise_is_standard_normal_and_ignores_every_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(secret_noise(100_000, torch.device("cpu")))
    assert torch.stack(draws).cov().flatten().tolist() == pytest.approx([1, 0, 0, 1], abs=0.04)
    assert draws[0].abs().gt(2).float().mean() == pytest.approx(0.0455, abs=0.006)


@pytest.mark.parametrize(("sample_rate", "steps", "budget"), [(0.125, 16, 3), (1, 3, 0.1), (0.5, 4, 50)])
def test_the_noise_uses_up_the_budget_by_the_accountant_of_opacus(sample_rate, steps, budget):
    noise = choose_noise_multiplier(Ledger(1e-5), sample_rate, steps, budget)
    assert budget - 0.01 <= opacus_epsilon([(noise, sample_rate, steps)]) <= budget


def test_a_run_keeps_its_noise_if_it_goes_on_as_planned_and_never_exceeds_its_budget():
    noise = choose_noise_multiplier(Ledger(1e-5), 0.5, 8, 2)
    half = Ledger(1e-5).after(Updates(noise, 0.5, 3)).after(Updates(noise, 0.5, 1))
    assert half.history == (Updates(noise, 0.5, 4),)
    assert choose_noise_multiplier(half, 0.5, 4, 2) == noise
    for_longer = choose_noise_multiplier(half, 0.5, 12, 2)
    assert 1.99 <= opacus_epsilon([(noise, 0.5, 4), (for_longer, 0.5, 12)]) <= 2
    with pytest.raises(InputError, match="too little for 1 more"):
        choose_noise_multiplier(half.after(Updates(noise, 0.5, 4)), 0.5, 1, 2)


@pytest.mark.soak
def test_accounting_leaves_the_root_logger_alone():
    code = (
        "import logging; from lightning_lora.compat.opacus import prv_epsilon; prv_epsilon([(2, 1, 1)], 1e-5);"
        "print(logging.root.level, logging.root.handlers)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (output.stdout, output.stderr) == (f"{logging.WARNING} []\n", "")


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=7), st.integers(1, 80), st.integers(0, 20))
def test_no_division_into_passes_is_cheaper_than_the_chosen_one(lengths, max_tokens, overhead):
    lengths.sort(reverse=True)

    def cost(bounds):
        tokens = [(lengths[start] * (end - start), end - start) for start, end in pairwise(bounds)]
        return sum(overhead + count if count <= max_tokens or rows == 1 else np.inf for count, rows in tokens)

    sizes = cheapest_batch_sizes(lengths, max_tokens=max_tokens, overhead=overhead)
    cuts = (cut for count in range(len(lengths)) for cut in combinations(range(1, len(lengths)), count))
    assert sum(sizes) == len(lengths)
    assert cost(accumulate(sizes, initial=0)) == min(cost([0, *cut, len(lengths)]) for cut in cuts)
