"""Correcting an audit by rows that a person has checked, and choosing which rows to ask about.

A mistake that annotators often share looks like a right label, so the data alone shows too few mistakes. Both
corrections here model the truth *given* what the audit saw of a row. They therefore stay valid if the checked rows were
chosen for their suspicion. A prior keeps each correction small while the rows are few.

A person also finds faults of which the audit sees no sign, such as an untrue reply. Both corrections allow for a share
of such *unseen* faults, which say nothing about the other rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.audit.fitting import most_probable
from lightning_lora.audit.labels import NoiseModel
from lightning_lora.audit.result import FLAGGING_THRESHOLD

REVIEW_ROWS = 100
MIN_SAMPLE_ROWS = 20

# These are the standard deviations of the priors, on a logarithmic scale.
_SLOPE_DEVIATION = 0.5
_ERROR_RATE_DEVIATION = 2.0
_TRANSITION_DEVIATION = 1.5
_UNSEEN_DEVIATION = 2.0

_PRIOR_UNSEEN_LOG_ODDS = -4.0
_RANDOM_SHARE_OF_REVIEW = 0.4
_TINY = 1e-6


class CheckedClasses(NamedTuple):
    """What a person has said about the classes of some rows.

    Attributes:
        rows: The rows' indices.
        true_classes: The rows' true classes.
        is_outside: Whether each row is from outside the audited data, and so never had a label that may be wrong.
    """

    rows: Tensor
    true_classes: Tensor
    is_outside: Tensor


def is_informative(suspicion: Tensor, is_wrong: Tensor) -> Tensor:
    """Return which checked rows the audit can learn from, given their suspicion before the check and their outcome.

    People often pass on only the mistakes that they happened to see. Such rows would suggest that every row is wrong.
    So the rows that were not flagged count only if they look like a sample: there are enough, and most are right.

    Example:
        >>> is_informative(torch.tensor([0.9, 0.1, 0.1]), torch.tensor([False, True, True])).tolist()
        [True, False, False]
    """
    was_flagged = suspicion > FLAGGING_THRESHOLD
    others = is_wrong[~was_flagged]
    return was_flagged | (len(others) >= MIN_SAMPLE_ROWS and 2 * int(others.sum()) < len(others))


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
        changes = changes + _TRANSITION_DEVIATION * parameters[3:].view(classes, classes)
        return (slope * log_probabilities).double().softmax(1), model.transitions * changes.double().exp()

    def negative_log_likelihood(parameters: Tensor) -> Tensor:
        probabilities, transitions = adjusted(parameters, seen)
        # This is the posterior of the true class, for each label that a row may have.
        joint = probabilities.gather(1, checked.true_classes[:, None]) * transitions[checked.true_classes]
        agreement = joint / (probabilities @ transitions)
        unseen = _unseen_share(parameters[2])
        return -((1 - unseen) * (label_weights * agreement).sum(1) + unseen / classes).log().sum()

    best = most_probable(negative_log_likelihood, 3 + classes**2)
    probabilities, transitions = adjusted(best, model.log_probabilities)
    joint = probabilities * transitions.T[labels]
    return (joint / joint.sum(1, keepdim=True)).float()


def calibrated_suspicion(suspicion: Tensor, rows: Tensor, is_wrong: Tensor) -> Tensor:
    """Return the suspicion after Platt scaling, which fits a slope and an intercept for its logit to the checked rows.

    A suspicion of exactly 0 or 1 was not estimated, so it stays as it is, and takes no part in the fit.
    """
    is_estimated = (suspicion > 0) & (suspicion < 1)
    logits = suspicion.logit(_TINY)
    is_wrong = is_wrong[is_estimated[rows]]
    seen = logits[rows[is_estimated[rows]]]

    def scaled(parameters: Tensor, values: Tensor) -> Tensor:
        return (_SLOPE_DEVIATION * parameters[0]).exp() * values + _ERROR_RATE_DEVIATION * parameters[1]

    def negative_log_likelihood(parameters: Tensor) -> Tensor:
        right = (1 - _unseen_share(parameters[2])) * (-scaled(parameters, seen)).double().sigmoid()
        return -torch.where(is_wrong, 1 - right, right).log().sum()

    return torch.where(is_estimated, scaled(most_probable(negative_log_likelihood, 3), logits).sigmoid(), suspicion)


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


def _unseen_share(parameter: Tensor) -> Tensor:
    return (_PRIOR_UNSEEN_LOG_ODDS + _UNSEEN_DEVIATION * parameter).double().sigmoid()
