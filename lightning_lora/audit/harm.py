"""Using the rows' influence on trusted queries as evidence.

A row's *cosine harm* is the sum over the queries of how much its gradient points against theirs. Right rows can have a
high harm too, so harm flags a row alone only where it is extreme, or where the row teaches a reply that the model
wrongly gives. For labels it only adds to the other evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.audit.duplicates import canonical
from lightning_lora.audit.findings import Finding
from lightning_lora.audit.result import RowFinding
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.audit.verdicts import Verdict

_MAD_PER_DEVIATION = 0.6745
"""The median absolute deviation of a normal distribution, in standard deviations."""
_EXTREME_DEVIATIONS = 5.0
_LOG_ODDS_PER_DEVIATION = 0.25
_MAX_DEVIATIONS_FOR_LABELS = 2.0
_MIN_WRONG_ANSWERS = 2
_MIN_ROWS = 20


class HarmEvidence(NamedTuple):
    """What influence scoring has found out about the audited rows.

    Attributes:
        harm: Each row's harm, by index. It is NaN for a row that was not scored.
        cosine_harm: Each row's cosine harm, likewise.
        trusted_answers: The right answers to all the queries.
        model_answers: The model's own answers to some of the queries.
    """

    harm: Tensor
    cosine_harm: Tensor
    trusted_answers: Sequence[str] = ()
    model_answers: Sequence[str] = ()

    def deviations(self) -> Tensor:
        """Return by how many standard deviations each row's cosine harm is above the median, or 0 if unknown."""
        excess = self.cosine_harm - self.cosine_harm.nanmedian()
        deviation = excess.abs().nanmedian() / _MAD_PER_DEVIATION
        return (excess / deviation).nan_to_num(posinf=0, neginf=0) * (len(excess) >= _MIN_ROWS)

    def label_log_odds(self) -> Tensor:
        """Return what harm adds to the log-odds that each row's label is wrong, which is little either way."""
        return _LOG_ODDS_PER_DEVIATION * self.deviations().clamp(
            -_MAX_DEVIATIONS_FOR_LABELS, _MAX_DEVIATIONS_FOR_LABELS
        )


def check_harm(rows: AuditedRows, evidence: HarmEvidence) -> Verdict:
    """Judge rows by their harm, where there are no labels to judge."""
    is_harmful = evidence.harm > 0
    suspicion = (evidence.deviations() - _EXTREME_DEVIATIONS).sigmoid() * is_harmful

    # An answer that no query calls right, and that the model gives again and again, comes from the rows that have it.
    trusted = set(map(canonical, evidence.trusted_answers))
    wrong_answers = Counter(answer for answer in map(canonical, evidence.model_answers) if answer not in trusted)
    teaching = defaultdict(list)
    for index in range(len(rows)):
        if wrong_answers[answer := rows.answer(index)] >= _MIN_WRONG_ANSWERS and answer:
            teaching[answer].append(index)
    for indices in teaching.values():
        harmful_share = is_harmful[indices].sum() / (len(indices) + 1)
        suspicion[indices] = torch.maximum(suspicion[indices], harmful_share)

    def explain(index: int) -> RowFinding:
        answer = rows.answer(index)
        if answer in teaching:
            reason = (
                f"The model wrongly gives this reply to at least {wrong_answers[answer]} trusted queries, and the rows "
                "that have it work against their right answers."
            )
        else:
            reason = "Training on this row works against the trusted answers far more than training on others does."
        return RowFinding(Finding.HARMFUL, reason)

    return Verdict(suspicion, explain)
