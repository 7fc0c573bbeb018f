"""Estimating which class labels are wrong, and what they should be, from the rows' embeddings.

Each row has an unknown *true class* and a given *label*. The *transition matrix* ``T[k, j]`` is the probability that a
row of class ``k`` gets the label ``j``. The *posterior* ``q[i, k]`` is the probability that row ``i`` has class ``k``.
Given a classifier ``p``, expectation maximisation alternates between the two:

    q[i, k] ∝ p(k | embedding of i) * T[k, label of i]
    T[k, j] ∝ the sum of q[i, k] over the rows with the label j

The classifier is a ridge regression that never sees the row that it judges, as in confident learning (Northcutt et al.,
arXiv 1911.00068). If most rows of one class have another's label, that classifier simply learns the fault. So a first
step looks for such *confused* pairs of classes, and corrects the targets that the classifier starts from.

*Soft targets* are a probability of each class for each row. ``given`` holds the labels in that form, as one-hot rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_lora.audit.ridge import LeaveOneOutRidge

CONFUSED_SHARE = 0.35
"""A class is confused with another if more than this share of its rows has the other's label."""

_INITIAL_ERROR_RATE = 0.1
_MIN_ERROR_RATE = 1e-3
_PRIOR_ROWS_PER_CLASS = 5
"""Each row of the transition matrix is smoothed as if it had this many more rows for each class."""
_CORE_QUANTILE = 0.6
_MAX_SHARE_IN_OTHER_CORE = 0.11
_MAX_HARD_SHARE = 0.15
"""A classifier is weak if it disagrees with more than this share of the labels that are taken to be right."""
_DOUBT_PER_HARD_SHARE = 30
"""Each further hundredth of such labels lowers the log-odds that any label is wrong by a hundredth of this."""
_RIDGE_ROUNDS = 7
_TRANSITION_UPDATES_PER_ROUND = 3
_LOGIT_SCALES = torch.logspace(0, 1.8, 30)
_ROWS_FOR_LOGIT_SCALE = 4096
_TINY = 1e-6


class NoiseModel(NamedTuple):
    """A classifier's view of the rows, and how their true classes become labels.

    Attributes:
        log_probabilities: ``log p(class | embedding)`` for each row, with shape ``(rows, classes)``.
        transitions: The transition matrix.
        is_weak: Whether the classifier tells the classes apart so poorly that it was made to doubt few labels.
    """

    log_probabilities: Tensor
    transitions: Tensor
    is_weak: bool = False

    def posterior(self, given: Tensor) -> Tensor:
        """Return the probability of each true class for each row, given its label too."""
        return _posterior(self.log_probabilities, self.transitions, given)


def fit_noise_model(ridge: LeaveOneOutRidge, given: Tensor, may_be_confused: bool = True) -> NoiseModel:
    """Run expectation maximisation on the labels ``given``, with ``ridge`` as the classifier."""
    posterior = _undo_confusions(ridge.predict(given), given) if may_be_confused else given
    # A transition matrix with no errors would never learn any, so the first one assumes a few more than are known.
    transitions = _estimate_transitions(posterior @ _uniform_transitions(_INITIAL_ERROR_RATE, given), given)
    for _ in range(_RIDGE_ROUNDS):
        predictions = ridge.predict(posterior)
        for _ in range(_TRANSITION_UPDATES_PER_ROUND):
            logits = _best_logit_scale(predictions, transitions, given) * predictions
            posterior = _posterior(logits, transitions, given)
            transitions = _estimate_transitions(posterior, given)
    return _discount_if_weak(NoiseModel(logits.log_softmax(1), transitions), given)


def blend_models(models: Sequence[NoiseModel], weights: Sequence[float]) -> NoiseModel:
    """Return the weighted mean of several models of the same rows. The weights add up to 1."""
    log_probabilities = sum(weight * model.log_probabilities for model, weight in zip(models, weights, strict=True))
    transitions = sum(weight * model.transitions for model, weight in zip(models, weights, strict=True))
    is_weak = all(model.is_weak for model in models)
    return NoiseModel(torch.as_tensor(log_probabilities).log_softmax(1), torch.as_tensor(transitions), is_weak)


def wrong_label_probability(posterior: Tensor, given: Tensor) -> Tensor:
    """Return the posterior's mass on the classes other than each row's label."""
    return (posterior * (1 - given)).sum(1).clamp(max=1)


def _undo_confusions(predicted_labels: Tensor, given: Tensor) -> Tensor:
    """Return soft targets that equal the labels, except that the confused pairs of classes are corrected."""
    # Most rows with a class's label belong to that class, so the labels that are predicted for them estimate its row of
    # the transition matrix.
    transitions = normalize((given.T @ predicted_labels).clamp(min=_TINY), p=1)
    # A row's predicted labels are its class probabilities times that matrix, so its inverse recovers the probabilities.
    probabilities = predicted_labels @ torch.linalg.pinv(transitions)
    posterior = _posterior(probabilities.clamp(min=_TINY).log(), transitions, given)

    shares = normalize(posterior.T @ given, p=1)
    is_confused = (shares > CONFUSED_SHARE).fill_diagonal_(False)
    for true_class, label in is_confused.nonzero().tolist():
        leaning = probabilities[:, true_class] - probabilities[:, label]
        keeps_label = given[:, label].bool() & (posterior[:, label] > 0.5)
        is_confused[true_class, label] = _are_apart(leaning[given[:, true_class].bool()], leaning[keeps_label])
    # A row may keep its label, or move to a class that is confused with that label.
    is_allowed = given + given @ is_confused.T.float()
    return normalize(posterior * is_allowed + _TINY * given, p=1)


def _are_apart(higher: Tensor, lower: Tensor) -> bool:
    """Return whether hardly any of the values ``higher`` lie among the lowest of the values ``lower``.

    Two classes that merely overlap have each other's labels too. They differ from a confused pair in that the rows of
    the one reach right into the other.
    """
    if not len(lower):
        return False
    return bool((higher < lower.quantile(_CORE_QUANTILE)).float().mean() <= _MAX_SHARE_IN_OTHER_CORE)


def _discount_if_weak(model: NoiseModel, given: Tensor) -> NoiseModel:
    """Lower the rate of errors if the classifier is weak, because it then takes hard rows for wrong ones."""
    labels = given.argmax(1)
    is_accepted = model.posterior(given).argmax(1) == labels
    hard_share = float((model.log_probabilities.argmax(1) != labels)[is_accepted].float().mean())
    if not hard_share > _MAX_HARD_SHARE:
        return model
    discount = math.exp(-_DOUBT_PER_HARD_SHARE * (hard_share - _MAX_HARD_SHARE))
    factors = torch.full_like(model.transitions, discount).fill_diagonal_(1)
    return NoiseModel(model.log_probabilities, normalize(factors * model.transitions, p=1), is_weak=True)


def _posterior(logits: Tensor, transitions: Tensor, given: Tensor) -> Tensor:
    return (logits + transitions.log().T[given.argmax(1)]).softmax(1)


def _estimate_transitions(posterior: Tensor, given: Tensor) -> Tensor:
    """Return the transition matrix, smoothed towards one that spreads the same error rate evenly over the labels."""
    counts = posterior.T @ given
    error_rate = max(1 - float(counts.trace() / counts.sum()), _MIN_ERROR_RATE)
    prior_counts = _PRIOR_ROWS_PER_CLASS * len(counts) * _uniform_transitions(error_rate, given)
    return normalize(counts + prior_counts, p=1)


def _uniform_transitions(error_rate: float, given: Tensor) -> Tensor:
    classes = given.shape[1]
    return given.new_full((classes, classes), error_rate / (classes - 1)).fill_diagonal_(1 - error_rate)


def _best_logit_scale(predictions: Tensor, transitions: Tensor, given: Tensor) -> float:
    """Return the factor by which the regression's predictions become logits, chosen by maximum likelihood."""
    sample = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))[:_ROWS_FOR_LOGIT_SCALE]
    predictions = predictions[sample]
    likelihoods = given[sample] @ transitions.T  # The probability of each row's label, if the row has each class.

    def log_likelihood(scale: float) -> float:
        return float(((scale * predictions).softmax(1) * likelihoods).sum(1).log().sum())

    return max(_LOGIT_SCALES.tolist(), key=log_likelihood)
