"""The rules of DistiLLM's adaptive off-policy schedule, and the curricula of DistiLLM-2 (arXiv 2503.07067).

``progress`` is the number of the update, counted from 1, over the number of updates.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Freshness = Literal["decreasing", "constant", "increasing"]
Source = Literal["dataset", "generated", "replayed"]

_LEAST_SKEW = 0.01


@dataclass(frozen=True)
class OffPolicy:
    """``share`` is the paper's phi: of the batches that the student wrote. ``baseline`` is a validation loss."""

    share: float
    baseline: float | None = None

    def source(self, draw: float, progress: float, is_full: bool, freshness: Freshness) -> Source:
        """Where a batch comes from, for a draw from [0, 1)."""
        fresh = self.share * {"decreasing": 1 - progress, "constant": 0.5, "increasing": progress}[freshness]
        if draw < (fresh if is_full else self.share):
            return "generated"
        return "replayed" if draw < self.share else "dataset"

    def after_validation(self, loss: float, tolerance: float, increment: float) -> "OffPolicy":
        """The share only rises when the loss does, and the baseline never falls."""
        if self.baseline is None:
            return OffPolicy(self.share, loss)
        return OffPolicy(min(self.share + increment, 1.0), loss) if loss >= self.baseline + tolerance else self


def balance(progress: float) -> float:
    """The weight of the term on the student's answer. That on the teacher's has the rest of 2."""
    return 1 + min(1, 2 * progress) / 2


def adapted_skews(gaps: Tensor, usual_gap: float, skew: float) -> Tensor:
    """A skew for each answer. Its gap is its author's geometric mean probability, less that of the other model."""
    return (1 - (1 - skew) * usual_gap / (gaps + 1e-5)).nan_to_num(skew).clamp(min(_LEAST_SKEW, skew), skew)
