"""The object through which a selection strategy sees the candidate rows and the model.

A *strategy* is the rule by which active learning chooses the next rows to train on. The *candidates* are the rows that
it has not chosen yet.
"""

from collections.abc import Sequence
from typing import Literal, Protocol, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError
from lightning_lora.selection.acquisition import highest
from lightning_lora.selection.pool import Ids

Feature = Literal["entropy", "confidence", "margin", "hidden", "residual"]


class PoolScorer(Protocol):
    """The interface through which :class:`Candidates` runs the most recently trained model on rows.

    Each method matches the one of the same name in :class:`Candidates`. Every tensor that it returns has one entry for
    each of ``ids``, and is the same on all ranks.
    """

    def features(self, ids: Ids, names: Sequence[Feature]) -> list[Tensor]: ...

    def disagreement(self, ids: Ids) -> Tensor: ...

    def losses(self, ids: Ids) -> Tensor: ...


class Candidates:
    """The rows that a strategy may choose, with methods that run the current model on them.

    Under DDP, every rank must call the same methods in the same order.

    Attributes:
        rows: The ids of the candidates, in ascending order.
        labeled: The ids of the rows that the model was trained on.
        random: A NumPy generator whose state depends only on the seed and the round.
    """

    def __init__(
        self, rows: Ids, labeled: Ids, random: np.random.Generator, scorer: PoolScorer, may_read_labels: bool
    ) -> None:
        self.rows = torch.from_numpy(rows)
        self.labeled = torch.from_numpy(labeled)
        self.random = random
        self._scorer = scorer
        self._may_read_labels = may_read_labels

    def features(self, *names: Feature, rows: Tensor | None = None) -> list[Tensor]:
        """Return each named feature of the candidates, or of other ``rows``, from one pass that reads no label.

        ``entropy``, ``confidence`` (the highest probability) and ``margin`` (its lead over the second highest) have the
        shape ``(rows,)``. ``hidden``, the last hidden state, has the shape ``(rows, width)``. ``residual`` has the
        shape ``(rows, classes)``: it holds the predicted probabilities, with 1 subtracted at the likeliest class.
        """
        for name in names:
            require_choice("A feature", name, get_args(Feature))
        ids = self.rows if rows is None else rows
        return self._scorer.features(np.asarray(ids, dtype=np.int64), names)

    def disagreement(self) -> Tensor:
        """Return how much the model's predictions for each candidate differ between forward passes with dropout.

        This is the score of BALD (Bayesian active learning by disagreement): the entropy of the mean prediction, minus
        the mean of the predictions' entropies. It does not use the candidates' labels.
        """
        return self._scorer.disagreement(self.rows.numpy())

    def losses(self) -> Tensor:
        """Return each candidate's mean loss on its own label. The strategy has to set ``needs_labels = True``."""
        if not self._may_read_labels:
            raise InputError("The strategy reads the candidates' labels. Declare that: strategy.needs_labels = True.")
        return self._scorer.losses(self.rows.numpy())

    def highest(self, scores: Tensor, count: int) -> Tensor:
        """Return the ids of the ``count`` candidates with the highest ``scores``.

        Ties are broken at random, and a candidate whose score is not finite is left out.
        """
        scores = torch.as_tensor(scores).cpu()
        if scores.shape != self.rows.shape:
            raise InputError(
                f"The scores have the shape {tuple(scores.shape)}; give one for each of {len(self.rows)} candidates."
            )
        return self.rows[highest(scores, count, self.random)]
