"""Finding rows with a certain fault, given *decoys*: copies of rows into which that fault was put on purpose.

The real rows are a mixture of right ones and of an unknown share ``π`` that have the fault. Let ``r(x)`` be how many
times likelier the features ``x`` are with the fault than without it, and let ``log r`` be linear in ``x``. Then

    the odds that a row with the features x is a decoy   ∝  r / (π r + 1 - π)
    the probability that a real row has the fault        =  π r / (π r + 1 - π)

Maximum likelihood on the first line gives both ``r`` and ``π``, with no row whose state is known. This is logistic
regression with contaminated controls (Lancaster and Imbens, 1996). On clean data ``π`` is near 0, so hardly any row
is flagged.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_lora.audit.fitting import most_probable

MIN_ROWS = 20
"""Fewer real rows or decoys than this are too few to fit."""

_WEIGHT_DEVIATION = 6.0
_PRIOR_LOG_ODDS = -3.0
_LOG_ODDS_DEVIATION = 1.5
_MIN_AUC = 0.75
"""The features tell the fault apart only if a decoy outranks a real row at least this often."""


def fault_probability(real: Tensor, decoys: Tensor) -> Tensor | None:
    """Return the probability that each real row has the decoys' fault, or ``None`` if the features cannot tell.

    Args:
        real: The real rows' features, with shape ``(rows, features)``.
        decoys: The decoys' features, with shape ``(decoys, features)``.
    """
    if min(len(real), len(decoys)) < MIN_ROWS:
        return None
    centre = (real.mean(0) + decoys.mean(0)) / 2
    spread = torch.cat([real - real.mean(0), decoys - decoys.mean(0), real.mean(0, keepdim=True) - centre]).std(0)
    real, decoys = (((features - centre) / spread).nan_to_num() for features in (real, decoys))

    def log_ratio(parameters: Tensor, features: Tensor) -> Tensor:
        return _WEIGHT_DEVIATION * (features @ parameters[2:] + parameters[1])

    def fault_log_odds(parameters: Tensor) -> Tensor:
        return _PRIOR_LOG_ODDS + _LOG_ODDS_DEVIATION * parameters[0]

    def decoy_log_odds(parameters: Tensor, features: Tensor) -> Tensor:
        prior = fault_log_odds(parameters)
        evidence = log_ratio(parameters, features)
        return math.log(len(decoys) / len(real)) + evidence + softplus(prior) - softplus(prior + evidence)

    def negative_log_likelihood(parameters: Tensor) -> Tensor:
        return softplus(decoy_log_odds(parameters, real)).sum() + softplus(-decoy_log_odds(parameters, decoys)).sum()

    best = most_probable(negative_log_likelihood, 2 + real.shape[1])
    evidence = log_ratio(best, real)
    auc = torch.searchsorted(evidence.sort().values, log_ratio(best, decoys)).float().mean() / len(real)
    return (fault_log_odds(best) + evidence).sigmoid() if auc >= _MIN_AUC else None
