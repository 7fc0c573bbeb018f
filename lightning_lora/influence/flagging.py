"""Which rows to flag: those whose harm stands out, or as many as the user asks for."""

import torch

from lightning_lora.influence.result import Flags, Influence

_DEVIATIONS = 1.25
_SHARE_OF_HIGHEST = 0.1
_SHARE_OF_QUARTILE = 0.2
_MAD_PER_DEVIATION = 0.6745


def flag_rows(influence: Influence, queries: int, count: int | None, tells_harm: bool) -> Flags:
    """``tells_harm`` is false for a similarity, whose sign says nothing about the loss."""
    harm, cosines = influence.harm, influence.cosine_harm
    is_flagged = torch.zeros_like(harm, dtype=torch.bool)
    if count is not None:
        is_flagged[harm.argsort(descending=True, stable=True)[:count]] = True
        return Flags(is_flagged, "They are those of the highest harm, as many as influence.flag asks for.")
    if not queries or not tells_harm:
        need = "queries" if tells_harm else "an estimator that takes gradients"
        return Flags(is_flagged, f"The rule needs {need}; influence.flag takes a count instead.")
    deviation = (cosines - cosines.median()).abs().median() / _MAD_PER_DEVIATION
    lowest = max(0, float(cosines.median() + _DEVIATIONS * deviation), float(_SHARE_OF_HIGHEST * cosines.max()))
    stands_out = (cosines > lowest) & (harm > 0)
    least = _SHARE_OF_QUARTILE * float(harm[stands_out].quantile(0.75)) if stands_out.any() else 0
    rule = (
        f"A row is flagged if its cosine harm stands out (above {lowest:.3g}), and its harm is not small beside "
        f"that of other such rows (above {least:.3g})."
    )
    return Flags(stands_out & (harm > least), rule)
