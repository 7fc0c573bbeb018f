"""Choosing the training rows to flag: those whose harm stands out, or a number of rows that the user gives.

A row's *harm* is the sum of its influence scores over the queries, signed so that a higher value is worse. Its *cosine
harm* is the same sum with the sizes of the gradients divided out. A *flagged* row is one to review or drop.
"""

import torch
from torch import Tensor

from lightning_lora.influence.result import Flags, Influence

_DEVIATIONS_ABOVE_MEDIAN = 1.25
_FRACTION_OF_MAXIMUM = 0.1
_FRACTION_OF_UPPER_QUARTILE = 0.2
_MAD_PER_DEVIATION = 0.6745
"""The median absolute deviation (MAD) of a normal distribution, in standard deviations."""

THRESHOLD_FORMULAS = (
    f"Over all rows, the threshold for cosine harm is the largest of 0, {_FRACTION_OF_MAXIMUM} * maximum, and "
    f"median + {_DEVIATIONS_ABOVE_MEDIAN} * MAD / {_MAD_PER_DEVIATION}, where MAD is the median absolute deviation. "
    "Among the rows that pass it and have a positive harm, the threshold for harm is "
    f"{_FRACTION_OF_UPPER_QUARTILE} * the 75th percentile of their harm."
)
"""How :func:`flag_outliers` computes its thresholds, in words for the report."""


def flag_rows(
    influence: Influence, query_count: int, count: int | None, measures_harm: bool, count_option: str = "flag"
) -> Flags:
    """Flag the ``count`` most harmful rows, or apply the rule of :func:`flag_outliers` if no count is given.

    Args:
        influence: The scores.
        query_count: The number of queries. With none, the rule flags no row.
        count: The number of rows to flag, or ``None`` to let the rule decide.
        measures_harm: Whether the sign of a score tells the effect on the loss. If not, the rule flags no row.
        count_option: The name by which the user knows ``count``, for the sentence that states the rule.
    """
    is_flagged = torch.zeros_like(influence.harm, dtype=torch.bool)
    if count is not None:
        is_flagged[influence.harm.argsort(descending=True, stable=True)[:count]] = True
        return Flags(is_flagged, f"The rows with the highest harm are flagged, as many as {count_option} asks for.")
    if not query_count or not measures_harm:
        need = "queries" if measures_harm else "an estimator that takes gradients"
        return Flags(is_flagged, f"Automatic flagging needs {need}. Set {count_option} to N to flag the top N rows.")
    return flag_outliers(influence.harm, influence.cosine_harm)


def flag_outliers(harm: Tensor, cosine_harm: Tensor) -> Flags:
    """Flag the rows that pass two thresholds.

    1. ``cosine_harm > max(0, median + 1.25 * MAD / 0.6745, 0.1 * maximum)``, where the median, the median absolute
       deviation and the maximum are those of all rows' cosine harm. This finds the rows whose gradients point the
       wrong way, whatever their size.
    2. ``harm > 0.2 * Q3``, where ``Q3`` is the 75th percentile of harm among the rows that pass the first threshold
       and have a positive harm. This drops the rows whose gradients are too small to matter.
    """
    median = cosine_harm.median()
    deviation = (cosine_harm - median).abs().median() / _MAD_PER_DEVIATION
    cosine_threshold = max(
        0, float(median + _DEVIATIONS_ABOVE_MEDIAN * deviation), float(_FRACTION_OF_MAXIMUM * cosine_harm.max())
    )
    is_outlier = (cosine_harm > cosine_threshold) & (harm > 0)
    harm_threshold = _FRACTION_OF_UPPER_QUARTILE * float(harm[is_outlier].quantile(0.75)) if is_outlier.any() else 0
    rule = (
        f"A row is flagged if its harm is above {harm_threshold:.3g} and its cosine harm, which ignores the sizes of "
        f"the gradients, is above {cosine_threshold:.3g}."
    )
    return Flags(is_outlier & (harm > harm_threshold), rule, THRESHOLD_FORMULAS)
