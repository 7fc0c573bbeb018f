"""The result of one check of the rows, and how several measurements of the same rows are weighed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.audit.calibration import MIN_SAMPLE_ROWS
from lightning_lora.audit.result import FLAGGING_THRESHOLD, Confusion, RowFinding, Suggestion
from lightning_lora.core.text import counted

SURE_PROBABILITY = 0.8
"""A suggestion is written into the data only if it is at least this likely."""

_TINY = 1e-7


class Verdict(NamedTuple):
    """What one check says of the audited rows, which it refers to by their indices.

    Attributes:
        suspicion: The probability that each row has the fault. It is exactly 0 for a row that was not judged.
        explain: Returns the finding for a row, in case it is flagged.
        suggest: Returns the likeliest other label for a row, if one is known.
        confusions: The pairs of classes that are confused as a whole.
        caveats: Sentences that tell the user what the check could not judge.
    """

    suspicion: Tensor
    explain: Callable[[int], RowFinding]
    suggest: Callable[[int], Suggestion | None] = lambda _: None
    confusions: Sequence[Confusion] = ()
    caveats: Sequence[str] = ()


def evidence_weights(suspicions: Sequence[Tensor]) -> list[float]:
    """Return how much to trust each of several measurements, such as those of a frozen and of a trained model.

    A model that cannot tell the rows apart flags hardly any. Neither does one that has learnt every wrong answer by
    heart. So each measurement counts in proportion to the rows that it flags.

    Example:
        >>> evidence_weights([torch.tensor([0.9, 0.8, 0.1]), torch.tensor([0.1, 0.1, 0.1])])
        [0.75, 0.25]
    """
    counts = [1 + int((suspicion > FLAGGING_THRESHOLD).sum()) for suspicion in suspicions]
    return [count / sum(counts) for count in counts]


def blend_suspicions(suspicions: Sequence[Tensor]) -> Tensor:
    """Return the weighted mean of several measurements' log-odds, as a probability. A row that none judged keeps 0."""
    weighted = zip(suspicions, evidence_weights(suspicions), strict=True)
    log_odds = torch.stack([weight * suspicion.logit(_TINY) for suspicion, weight in weighted]).sum(0)
    return torch.where(torch.stack(list(suspicions)).any(0), log_odds.sigmoid(), 0)


def caveats_on_checked_rows(is_informative: Tensor) -> list[str]:
    """Return a sentence for the user if the audit could not learn from some of the checked rows."""
    if is_informative.all():
        return []
    return [
        f"The audit follows you on {counted(int((~is_informative).sum()), 'checked row')} that it had not flagged, but "
        f"draws no conclusion about other rows. That takes at least {MIN_SAMPLE_ROWS} such rows of which most are "
        "right, so confirm right rows too."
    ]
