"""Measures of a model's uncertainty about each row, computed from its logits."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.core.rows import RowFeatures
from lightning_lora.gradients.projection import random_signs
from lightning_lora.models.positions import Positions

_RESIDUAL_WIDTH = 1024
_MEASURES = 3
"""The number of columns before the residual in the result of :func:`uncertainty`."""


def uncertainty(logits: Tensor) -> Tensor:
    """Return measures of uncertainty, ``(positions, columns)``, for logits of shape ``(positions, classes)``.

    The first three columns are the entropy, the highest probability, and its margin over the second highest. The rest
    are the residual, ``probabilities - one_hot(likeliest class)``. A residual of more than 1,024 classes is shortened
    to 1,024 values by a random projection. With one output, as in regression, all columns are NaN.
    """
    if logits.shape[1] == 1:
        return logits.new_full((len(logits), _MEASURES + 1), torch.nan)  # The residual has one column too.
    probabilities = logits.softmax(1)
    top, classes = probabilities.topk(2)
    entropy = torch.special.entr(probabilities).sum(1)
    confidence = top[:, 0]
    margin = top[:, 0] - top[:, 1]
    # The probabilities can be as wide as a vocabulary, so they are turned into the residuals in place.
    residuals = probabilities.scatter_(1, classes[:, :1], top[:, :1] - 1)
    return torch.cat([torch.stack([entropy, confidence, margin], 1), _count_sketch(residuals)], 1)


def as_binary_choices(logits: Tensor) -> Tensor:
    """Convert multi-label logits, ``(rows, classes)``, to logits of no and yes per class, ``(rows * classes, 2)``."""
    return pad(logits.reshape(-1, 1), (1, 0))


def multi_label_uncertainty(logits: Tensor) -> Tensor:
    """Return :func:`uncertainty` for multi-label logits. Each class is a choice between no and yes.

    The first three columns are means over the classes. The residual has one value for each class, that of its yes.
    """
    by_class = uncertainty(as_binary_choices(logits)).unflatten(0, logits.shape)
    measures = by_class[..., :_MEASURES].mean(1)
    _no_residuals, yes_residuals = by_class[..., _MEASURES:].unbind(-1)
    return torch.cat([measures, _count_sketch(yes_residuals.contiguous())], 1)


def collect_row_features(hidden: Tensor, pooled: Tensor, uncertainties: Tensor, mask: Tensor) -> RowFeatures:
    """Return the rows' features, with each row's uncertainties averaged over its positions.

    Args:
        hidden: One hidden state for each row, ``(rows, width)``, which is passed through.
        pooled: The mean of each row's hidden states, ``(rows, width)``, which is passed through.
        uncertainties: The result of :func:`uncertainty` for the true entries of ``mask``.
        mask: The positions at which the model predicts something, ``(rows, positions)``.
    """
    means = mean_by_row(uncertainties, mask)
    entropy, confidence, margin = means[:, :_MEASURES].unbind(1)
    return RowFeatures(hidden, pooled, entropy, confidence, margin, residual=means[:, _MEASURES:])


def mean_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Average ``values``, one for each true entry of ``mask``, over each row. A row with none gets 0."""
    counts = mask.sum(1).clamp(min=1)
    trailing_axes = [1] * (values.ndim - 1)  # These let the counts broadcast over values that are vectors.
    return Positions.of(mask, len(values)).sum_by_row(values) / counts.view(-1, *trailing_axes)


@lru_cache(maxsize=4)
def _residual_signs(classes: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return random_signs("residual", classes).to(device)


def _count_sketch(residuals: Tensor) -> Tensor:
    """Shorten residuals that are too wide to keep for every row, preserving their inner products in expectation.

    Each class gets a fixed random sign, and class ``i`` is added to column ``i % 1024``. The input is overwritten.
    """
    classes = residuals.shape[1]
    if classes <= _RESIDUAL_WIDTH:
        return residuals
    signed = residuals.mul_(_residual_signs(classes, residuals.device))
    missing_to_next_multiple = -classes % _RESIDUAL_WIDTH
    padded = pad(signed, (0, missing_to_next_multiple))
    return padded.unflatten(1, (-1, _RESIDUAL_WIDTH)).sum(1)
