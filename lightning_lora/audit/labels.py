"""Estimating which class labels are wrong, and what they should be, from the rows' frozen embeddings.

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

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, one_hot

from lightning_lora.audit.ridge import LeaveOneOutRidge, kernel_features

MIN_CLASS_ROWS = 10
"""A class with fewer distinct rows looks wrong to any classifier, so its rows are not judged."""

_INITIAL_ERROR_RATE = 0.1
_MIN_ERROR_RATE = 1e-3
_PRIOR_ROWS_PER_CLASS = 5
"""Each row of the transition matrix is smoothed as if it had this many more rows for each class."""
_CONFUSED_SHARE = 0.35
"""A class is confused with another if more than this share of its rows has the other's label."""
_RIDGE_ROUNDS = 7
_TRANSITION_UPDATES_PER_ROUND = 3
_LOGIT_SCALES = torch.logspace(0, 1.8, 30)
_TINY = 1e-6


class LabelAudit(NamedTuple):
    """What :func:`audit_labels` found.

    Attributes:
        suspicion: The probability that each row's label is wrong.
        suggestions: Each row's likeliest class other than its label, or its label if the row was not judged.
        confused: The pairs ``(class, label)`` in which a large share of the class has that other label.
        unjudged_classes: The classes that have too few rows to be judged. Their rows have a suspicion of 0.
    """

    suspicion: Tensor
    suggestions: Tensor
    confused: list[tuple[int, int]]
    unjudged_classes: list[int]


def audit_labels(embeddings: Tensor, labels: Tensor, groups: Tensor | None = None) -> LabelAudit:
    """Estimate how likely each label is to be wrong.

    Args:
        embeddings: The rows' embeddings by a model that was not trained on these labels, with shape ``(rows, width)``.
        labels: Each row's class, as an integer.
        groups: An integer for each row, which repeats of one text share. A row is judged without the others of its
            group, since they would vouch for each other. By default, rows with identical embeddings form a group.
    """
    embeddings = normalize(embeddings.float())
    if groups is None:
        _, groups = embeddings.unique(dim=0, return_inverse=True)
    labels_of_groups, _ = torch.stack([labels, groups]).unique(dim=1)
    classes, distinct_rows = labels_of_groups.unique(return_counts=True)
    judged_classes = classes[distinct_rows >= MIN_CLASS_ROWS]
    suspicion = embeddings.new_zeros(len(labels))
    suggestions = labels.clone()
    if len(judged_classes) < 2:
        return LabelAudit(suspicion, suggestions, [], classes.tolist())

    is_judged = torch.isin(labels, judged_classes)
    # From here on, the judged classes are numbered from 0.
    given = one_hot(torch.searchsorted(judged_classes, labels[is_judged])).float()
    predict = _leave_group_out(embeddings[is_judged], groups[is_judged])
    start, is_confused = _undo_confusions(predict(given), given)
    posterior = _ridge_posterior(predict, given, start)

    other_classes = posterior.masked_fill(given.bool(), -1)
    suspicion[is_judged] = (posterior * (1 - given)).sum(1).clamp(max=1)
    suggestions[is_judged] = judged_classes[other_classes.argmax(1)]
    confused = [(true, label) for true, label in judged_classes[is_confused.nonzero()].tolist()]
    return LabelAudit(suspicion, suggestions, confused, classes[distinct_rows < MIN_CLASS_ROWS].tolist())


def calibrate(suspicion: Tensor, is_wrong_by_row: Mapping[int, bool]) -> Tensor:
    """Return the suspicion after correcting it by a random sample of rows that a person has checked.

    A mistake that annotators often share looks like a right label, so the data alone shows too few mistakes. Platt
    scaling corrects that: it fits a slope and an intercept for the suspicion's logit, and keeps the rows' order. A
    prior holds both near their neutral values when the sample is small. The checked rows themselves get 0 or 1.
    """
    rows = list(is_wrong_by_row)
    is_wrong = suspicion.new_tensor(list(is_wrong_by_row.values()))
    logits = suspicion.logit(_TINY)
    parameters = suspicion.new_zeros(2, requires_grad=True)  # The logarithm of the slope, and the intercept.
    optimizer = torch.optim.LBFGS([parameters], max_iter=50, line_search_fn="strong_wolfe")

    def scaled(values: Tensor) -> Tensor:
        log_slope, intercept = parameters
        return log_slope.exp() * values + intercept

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(scaled(logits[rows]), is_wrong, reduction="sum")
        loss = loss + parameters.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(penalised_loss)
    calibrated = scaled(logits).detach().sigmoid()
    calibrated[suspicion == 0] = 0  # These rows were not judged.
    calibrated[rows] = is_wrong
    return calibrated


def _leave_group_out(embeddings: Tensor, groups: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that predicts each row's soft targets from those of the rows outside its group."""
    _, groups = groups.unique(return_inverse=True)
    # Each group enters the regression as one row, so leaving that row out leaves out the whole group.
    ridge = LeaveOneOutRidge(kernel_features(_group_means(embeddings, groups)))
    return lambda targets: ridge.predict(_group_means(targets, groups))[groups]


def _undo_confusions(predicted_labels: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Return soft targets in which only the confused pairs are corrected, and a mask ``[class, label]`` of those."""
    # Most rows with a class's label belong to that class, so the labels that are predicted for them estimate its row of
    # the transition matrix.
    transitions = normalize((given.T @ predicted_labels).clamp(min=_TINY), p=1)
    # A row's predicted labels are its class probabilities times that matrix, so its inverse recovers the probabilities.
    probabilities = predicted_labels @ torch.linalg.pinv(transitions)
    posterior = _posterior(probabilities.clamp(min=_TINY).log(), transitions, given)

    shares = normalize(posterior.T @ given, p=1)
    is_confused = (shares > _CONFUSED_SHARE).fill_diagonal_(False)
    # A row may keep its label, or move to a class that is confused with that label.
    is_allowed = given + given @ is_confused.T.float()
    return normalize(posterior * is_allowed + _TINY * given, p=1), is_confused


def _ridge_posterior(predict: Callable[[Tensor], Tensor], given: Tensor, start: Tensor) -> Tensor:
    """Run expectation maximisation with the leave-one-out classifier, from the soft targets ``start``."""
    posterior = start
    # A transition matrix with no errors would never learn any, so the first one assumes a few more than `start` has.
    doubted_start = start @ _uniform_transitions(_INITIAL_ERROR_RATE, given)
    transitions = _estimate_transitions(doubted_start, given)
    for _ in range(_RIDGE_ROUNDS):
        predictions = predict(posterior)
        for _ in range(_TRANSITION_UPDATES_PER_ROUND):
            logits = _best_logit_scale(predictions, transitions, given) * predictions
            posterior = _posterior(logits, transitions, given)
            transitions = _estimate_transitions(posterior, given)
    return posterior


def _posterior(logits: Tensor, transitions: Tensor, given: Tensor) -> Tensor:
    return (logits + (given @ transitions.T).log()).softmax(1)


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
    likelihoods = given @ transitions.T  # The probability of each row's label, if the row has each class.

    def log_likelihood(scale: float) -> float:
        return float(((scale * predictions).softmax(1) * likelihoods).sum(1).log().sum())

    return max(_LOGIT_SCALES.tolist(), key=log_likelihood)


def _group_means(values: Tensor, groups: Tensor) -> Tensor:
    sizes = groups.bincount()
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values)
    return sums / sizes[:, None]
