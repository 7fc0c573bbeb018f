"""Helpers for drawing plots. They import matplotlib only when they are called, because that is slow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.core.files import atomic_path
from lightning_lora.core.text import one_line

Image = NDArray[np.uint8]
"""An RGB image, with shape ``(height, width, 3)``."""

_MAX_LABEL_LENGTH = 28


def new_figure(width: float, height: float) -> Any:
    """Return a matplotlib figure of this size in inches, which does not touch pyplot's global state."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")


def render_figure(figure: Any) -> Image:
    """Draw a matplotlib figure into an image."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()  # This drops the alpha channel.


def heat_map(
    values: Any, row_labels: Sequence[str], column_labels: Sequence[str], titles: tuple[str, str, str], **colors: Any
) -> Image:
    """Draw a matrix as coloured cells.

    Args:
        values: The matrix.
        row_labels: A label for each of its rows.
        column_labels: A label for each of its columns.
        titles: The titles of the vertical axis, the horizontal axis and the colour bar.
        **colors: Arguments of matplotlib's ``imshow``, such as ``cmap``.
    """
    row_title, column_title, value_title = titles
    # The cells fill about five inches, within limits that keep their labels readable.
    cell_inches = float(np.clip(5 / max(len(row_labels), len(column_labels)), 0.13, 0.6))
    width = max(6.0, 4 + cell_inches * len(column_labels))
    height = max(4.5, 3 + cell_inches * len(row_labels))
    figure = new_figure(width, height)
    axes = figure.add_subplot()
    cells = axes.imshow(values, aspect="auto", interpolation="nearest", **colors)
    figure.colorbar(cells, aspect=30, label=value_title)
    axes.set(ylabel=row_title, xlabel=column_title)

    style = {"size": 7 if cell_inches < 0.2 else 9, "parse_math": False, "usetex": False}
    rotation = 90 if max(map(len, column_labels)) > 3 else 0
    axes.set_xticks(range(len(column_labels)), list(map(plain_label, column_labels)), rotation=rotation, **style)
    axes.set_yticks(range(len(row_labels)), list(map(plain_label, row_labels)), **style)
    return render_figure(figure)


def save_image(path: Path, image: Image) -> None:
    """Write an image as a PNG file."""
    from matplotlib.image import imsave

    with atomic_path(path) as temporary:
        imsave(temporary, image, format="png")


def plain_label(name: str) -> str:
    """Shorten a user's text for a plot.

    A character that the font lacks becomes its escape sequence. As empty boxes, different names would look the same.
    """
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    characters = one_line(name, _MAX_LABEL_LENGTH)
    drawable = [character if ord(character) in glyphs else ascii(character)[1:-1] for character in characters]
    return one_line("".join(drawable), _MAX_LABEL_LENGTH)
