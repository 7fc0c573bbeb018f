"""Correcting an audit by rows that a person has checked, and choosing which rows to ask about.

A mistake that annotators often share looks like a right label, so the data alone shows too few mistakes. Both
corrections here model the truth *given* what the audit saw of a row. They therefore stay valid if the checked rows were
chosen for their suspicion. A prior keeps each correction small while the rows are few.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_lora.audit.fitting import most_probable
from lightning_lora.audit.labels import NoiseModel

REVIEW_ROWS = 100

# These are the standard deviations of the priors, on a logarithmic scale.
_SLOPE_DEVIATION = 0.5
_ERROR_RATE_DEVIATION = 2.0
_TRANSITION_DEVIATION = 1.5
_RANDOM_SHARE_OF_REVIEW = 0.4
_TINY = 1e-6


class CheckedClasses(NamedTuple):
    """What a person has said about the classes of some rows.

    Attributes:
        rows: The rows' indices.
        is_possible: A mask of shape ``(checked rows, classes)``. It marks a row's true class, or all classes but its
            label if the person said only that the label is wrong.
        is_outside: Whether each row is from outside the audited data, and so never had a label that may be wrong.
    """

    rows: Tensor
    is_possible: Tensor
    is_outside: Tensor


def calibrated_posterior(model: NoiseModel, labels: Tensor, checked: CheckedClasses) -> Tensor:
    """Return the posterior after adjusting the model to the checked rows, as Hendrycks et al. (arXiv 1802.05300) do.

    The classifier's sharpness, the overall rate of errors and each entry of the transition matrix are adjusted.
    """
    classes = len(model.transitions)
    seen = model.log_probabilities[checked.rows]
    # A row from outside is averaged over the labels that it might have been given.
    label_weights = torch.where(
        checked.is_outside[:, None], seen.exp() @ model.transitions, torch.eye(classes)[labels[checked.rows]]
    )

    def adjusted(parameters: Tensor, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class probabilities and the transitions, neither of which is normalised."""
        slope = (_SLOPE_DEVIATION * parameters[0]).exp()
        changes = _ERROR_RATE_DEVIATION * parameters[1] * torch.eye(classes)
        changes = changes + _TRANSITION_DEVIATION * parameters[2:].view(classes, classes)
        return (slope * log_probabilities).double().softmax(1), model.transitions * changes.double().exp()

    def negative_log_likelihood(parameters: Tensor) -> Tensor:
        probabilities, transitions = adjusted(parameters, seen)
        # This is the posterior's mass on the possible classes, for each label that a row may have.
        agreement = ((probabilities * checked.is_possible) @ transitions) / (probabilities @ transitions)
        return -(label_weights * agreement).sum(1).log().sum()

    best = most_probable(negative_log_likelihood, 2 + classes**2)
    probabilities, transitions = adjusted(best, model.log_probabilities)
    joint = probabilities * transitions.T[labels]
    return (joint / joint.sum(1, keepdim=True)).float()


def calibrated_suspicion(suspicion: Tensor, rows: Tensor, is_wrong: Tensor) -> Tensor:
    """Return the suspicion after Platt scaling, which fits a slope and an intercept for its logit to the checked rows.

    A suspicion of exactly 0 or 1 was not estimated, so it stays as it is, and takes no part in the fit.
    """
    is_estimated = (suspicion > 0) & (suspicion < 1)
    logits = suspicion.logit(_TINY)
    targets = is_wrong[is_estimated[rows]].float()
    seen = logits[rows[is_estimated[rows]]]

    def scaled(parameters: Tensor, values: Tensor) -> Tensor:
        return (_SLOPE_DEVIATION * parameters[0]).exp() * values + _ERROR_RATE_DEVIATION * parameters[1]

    def negative_log_likelihood(parameters: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(scaled(parameters, seen), targets, reduction="sum")

    return torch.where(is_estimated, scaled(most_probable(negative_log_likelihood, 2), logits).sigmoid(), suspicion)


def choose_for_review(suspicion: Tensor) -> Tensor:
    """Return the indices of up to 100 rows to ask a person about, in a random order that favours uncertain rows.

    Part of the weight is spread evenly, because the mistakes that an audit misses are among the rows that it is sure
    of. A row with a suspicion of exactly 0 or 1 is checked already or was not judged, so it is never chosen.
    """
    uncertainty = (suspicion * (1 - suspicion)).sqrt()
    is_open = uncertainty > 0
    if not is_open.any():
        return torch.zeros(0, dtype=torch.int64)
    weights = _RANDOM_SHARE_OF_REVIEW * is_open / is_open.sum()
    weights += (1 - _RANDOM_SHARE_OF_REVIEW) * uncertainty / uncertainty.sum()
    return weights.multinomial(min(REVIEW_ROWS, int(is_open.sum())), generator=torch.Generator().manual_seed(0))
