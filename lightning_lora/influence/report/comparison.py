"""How harm compares with plain loss in one run."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.influence.result import InfluenceResult

_WIDTH, _HEIGHT = 600, 240
_UNFLAGGED_TOP = 20


class Comparison(NamedTuple):
    """How far the two rankings agree.

    Attributes:
        correlation: Spearman's, of harm and loss. ``None`` if either is the same for all rows.
        suspects: The number of flagged rows; or, if there are none, of the most harmful ones.
        also_by_loss: How many of those are among as many rows of the highest loss.
    """

    correlation: float | None
    suspects: int
    also_by_loss: int


class Scatter(NamedTuple):
    """SVG paths of dots, with the rank of loss across and harm up, and the heights at which harm is marked."""

    width: int
    height: int
    others: str
    flagged: str
    marks: list[tuple[int, float]]


def ranks(values: Tensor) -> Tensor:
    """From 0 for the lowest value. Ties share their mean rank."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() + 1) / 2)[inverse]


def compare_with_loss(findings: InfluenceResult) -> Comparison:
    harm, losses = findings.influence.harm, findings.train.losses.cpu()
    correlation = None
    if len(harm) > 2 and harm.min() < harm.max() and losses.min() < losses.max():
        correlation = float(torch.corrcoef(torch.stack([ranks(harm), ranks(losses)]))[0, 1])
    flagged = findings.flags.is_flagged.nonzero().flatten().tolist()
    suspects = flagged or findings.most_harmful(_UNFLAGGED_TOP)
    by_loss = losses.argsort(descending=True, stable=True)[: len(suspects)].tolist()
    return Comparison(correlation, len(suspects), len(set(suspects) & set(by_loss)))


def scatter(findings: InfluenceResult) -> Scatter:
    harm, is_flagged = findings.influence.harm.float().nan_to_num().double(), findings.flags.is_flagged.cpu()
    low, high = min(0.0, float(harm.min())), max(0.0, float(harm.max()))
    scale = _HEIGHT / (high - low or 1.0)
    across = (ranks(findings.train.losses.cpu()) + 0.5) / len(harm) * _WIDTH
    # One dot for each spot of a grid, however many rows fall on it.
    spots = (across / 2).round().long() * 2 * _WIDTH + ((high - harm) * scale / 2).round().long() * 2
    others, flagged = (
        "".join(f"M{spot // _WIDTH} {spot % _WIDTH}h0" for spot in spots[mask].unique().tolist())
        for mask in (~is_flagged, is_flagged)
    )
    marked = [0.0, *(value for value in (high, low) if abs(value) * scale > 16)]
    return Scatter(_WIDTH, _HEIGHT, others, flagged, [(round((high - value) * scale), value) for value in marked])
