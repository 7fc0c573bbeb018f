"""The rules of DistiLLM's adaptive off-policy schedule, and the curricula of DistiLLM-2 (arXiv 2503.07067).

Throughout, ``progress`` is the number of the update, counted from 1, divided by the number of updates.

DistiLLM trains some batches on the student's own answers, and keeps those in a buffer. Such a batch is either *fresh*,
that is newly generated, or replayed from the buffer.

The *skew* is a model's own share in the mixture that a skew KL divergence compares it with. DistiLLM-2's *skew
curriculum* sets it for each answer from the answer's *gap*, which says how much the two models disagree on that answer.
The *usual* gap is the mean over the first updates.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Freshness = Literal["decreasing", "constant", "increasing"]
BatchOrigin = Literal["dataset", "generated", "replayed"]
"""Where a batch's answers come from: the data set, sampling in this step, or earlier sampling."""

_LEAST_SKEW = 0.01


@dataclass(frozen=True)
class OffPolicy:
    """The state of DistiLLM's schedule.

    Attributes:
        share: The fraction of batches that train on the student's own answers, which the paper calls phi.
        baseline: The validation loss that the next one is compared with.
    """

    share: float
    baseline: float | None = None

    def choose_origin(self, draw: float, progress: float, is_full: bool, freshness: Freshness) -> BatchOrigin:
        """Return where a batch comes from, given a uniform ``draw`` from [0, 1) and whether the buffer is full.

        ``freshness`` says how the fraction of the student's batches that are fresh changes over the training. Until
        the buffer is full, all of them are fresh.
        """
        fresh = self.share * {"decreasing": 1 - progress, "constant": 0.5, "increasing": progress}[freshness]
        if draw < (fresh if is_full else self.share):
            return "generated"
        return "replayed" if draw < self.share else "dataset"

    def after_validation(self, loss: float, tolerance: float, increment: float) -> "OffPolicy":
        """Return the next state. A loss of ``baseline + tolerance`` or more raises the share and the baseline."""
        if self.baseline is None:
            return OffPolicy(self.share, loss)
        return OffPolicy(min(self.share + increment, 1.0), loss) if loss >= self.baseline + tolerance else self


def student_term_weight(progress: float) -> float:
    """Return the weight of the loss on the student's answer. The loss on the teacher's answer has 2 minus that.

    >>> [student_term_weight(progress) for progress in (0, 0.25, 1)]
    [1.0, 1.25, 1.5]
    """
    return 1 + min(1, 2 * progress) / 2


def adapted_skews(gaps: Tensor, usual_gap: float, skew: float) -> Tensor:
    """Return a skew for each answer: ``1 - (1 - skew) * usual_gap / gap``, kept between 0.01 and ``skew``.

    An answer's gap is its geometric mean token probability under the model that wrote it, minus that under the other.
    """
    skews = 1 - (1 - skew) * usual_gap / (gaps + 1e-5)  # The small constant avoids dividing by a gap of 0.
    return skews.nan_to_num(nan=skew).clamp(min=min(_LEAST_SKEW, skew), max=skew)
