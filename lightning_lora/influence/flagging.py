"""Which rows to flag: those that the queries agree on, or as many as the user asks for."""

import torch

from lightning_lora.influence.findings import Flags, Influence

AGREEMENT = 1.5
LEAN = 1.0

_FEWEST_QUERIES = 3
_MAD_PER_DEVIATION = 0.6745


def flag_rows(influence: Influence, queries: int, count: int | None, tells_harm: bool) -> Flags:
    """``tells_harm`` is false for a similarity, whose sign says nothing about the loss."""
    is_flagged = torch.zeros_like(influence.harm, dtype=torch.bool)
    if count is not None:
        is_flagged[influence.harm.argsort(descending=True, stable=True)[:count]] = True
        return Flags(is_flagged, "They are those of the highest harm, as many as influence.flag asks for.")
    if queries < _FEWEST_QUERIES or not tells_harm:
        need = f"at least {_FEWEST_QUERIES} queries" if tells_harm else "an estimator that takes gradients"
        return Flags(is_flagged, f"The rule needs {need}; influence.flag takes a count instead.")
    lean = influence.lean - influence.lean.median()
    is_flagged = (influence.agreement > AGREEMENT) & (lean > LEAN * lean.abs().median() / _MAD_PER_DEVIATION)
    return Flags(is_flagged, "TODO")
