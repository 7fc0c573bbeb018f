"""The linear datamodeling score (Park et al., arXiv 2303.14186), which tests whether scores predict retraining.

A *query* is an example whose loss the influence scores explain, here a validation row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.errors import InputError


class Retrainings(NamedTuple):
    """The query losses of models that were trained on random subsets of the training rows.

    Attributes:
        train_rows: The ids of the training rows, in ascending order.
        query_rows: The ids of the queries.
        included: A mask of shape ``(subsets, train)`` that is true for the rows that each model was trained on.
        losses: Each query's loss under each model, of shape ``(subsets, queries)``.
    """

    train_rows: Tensor
    query_rows: Tensor
    included: Tensor
    losses: Tensor


def random_subsets(rows: int, subsets: int, fraction: float, seed: int) -> Tensor:
    """Return a mask of shape ``(subsets, rows)`` in which each subset has a random ``fraction`` of the rows.

    With the same seed, asking for more subsets leaves the first ones as they were.
    """
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([torch.randperm(rows, generator=generator) < round(fraction * rows) for _ in range(subsets)])


def linear_datamodeling_score(scores: Tensor, retrainings: Retrainings) -> float:
    """Measure how well the scores predict the results of retraining, on a scale from -1 to 1.

    The prediction for a subset is the sum of its rows' scores. For each query, this function takes Spearman's rank
    correlation, over the subsets, between that sum and the query's negated loss after training on the subset. It
    returns the mean over the queries. A query whose sums or losses are the same for all subsets counts as 0.

    Args:
        scores: The scores, of shape ``(queries, train)``, positive where a row lowers the query's loss.
        retrainings: The result of ``lightning_lora.retraining.retrain_on_subsets``.

    Example:
        >>> included, losses = torch.eye(3).bool(), torch.tensor([[0.1], [0.5], [0.3]])
        >>> retrainings = Retrainings(torch.arange(3), torch.arange(1), included, losses)
        >>> round(linear_datamodeling_score(torch.tensor([[9.0, 1.0, 2.0]]), retrainings), 6)
        1.0
    """
    # SciPy's statistics take a while to import, and only this function needs them.
    from scipy.stats import rankdata

    expected = (len(retrainings.query_rows), len(retrainings.train_rows))
    if scores.shape != expected:
        raise InputError(f"scores has shape {tuple(scores.shape)}; give (queries, train), which is {expected}.")
    predicted = retrainings.included.double() @ scores.cpu().double().T

    def centered_ranks(values: Tensor) -> Tensor:
        ranks = torch.from_numpy(rankdata(values, axis=0))
        return ranks - ranks.mean(0)

    correlations = torch.cosine_similarity(centered_ranks(predicted), centered_ranks(-retrainings.losses), dim=0)
    return float(correlations.mean())
