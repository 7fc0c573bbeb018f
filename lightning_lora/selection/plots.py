"""Plots of the learning curve and of S2L's clusters.

S2L (SmallToLarge) clusters the rows by their *trajectories*, which are their losses over the training of a small
*proxy* model. It does so separately for each *source*, such as each data set that the rows came from.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lora.core.plotting import Image, new_figure, plain_label, render_figure
from lightning_lora.selection.round_state import CurvePoint, metric_names
from lightning_lora.selection.s2l import Clusters

_MAX_PANELS = 12
_MAX_COLUMNS = 3
_BLUE = "#1f5fa8"
_GREY = "#b8b8b8"


def curve_image(curve: list[CurvePoint], strategy: str) -> Image:
    """Draw each metric against the number of labelled rows, in a panel of its own."""
    names = metric_names(curve)[:_MAX_PANELS]
    label_counts = [point["labels"] for point in curve]
    figure, panels = _grid_of_panels(len(names))
    for name, axes in zip(names, panels, strict=True):
        values = [point.get(name, math.nan) for point in curve]
        axes.plot(label_counts, values, marker="o", color=_BLUE)
        axes.set_title(plain_label(name), parse_math=False)
    figure.supxlabel(f"Labels used ({plain_label(strategy)})", parse_math=False, size="medium")
    return render_figure(figure)


def clusters_image(sources: Sequence[Clusters], steps: Sequence[int]) -> Image:
    """Draw each cluster's mean loss trajectory as a line, with a panel for each of the largest sources."""
    shown = sorted(sources, key=lambda clusters: -clusters.sizes.sum())[:_MAX_PANELS]
    figure, panels = _grid_of_panels(len(shown))
    marker = "o" if len(steps) == 1 else ""
    for clusters, axes in zip(shown, panels, strict=True):
        widths = 0.5 + 2.5 * np.sqrt(clusters.sizes / clusters.sizes.max())
        for means, width, taken in zip(clusters.means, widths, clusters.taken, strict=True):
            # `taken` is the number of rows that were selected from the cluster.
            style = {"color": _BLUE, "zorder": 3} if taken else {"color": _GREY}
            axes.plot(steps, means, linewidth=width, alpha=0.6, marker=marker, **style)
        name = "All rows" if clusters.source is None else plain_label(str(clusters.source))
        axes.set_title(f"{name}: {clusters.taken.sum():,} of {clusters.sizes.sum():,}", parse_math=False)
    caption = ["Training steps of the proxy", "Each line is a cluster: wider if larger, grey if it gave no row."]
    if len(sources) > len(shown):
        caption.append(f"These are the {len(shown)} largest of {len(sources):,} sources.")
    figure.supxlabel("\n".join(caption), size="medium")
    figure.supylabel("Mean loss", size="medium")
    return render_figure(figure)


def _grid_of_panels(count: int) -> tuple[Any, list[Any]]:
    """Return a new figure and its ``count`` axes."""
    columns = 2 if count == 4 else min(count, _MAX_COLUMNS)
    rows = math.ceil(count / columns)
    figure = new_figure(max(6.0, 4.0 * columns), 1 + 2.8 * rows)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params("x", integer=True, nbins=6)
    return figure, panels
