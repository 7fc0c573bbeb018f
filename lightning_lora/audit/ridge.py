"""Kernel ridge regression that predicts each row from all the other rows, at the cost of a single fit."""

import torch
from torch import Tensor

_LANDMARKS = 2048
_LANDMARKS_FOR_MANY_ROWS = 768
_MANY_ROWS = 40_000
_ROWS_AT_ONCE = 1024
_KERNEL_SHARPNESS = 1.5
"""The kernel of two rows is ``exp(-sharpness * d)``, where ``d`` is their squared distance divided by the mean one."""
_RIDGE_PENALTY = 1.0
_TINY = 1e-6


class LeaveOneOutRidge:
    """Ridge regression that predicts each row's targets from the rows outside its group, in closed form.

    A *group* is a set of rows that repeat each other, and would vouch for each other. It enters the regression once,
    with the features of its *first row* and the mean of its targets.

    Args:
        features: The rows' features, with shape ``(rows, width)``.
        first_rows: For each row, the index of the first row of its group. By default each row is a group.
    """

    def __init__(self, features: Tensor, first_rows: Tensor | None = None) -> None:
        self._features = features
        self._first_rows = torch.arange(len(features)) if first_rows is None else first_rows
        self._group_sizes = self._first_rows.bincount(minlength=len(features))[:, None]
        gram = _RIDGE_PENALTY * torch.eye(features.shape[1])
        for rows in self._first_rows.unique().split(_ROWS_AT_ONCE):
            chunk = features[rows]
            gram += chunk.T @ chunk
        self._inverse = torch.linalg.inv(gram.double()).float()
        # A row's leverage is the weight that its group's target has in the ordinary prediction for it.
        self._leverage = torch.empty(len(features), 1)
        for start in range(0, len(features), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            self._leverage[part, 0] = ((features[part] @ self._inverse) * features[self._first_rows[part]]).sum(1)

    def predict(self, targets: Tensor) -> Tensor:
        """Return what a regression that is fitted without each row's group predicts for that row."""
        # These are the groups' mean targets at their first rows, and zeros at the other rows.
        means = torch.zeros_like(targets).index_add_(0, self._first_rows, targets) / self._group_sizes.clamp(min=1)
        weights = self._inverse @ (self._features.T @ means)
        fitted = self._features @ weights
        residuals = means.sub_(fitted)[self._first_rows]
        return fitted.addcmul_(residuals, self._leverage / (1 - self._leverage[self._first_rows]), value=-1)


def first_of_groups(groups: Tensor) -> Tensor:
    """Return, for each row, the index of the first row that has the same value in ``groups``.

    Example:
        >>> first_of_groups(torch.tensor([7, 3, 7, 3, 5])).tolist()
        [0, 1, 0, 1, 4]
    """
    values, numbers = groups.unique(return_inverse=True)
    first = torch.zeros_like(values).scatter_reduce(0, numbers, torch.arange(len(groups)), "amin", include_self=False)
    return first[numbers]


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
