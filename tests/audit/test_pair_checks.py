"""Judging which pairs are the wrong way round."""

import torch

from lightning_lora.audit.pair_checks import check_pairs

COUNT = 200
REVERSED = torch.arange(COUNT) % 10 == 3


def suspicion(differences, chosen_lengths=None):
    lengths = torch.full((len(differences),), 20) if chosen_lengths is None else chosen_lengths
    replies = [("a" * int(length), "a" * 20) for length in lengths]
    return check_pairs(replies, differences, torch.arange(len(differences)), torch.zeros(len(differences))).suspicion


def noise(count=COUNT):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(0))


def test_reversed_pairs_are_flagged_and_clean_ones_are_not():
    preference = noise() + 2
    assert not (suspicion(preference) > 0.5).any()
    assert torch.equal(suspicion(torch.where(REVERSED[:, None], -preference, preference)) > 0.8, REVERSED)


def test_preferences_that_cannot_be_predicted_get_no_flags():
    assert not (suspicion(noise()) > 0.5).any()


def test_pairs_that_only_go_against_a_length_bias_are_not_flagged():
    lengths = torch.where(REVERSED, 10, 40)
    assert not (suspicion(noise() + 2 * (lengths[:, None] - 20).sign(), lengths) > 0.5).any()


def test_a_few_pairs_are_not_judged():
    assert not suspicion(torch.where(REVERSED[:20, None], -1, 1) * (noise(20) + 2)).any()
