"""Soft clustering of clients, from the inner products of their features.

A client's *features* are a vector that describes what it has learnt, such as its classification head. Its *memberships*
are its probabilities of belonging to each cluster.
"""

import warnings

import torch
from torch import Tensor

_VARIANCE_FLOOR = 1e-3
_RESTARTS = 3


def centered_gram(gram: Tensor) -> Tensor:
    """Return the inner products that the vectors behind ``gram`` would have with their mean subtracted."""
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()


def fit_memberships(gram: Tensor, memberships: Tensor, seed: int) -> Tensor:
    """Fit a Gaussian mixture to the clients' principal components, and return each client's posterior.

    Args:
        gram: The inner products of the clients' feature vectors, of shape ``(clients, clients)``.
        memberships: The previous posterior, of shape ``(clients, clusters)``. Each new cluster takes the position of
            the previous one that it overlaps most.
        seed: Random seed of the mixture's initialisation.

    Returns:
        The new posterior. It is the previous one if there are no more clients than clusters, or if all are alike.
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    clients, clusters = memberships.shape
    gram = gram.double()
    eigenvalues, eigenvectors = torch.linalg.eigh(centered_gram(gram))
    are_all_alike = eigenvalues[-1] <= 1e-12 * gram.trace()  # The largest variance is only rounding error.
    if clients <= clusters or are_all_alike:
        return memberships

    # These are the clients' coordinates along as many principal components as there are clusters.
    points = eigenvectors[:, -clusters:] * eigenvalues[-clusters:].clamp(min=0).sqrt()
    points /= points.square().mean().sqrt()
    mixture = GaussianMixture(
        clusters, covariance_type="diag", reg_covar=_VARIANCE_FLOOR, n_init=_RESTARTS, random_state=seed
    )
    # scikit-learn warns if there are fewer distinct points than clusters, which is harmless here.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(points.numpy())
        posterior = torch.from_numpy(mixture.predict_proba(points.numpy())).to(memberships)

    overlap = memberships.T @ posterior
    _, order = linear_sum_assignment(overlap.numpy(), maximize=True)
    return posterior[:, order]
