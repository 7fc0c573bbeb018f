"""Which rows to flag: those whose harm stands out, or as many as the user asks for."""

import torch

from lightning_lora.influence.findings import Flags, Influence

_DEVIATIONS = 1.25
_SHARE_OF_HIGHEST = 0.1
_MAD_PER_DEVIATION = 0.6745


def flag_rows(influence: Influence, queries: int, count: int | None, tells_harm: bool) -> Flags:
    """``tells_harm`` is false for a similarity, whose sign says nothing about the loss."""
    is_flagged = torch.zeros_like(influence.harm, dtype=torch.bool)
    if count is not None:
        is_flagged[influence.harm.argsort(descending=True, stable=True)[:count]] = True
        return Flags(is_flagged, "They are those of the highest harm, as many as influence.flag asks for.")
    if not queries or not tells_harm:
        need = "queries" if tells_harm else "an estimator that takes gradients"
        return Flags(is_flagged, f"The rule needs {need}; influence.flag takes a count instead.")
    harm = influence.cosine_harm
    deviation = (harm - harm.median()).abs().median() / _MAD_PER_DEVIATION
    threshold = max(0, float(harm.median() + _DEVIATIONS * deviation), float(_SHARE_OF_HIGHEST * harm.max()))
    rule = (
        f"A row is flagged if its cosine harm is above {threshold:.3g}: {_DEVIATIONS} robust deviations over the "
        f"median, and at least {_SHARE_OF_HIGHEST:.0%} of the highest."
    )
    return Flags(harm > threshold, rule)
