"""The group map as a picture."""

from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.influence.findings import GroupMap
from lightning_lora.influence.report.wording import one_line

_FONT = "DejaVu Sans"
"""The one that comes with matplotlib."""


def map_image(group_map: GroupMap) -> NDArray[np.uint8]:
    """The labelled map, of shape ``(height, width, 3)``."""
    from matplotlib import font_manager
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    scores = group_map.scores.float().nan_to_num().cpu().numpy()
    down, across = scores.shape
    cell_inches = float(np.clip(5 / max(down, across), 0.13, 0.6))
    size = (max(6.0, 4 + cell_inches * across), max(4.5, 3 + cell_inches * down))
    figure = Figure(figsize=size, dpi=100, facecolor="white", layout="constrained")
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    limit = float(np.abs(scores).max()) or 1.0
    cells = axes.imshow(scores, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    figure.colorbar(cells, aspect=30, label="Mean score\n(positive lowers the loss)")
    axes.set(xlabel="Training rows", ylabel="Queries")

    glyphs = font_manager.get_font(font_manager.findfont(_FONT)).get_charmap()
    style: dict[str, Any] = {
        "family": _FONT,
        "size": 7 if cell_inches < 0.2 else 9,
        "parse_math": False,
        "usetex": False,
    }
    axes.set_xticks(range(across), [_label(name, glyphs) for name in group_map.row_groups], rotation=90, **style)
    axes.set_yticks(range(down), [_label(name, glyphs) for name in group_map.query_groups], **style)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _label(name: str, glyphs: Container[int]) -> str:
    """Characters that the font lacks are written as escapes, which unlike boxes tell the groups apart."""
    return one_line("".join(mark if ord(mark) in glyphs else ascii(mark)[1:-1] for mark in one_line(name, 28)), 28)
