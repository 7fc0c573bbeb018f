"""Estimating which numeric labels, or *scores*, are wrong, from the rows' embeddings.

The scores are first replaced by the normal quantiles of their ranks, so that a skewed scale makes no row look wrong. A
right score then lies near the regression's prediction, with the heavy tails of Student's distribution. A wrong one is
drawn from the scores of all rows, whatever its text. Expectation maximisation fits the share of wrong scores.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal, StudentT

from lightning_lora.audit.ridge import LeaveOneOutRidge

_DEGREES_OF_FREEDOM = 6
_INITIAL_ERROR_RATE = 0.05
_PRIOR_RIGHT_ROWS = 20
_MAX_ERROR_RATE = 0.3
_MIN_DEVIATION = 0.15
_ROUNDS = 20


class ScoreAudit(NamedTuple):
    """The probability that each score is wrong, and the score that each row's text suggests."""

    suspicion: Tensor
    expected: Tensor


def audit_scores(ridge: LeaveOneOutRidge, scores: Tensor) -> ScoreAudit:
    """Judge each of the ``scores``, of shape ``(rows,)``, by what ``ridge`` predicts for it from the other rows."""
    normal = Normal(0.0, 1.0)
    ordered = scores.sort().values
    ranks = (torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)) / 2
    observed = normal.icdf(ranks / len(scores))

    suspicion = torch.full_like(observed, _INITIAL_ERROR_RATE)
    targets = observed
    for _ in range(_ROUNDS):
        predicted = ridge.predict(targets[:, None])[:, 0]
        # Ridge regression shrinks its predictions towards the mean, which this factor undoes.
        predicted = predicted * _least_squares_slope(predicted, observed, 1 - suspicion)
        variance = ((1 - suspicion) * (observed - predicted).square()).sum() / (1 - suspicion).sum()
        deviation = (variance * (1 - 2 / _DEGREES_OF_FREEDOM)).sqrt().clamp(min=_MIN_DEVIATION)
        error_rate = (suspicion.sum() / (len(scores) + _PRIOR_RIGHT_ROWS)).clamp(max=_MAX_ERROR_RATE)
        log_ratio = normal.log_prob(observed) - StudentT(_DEGREES_OF_FREEDOM, predicted, deviation).log_prob(observed)
        suspicion = (error_rate.logit() + log_ratio).sigmoid()
        targets = observed.lerp(predicted, suspicion)
    expected_ranks = (normal.cdf(predicted) * len(scores)).long().clamp(max=len(scores) - 1)
    return ScoreAudit(suspicion, ordered[expected_ranks])


def _least_squares_slope(inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return ((weights * inputs * targets).sum() / (weights * inputs.square()).sum()).nan_to_num().clamp(min=0)
