"""The linear datamodeling score (Park et al., arXiv 2303.14186): do scores predict what retraining does?"""

from typing import NamedTuple

import torch
from scipy.stats import rankdata
from torch import Tensor

from lightning_lora.errors import InputError


class Retrainings(NamedTuple):
    """Models that were trained on random subsets of the rows.

    Attributes:
        train_rows: The ids of the training rows, ascending.
        query_rows: Those of the queries.
        included: ``(subsets, train)``, true for the rows that each model was trained on.
        losses: ``(subsets, queries)``: each query's loss under each model.
    """

    train_rows: Tensor
    query_rows: Tensor
    included: Tensor
    losses: Tensor


def random_subsets(rows: int, subsets: int, fraction: float, seed: int) -> Tensor:
    """``(subsets, rows)``. Asking for more subsets leaves the first ones as they were."""
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([torch.randperm(rows, generator=generator) < round(fraction * rows) for _ in range(subsets)])


def linear_datamodeling_score(scores: Tensor, retrainings: Retrainings) -> float:
    """For each query, the rank correlation of a subset's summed scores with the negated loss; then the mean.

    A query whose sums or losses do not vary counts as 0.

    Args:
        scores: ``(queries, train)``, positive where a row lowers the query's loss.
        retrainings: From ``lightning_lora.retraining.retrain_on_subsets``.

    Example:
        >>> included, losses = torch.eye(3).bool(), torch.tensor([[0.1], [0.5], [0.3]])
        >>> retrainings = Retrainings(torch.arange(3), torch.arange(1), included, losses)
        >>> round(linear_datamodeling_score(torch.tensor([[9.0, 1.0, 2.0]]), retrainings), 6)
        1.0
    """
    expected = (len(retrainings.query_rows), len(retrainings.train_rows))
    if scores.shape != expected:
        raise InputError(f"scores has shape {tuple(scores.shape)}; give (queries, train), which is {expected}.")
    predicted = retrainings.included.double() @ scores.cpu().double().T
    ranks = (torch.from_numpy(rankdata(values, axis=0)) for values in (predicted, -retrainings.losses))
    first, second = (rank - rank.mean(0) for rank in ranks)
    return float(torch.cosine_similarity(first, second, dim=0).mean())
