"""Measures of a model's uncertainty about each row, computed from its logits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.core.rows import RowFeatures
from lightning_lora.gradients.projection import random_signs

_RESIDUAL_WIDTH = 1024


def uncertainty(logits: Tensor) -> Tensor:
    """Return measures of uncertainty for logits of shape ``(positions, classes)``, one row for each position.

    The first three columns are the entropy, the highest probability, and its margin over the second highest. The rest
    are the residual, ``probabilities - one_hot(likeliest class)``, sketched to at most 1,024 values. With one output,
    as in regression, all columns are NaN.
    """
    if logits.shape[1] == 1:
        return logits.new_full((len(logits), 4), torch.nan)
    probabilities = logits.softmax(1)
    top, classes = probabilities.topk(2)
    measures = torch.stack([torch.special.entr(probabilities).sum(1), top[:, 0], top[:, 0] - top[:, 1]], 1)
    return torch.cat([measures, _count_sketch(probabilities.scatter_(1, classes[:, :1], top[:, :1] - 1))], 1)


def as_binary_choices(logits: Tensor) -> Tensor:
    """Convert multi-label logits, ``(rows, classes)``, to logits of no and yes per class, ``(rows * classes, 2)``."""
    return pad(logits.reshape(-1, 1), (1, 0))


def multi_label_uncertainty(logits: Tensor) -> Tensor:
    """Return :func:`uncertainty` for multi-label logits. The first three columns are means over the classes."""
    by_class = uncertainty(as_binary_choices(logits)).unflatten(0, logits.shape)
    return torch.cat([by_class[..., :3].mean(1), _count_sketch(by_class[..., 4].contiguous())], 1)


def collect_row_features(hidden: Tensor, pooled: Tensor, uncertainties: Tensor, mask: Tensor) -> RowFeatures:
    """Return the rows' features, with each row's uncertainties averaged over its positions.

    ``uncertainties`` is the result of :func:`uncertainty` for the true entries of ``mask``, ``(rows, positions)``.
    """
    means = mean_by_row(uncertainties, mask)
    return RowFeatures(hidden, pooled, means[:, 0], means[:, 1], means[:, 2], means[:, 3:])


def sum_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Sum ``values``, one for each true entry of ``mask``, over each row, in an order that never varies."""
    spread = values.new_zeros(*mask.shape, *values.shape[1:])
    spread[mask] = values
    return spread.sum(1)


def mean_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Average ``values``, one for each true entry of ``mask``, over each row. A row with none gets 0."""
    return sum_by_row(values, mask) / mask.sum(1).clamp(min=1).view(-1, *[1] * (values.ndim - 1))


def _count_sketch(residuals: Tensor) -> Tensor:
    """Shorten residuals that are too wide to keep for every row, preserving their inner products in expectation."""
    if (classes := residuals.shape[1]) <= _RESIDUAL_WIDTH:
        return residuals
    signed = pad(residuals.mul_(random_signs("residual", classes).to(residuals)), (0, -classes % _RESIDUAL_WIDTH))
    return signed.unflatten(1, (-1, _RESIDUAL_WIDTH)).sum(1)
