"""What the figures have in common. matplotlib is slow to import, so that waits until one is drawn."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.core.files import atomic_path
from lightning_lora.core.text import one_line

Image = NDArray[np.uint8]
"""``(height, width, 3)``."""


def new_figure(width: float, height: float) -> Any:
    """Of so many inches, and apart from pyplot's state."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")


def render_figure(figure: Any) -> Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def heat_map(
    values: Any, down: Sequence[str], across: Sequence[str], titles: tuple[str, str, str], **colors: Any
) -> Image:
    """``titles`` are of the rows, the columns and the values, and ``colors`` are for ``imshow``."""
    cell_inches = float(np.clip(5 / max(len(down), len(across)), 0.13, 0.6))
    figure = new_figure(max(6.0, 4 + cell_inches * len(across)), max(4.5, 3 + cell_inches * len(down)))
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest", **colors), aspect=30, label=titles[2])
    axes.set(ylabel=titles[0], xlabel=titles[1])
    style = {"size": 7 if cell_inches < 0.2 else 9, "parse_math": False, "usetex": False}
    turn = 90 if max(map(len, across)) > 3 else 0
    axes.set_xticks(range(len(across)), list(map(plain_label, across)), rotation=turn, **style)
    axes.set_yticks(range(len(down)), list(map(plain_label, down)), **style)
    return render_figure(figure)


def save_image(path: Path, image: Image) -> None:
    from matplotlib.image import imsave

    with atomic_path(path) as temporary:
        imsave(temporary, image, format="png")


def plain_label(name: str) -> str:
    """The user's text, short. Characters that the font lacks become escapes, which unlike boxes tell names apart."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    return one_line("".join(mark if ord(mark) in glyphs else ascii(mark)[1:-1] for mark in one_line(name, 28)), 28)
