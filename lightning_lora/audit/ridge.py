"""Kernel ridge regression that predicts each row from all the other rows, at the cost of a single fit."""

import torch
from torch import Tensor

_LANDMARKS = 2048
_LANDMARKS_FOR_MANY_ROWS = 1024
_MANY_ROWS = 20_000
_ROWS_AT_ONCE = 4096
_KERNEL_SHARPNESS = 1.5
"""The kernel of two rows is ``exp(-sharpness * d)``, where ``d`` is their squared distance divided by the mean one."""
_RIDGE_PENALTY = 1.0
_TINY = 1e-6


class LeaveOneOutRidge:
    """Ridge regression that predicts each row's targets from all the other rows, in closed form.

    Args:
        features: The rows' features, with shape ``(rows, width)``.
    """

    def __init__(self, features: Tensor) -> None:
        self._features = features
        penalty = _RIDGE_PENALTY * torch.eye(features.shape[1], device=features.device)
        self._inverse = torch.linalg.inv((features.T @ features + penalty).double()).float()
        # A row's leverage is the weight that its own target has in the ordinary prediction for it.
        leverages = [((chunk @ self._inverse) * chunk).sum(1) for chunk in features.split(_ROWS_AT_ONCE)]
        self._leverage = torch.cat(leverages)[:, None]

    def predict(self, targets: Tensor) -> Tensor:
        """Return what a regression that is fitted without each row predicts for that row."""
        weights = self._inverse @ (self._features.T @ targets)
        fitted = self._features @ weights
        return (fitted - self._leverage * targets) / (1 - self._leverage)


def kernel_features(embeddings: Tensor) -> Tensor:
    """Return features whose dot products approximate a Gaussian kernel plus 1, which stands for an intercept.

    This is the Nyström method. It is exact up to 2,048 rows. Beyond that it compares each row with a fixed number of
    random rows, the *landmarks*, so time and memory grow linearly.
    """
    count = _LANDMARKS_FOR_MANY_ROWS if len(embeddings) > _MANY_ROWS else _LANDMARKS
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))
    landmarks = embeddings[order[:count]]
    mean_squared_distance = 2 * embeddings.var(0, correction=0).sum().clamp(min=_TINY)

    def kernel(rows: Tensor) -> Tensor:
        squared_distances = torch.cdist(rows, landmarks).square()
        return torch.exp(-_KERNEL_SHARPNESS * squared_distances / mean_squared_distance) + 1

    eigenvalues, eigenvectors = torch.linalg.eigh(kernel(landmarks).double())
    is_kept = eigenvalues > _TINY * eigenvalues.mean()
    whitening = (eigenvectors[:, is_kept] / eigenvalues[is_kept].sqrt()).float()
    features = embeddings.new_empty(len(embeddings), whitening.shape[1])
    for rows, output in zip(embeddings.split(_ROWS_AT_ONCE), features.split(_ROWS_AT_ONCE), strict=True):
        torch.mm(kernel(rows), whitening, out=output)
    return features
