"""From logits to how unsure a model is about each row."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.core.rows import RowFeatures
from lightning_lora.gradients.projection import random_signs

_RESIDUAL_WIDTH = 1024


def uncertainty(logits: Tensor) -> Tensor:
    """For each position: the entropy, the highest probability, its lead over the second, and then the residual.

    With one output, as in regression, all are NaN.
    """
    if logits.shape[1] == 1:
        return logits.new_full((len(logits), 4), torch.nan)
    probabilities = logits.softmax(1)
    top, classes = probabilities.topk(2)
    doubts = torch.stack([torch.special.entr(probabilities).sum(1), top[:, 0], top[:, 0] - top[:, 1]], 1)
    return torch.cat([doubts, _folded(probabilities.scatter_(1, classes[:, :1], top[:, :1] - 1))], 1)


def as_binary_choices(logits: Tensor) -> Tensor:
    """Multi-label logits, ``(rows, classes)``, as those of a no and a yes for each class: ``(rows * classes, 2)``."""
    return pad(logits.reshape(-1, 1), (1, 0))


def multi_label_uncertainty(logits: Tensor) -> Tensor:
    """What :func:`uncertainty` gives, for rows that may have several classes. The first three are means over those."""
    by_class = uncertainty(as_binary_choices(logits)).unflatten(0, logits.shape)
    return torch.cat([by_class[..., :3].mean(1), _folded(by_class[..., 4].contiguous())], 1)


def features_of(hidden: Tensor, pooled: Tensor, uncertainties: Tensor, mask: Tensor) -> RowFeatures:
    """``uncertainties`` are those of the true entries of ``mask``, ``(rows, positions)``."""
    means = mean_by_row(uncertainties, mask)
    return RowFeatures(hidden, pooled, means[:, 0], means[:, 1], means[:, 2], means[:, 3:])


def sum_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Sum ``values``, one for each true entry of ``mask``, over each row, in an order that never varies."""
    spread = values.new_zeros(*mask.shape, *values.shape[1:])
    spread[mask] = values
    return spread.sum(1)


def mean_by_row(values: Tensor, mask: Tensor) -> Tensor:
    return sum_by_row(values, mask) / mask.sum(1).clamp(min=1).view(-1, *[1] * (values.ndim - 1))


def _folded(residuals: Tensor) -> Tensor:
    """A count sketch, which keeps inner products in expectation: a vocabulary is too wide to keep for every row."""
    if (classes := residuals.shape[1]) <= _RESIDUAL_WIDTH:
        return residuals
    signed = pad(residuals.mul_(random_signs("residual", classes).to(residuals)), (0, -classes % _RESIDUAL_WIDTH))
    return signed.unflatten(1, (-1, _RESIDUAL_WIDTH)).sum(1)
