"""The learning curve and S2L's clusters as pictures."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lora.core.plotting import Image, new_figure, plain_label, render_figure
from lightning_lora.selection.files import Point
from lightning_lora.selection.s2l import Clusters

_MOST_PANELS, _ACROSS = 12, 3
_BLUE, _GREY = "#1f5fa8", "#b8b8b8"


def curve_image(curve: Sequence[Point], strategy: str) -> Image:
    """A panel for each metric."""
    names = [
        name for name in dict.fromkeys(name for point in curve for name in point) if name not in ("round", "labels")
    ]
    figure, panels = _panels(min(len(names), _MOST_PANELS))
    for name, axes in zip(names, panels, strict=False):
        values = [point.get(name, math.nan) for point in curve]
        axes.plot([point["labels"] for point in curve], values, marker="o", color=_BLUE)
        axes.set_title(plain_label(name), parse_math=False)
    figure.supxlabel(f"Labels used ({plain_label(strategy)})", parse_math=False, size="medium")
    return render_figure(figure)


def clusters_image(found: Sequence[Clusters], steps: Sequence[int]) -> Image:
    """A panel for each of the largest sources, and in it a line for each cluster."""
    shown = sorted(found, key=lambda clusters: -clusters.sizes.sum())[:_MOST_PANELS]
    figure, panels = _panels(len(shown))
    for clusters, axes in zip(shown, panels, strict=True):
        widths = 0.5 + 2.5 * np.sqrt(clusters.sizes / clusters.sizes.max())
        for means, width, taken in zip(clusters.means, widths, clusters.taken, strict=True):
            style = {"color": _BLUE, "zorder": 3} if taken else {"color": _GREY}
            axes.plot(steps, means, linewidth=width, alpha=0.6, marker="o" if len(steps) == 1 else "", **style)
        name = "All rows" if clusters.source is None else plain_label(str(clusters.source))
        axes.set_title(f"{name}: {clusters.taken.sum():,} of {clusters.sizes.sum():,}", parse_math=False)
    rest = f"\nThe {len(shown)} largest of {len(found):,} sources." if len(found) > len(shown) else ""
    legend = "A line is a cluster: wider if larger, and grey if it gave no row."
    figure.supxlabel(f"The proxy's updates\n{legend}{rest}", size="medium")
    figure.supylabel("Mean loss", size="medium")
    return render_figure(figure)


def _panels(count: int) -> tuple[Any, list[Any]]:
    across = 2 if count == 4 else min(count, _ACROSS)
    down = math.ceil(count / across)
    figure = new_figure(max(6.0, 4.0 * across), 1 + 2.8 * down)
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for axes in panels:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params("x", integer=True, nbins=6)
    return figure, panels
