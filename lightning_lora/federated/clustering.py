"""Soft clusters of clients, from the inner products of their features alone."""

import warnings

import torch
from torch import Tensor

_VARIANCE_FLOOR, _STARTS = 1e-3, 3


def refitted(gram: Tensor, memberships: Tensor, seed: int) -> Tensor:
    """A Gaussian mixture's posterior ``(clients, clusters)``, with the clusters in the order of ``memberships``.

    Those stay as they are if there are no more clients than clusters, or all are alike.
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    clients, clusters = memberships.shape
    gram = gram.double()
    values, vectors = torch.linalg.eigh(gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean())
    if clients <= clusters or values[-1] <= 1e-12 * gram.trace():
        return memberships
    points = vectors[:, -clusters:] * values[-clusters:].clamp(min=0).sqrt()
    points /= points.square().mean().sqrt()
    mixture = GaussianMixture(
        clusters, covariance_type="diag", reg_covar=_VARIANCE_FLOOR, n_init=_STARTS, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Fewer distinct points than clusters.
        posterior = torch.from_numpy(mixture.fit(points.numpy()).predict_proba(points.numpy())).to(memberships)
    return posterior[:, linear_sum_assignment((memberships.T @ posterior).numpy(), maximize=True)[1]]
