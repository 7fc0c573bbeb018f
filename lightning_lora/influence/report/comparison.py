"""Comparing the ranking of the training rows by harm with their ranking by loss.

A row's *harm* is its estimated effect on the queries, signed so that a higher value is worse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.influence.result import InfluenceResult

_WIDTH = 600
_HEIGHT = 240
_GRID = 2
"""The spacing, in pixels, of the grid to which the dots of the scatter plot are moved."""
_MIN_TICK_DISTANCE = 16
_SUSPECTS_IF_NONE_FLAGGED = 20


class Comparison(NamedTuple):
    """How far the rankings by harm and by loss agree.

    Attributes:
        correlation: Spearman's rank correlation of harm and loss, or ``None`` if either is the same for all rows.
        suspects: The number of flagged rows. If no row is flagged, up to 20 of the most harmful rows count instead.
        also_by_loss: How many of the suspects are also among the same number of rows with the highest loss.
    """

    correlation: float | None
    suspects: int
    also_by_loss: int


class ScatterPlot(NamedTuple):
    """A plot of each row's harm (vertical) against the rank of its loss (horizontal).

    Attributes:
        width: The plot's width in pixels.
        height: The plot's height in pixels.
        others: An SVG path with a dot for each row that is not flagged.
        flagged: An SVG path with a dot for each flagged row.
        ticks: The distance from the top and the harm of each mark on the vertical axis.
    """

    width: int
    height: int
    others: str
    flagged: str
    ticks: list[tuple[int, float]]


def average_ranks(values: Tensor) -> Tensor:
    """Return the rank of each value, from 0 for the lowest. Equal values share the mean of their ranks.

    Example:
        >>> average_ranks(torch.tensor([5.0, 1.0, 5.0])).tolist()
        [1.5, 0.0, 1.5]
    """
    # SciPy's statistics take a while to import, and are needed only once a report is written.
    from scipy.stats import rankdata

    return torch.from_numpy(rankdata(values.cpu().double().numpy()) - 1)


def compare_with_loss(result: InfluenceResult) -> Comparison:
    """Measure how far sorting the training rows by loss would find the same rows as harm does."""
    harm = result.influence.harm
    losses = result.train.losses.cpu()
    correlation = None
    if len(harm) > 2 and harm.min() < harm.max() and losses.min() < losses.max():
        correlation = float(torch.corrcoef(torch.stack([average_ranks(harm), average_ranks(losses)]))[0, 1])
    flagged = result.flags.is_flagged.nonzero().flatten().tolist()
    suspects = flagged or result.most_harmful(_SUSPECTS_IF_NONE_FLAGGED)
    by_loss = losses.argsort(descending=True, stable=True)[: len(suspects)].tolist()
    return Comparison(correlation, len(suspects), len(set(suspects) & set(by_loss)))


def scatter_plot(result: InfluenceResult) -> ScatterPlot:
    """Return the plot of harm against the rank of the loss."""
    harm = result.influence.harm.float().nan_to_num().double()
    is_flagged = result.flags.is_flagged.cpu()
    low = min(0.0, float(harm.min()))
    high = max(0.0, float(harm.max()))
    pixels_per_unit = _HEIGHT / (high - low or 1.0)
    x = (average_ranks(result.train.losses) + 0.5) / len(harm) * _WIDTH
    y = (high - harm) * pixels_per_unit
    # Each point of a grid is drawn once, however many rows fall on it. A point is coded as the one number
    # `x * _WIDTH + y`, so that `unique` can drop the repeats. This works because `y` is less than `_WIDTH`.
    points = _snap_to_grid(x) * _WIDTH + _snap_to_grid(y)

    def svg_path(mask: Tensor) -> str:
        # "M x y h0" is a line of no length at (x, y), which a round line cap draws as a dot.
        return "".join(f"M{point // _WIDTH} {point % _WIDTH}h0" for point in points[mask].unique().tolist())

    tick_values = [0.0, *(value for value in (high, low) if abs(value) * pixels_per_unit > _MIN_TICK_DISTANCE)]
    ticks = [(round((high - value) * pixels_per_unit), value) for value in tick_values]
    return ScatterPlot(_WIDTH, _HEIGHT, svg_path(~is_flagged), svg_path(is_flagged), ticks)


def _snap_to_grid(pixels: Tensor) -> Tensor:
    return (pixels / _GRID).round().long() * _GRID
