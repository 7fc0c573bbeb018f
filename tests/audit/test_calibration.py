"""Checked rows correct the suspicion, even if they were chosen for it."""

import torch

from lightning_lora.audit.calibration import calibrated_suspicion, choose_for_review
from lightning_lora.audit.mixture import fault_probability


def test_rows_that_were_checked_for_their_suspicion_correct_one_that_is_too_low():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, generator=generator)
    is_wrong = torch.rand(4000, generator=generator) < logits.sigmoid()
    (checked,) = (logits > -1).nonzero(as_tuple=True)
    calibrated = calibrated_suspicion((logits - 2).sigmoid(), checked, is_wrong[checked])
    assert (calibrated - logits.sigmoid()).abs().max() < 0.05


def test_a_row_that_was_not_judged_stays_so():
    suspicion = torch.tensor([0.0, 0.0, 0.2, 1.0])
    calibrated = calibrated_suspicion(suspicion, torch.tensor([0, 2]), torch.tensor([True, True]))
    assert calibrated[[0, 1, 3]].tolist() == [0, 0, 1]
    assert calibrated[2] > 0.2


def test_the_rows_to_review_are_partly_uncertain_and_partly_random():
    suspicion = torch.cat([torch.full((200,), 0.5), torch.full((1800,), 1e-5), torch.zeros(500), torch.ones(500)])
    chosen = choose_for_review(suspicion)
    assert len(chosen.unique()) == 100
    assert chosen.max() < 2000
    assert 45 < (chosen < 200).sum() < 75
    assert choose_for_review(torch.tensor([0.0, 0.3, 1.0])).tolist() == [1]


def test_decoys_give_the_true_posterior_of_a_mixture():
    generator = torch.Generator().manual_seed(0)
    real, decoys = torch.randn(2, 5000, 1, generator=generator)
    decoys += 3
    assert (fault_probability(real, decoys) > 0.5).sum() <= 5
    real[:500] += 3
    expected = (3 * real[:, 0] - 4.5 + torch.tensor(0.1).logit()).sigmoid()
    assert (fault_probability(real, decoys) - expected).abs().max() < 0.08
    assert fault_probability(real, decoys - 3) is None
    assert fault_probability(real[:5], decoys) is None
