"""What a strategy is given."""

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


class Observer(Protocol):
    """The model of the round that has just ended. Each result has a line for each id, and is the same on all ranks."""

    def features(self, ids: Ids, names: Sequence[Feature]) -> list[Tensor]: ...

    def disagreement(self, ids: Ids) -> Tensor: ...

    def losses(self, ids: Ids) -> Tensor: ...

    def influence(self, ids: Ids) -> Tensor: ...


class Candidates:
    """The rows that may be chosen, and the model's view of them. Under DDP all ranks must make the same calls.

    Attributes:
        rows: The candidates' ids, ascending.
        labeled: The ids of the rows that were trained on.
        random: A generator that depends only on the seed and the round.
    """

    def __init__(
        self, rows: Ids, labeled: Ids, random: np.random.Generator, observer: Observer, may_read_labels: bool
    ) -> None:
        self.rows, self.labeled, self.random = torch.from_numpy(rows), torch.from_numpy(labeled), random
        self._observer, self._may_read_labels = observer, may_read_labels

    def features(self, *names: Feature, rows: Tensor | None = None) -> list[Tensor]:
        """One pass gives all that are named, for ``rows`` or by default the candidates. It reads no label.

        ``entropy``, ``confidence`` and ``margin`` are numbers. ``hidden`` is a vector, and so is ``residual``, the
        probabilities less 1 at the likeliest class.
        """
        for name in names:
            require_choice("A feature", name, get_args(Feature))
        return self._observer.features(np.asarray(self.rows if rows is None else rows, dtype=np.int64), names)

    def disagreement(self) -> Tensor:
        """BALD's score: how much passes with dropout disagree. It reads no label."""
        return self._observer.disagreement(self.rows.numpy())

    def losses(self) -> Tensor:
        """The mean loss of each candidate's own label."""
        return self._with_labels().losses(self.rows.numpy())

    def influence(self) -> Tensor:
        """LESS's score, for the built-in strategy, which has the snapshots taken."""
        return self._with_labels().influence(self.rows.numpy())

    def highest(self, scores: Tensor, count: int) -> Tensor:
        """The ids of the candidates with the highest scores. Ties are drawn, and what is not finite is left out."""
        if (scores := torch.as_tensor(scores).cpu()).shape != self.rows.shape:
            raise InputError(f"The scores have the shape {tuple(scores.shape)}; give one for each of {len(self.rows)}.")
        return self.rows[highest(scores, count, self.random)]

    def _with_labels(self) -> Observer:
        if not self._may_read_labels:
            raise InputError("The strategy reads the candidates' labels. Declare that: strategy.needs_labels = True.")
        return self._observer
