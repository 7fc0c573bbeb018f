"""Fitting a few parameters to a small sample."""

from collections.abc import Callable

import torch
from torch import Tensor

_ITERATIONS = 100


def most_probable(negative_log_likelihood: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """Return the ``size`` parameters that maximise a likelihood times a standard normal prior on each of them.

    Example:
        >>> most_probable(lambda mean: (mean - 3).square().sum() / 2, size=1).tolist()
        [1.5]
    """
    with torch.enable_grad():
        parameters = torch.zeros(size, requires_grad=True)
        optimizer = torch.optim.LBFGS([parameters], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def loss_with_gradient() -> Tensor:
            optimizer.zero_grad()
            loss = negative_log_likelihood(parameters) + parameters.square().sum() / 2
            loss.backward()
            return loss

        optimizer.step(loss_with_gradient)
    return parameters.detach()
