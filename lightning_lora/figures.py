"""What the figures have in common. matplotlib is slow to import, so that waits until one is drawn."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.errors import one_line
from lightning_lora.files import atomic_path

Image = NDArray[np.uint8]
"""``(height, width, 3)``."""


def new_figure(width: float, height: float) -> Any:
    """Of so many inches, and apart from pyplot's state."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")


def drawn(figure: Any) -> Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def save_image(path: Path, image: Image) -> None:
    from matplotlib.image import imsave

    with atomic_path(path) as temporary:
        imsave(temporary, image, format="png")


def plain_label(name: str) -> str:
    """The user's text, short. Characters that the font lacks become escapes, which unlike boxes tell names apart."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    return one_line("".join(mark if ord(mark) in glyphs else ascii(mark)[1:-1] for mark in one_line(name, 28)), 28)
