"""The group map as a picture."""

import numpy as np

from lightning_lora.figures import Image, drawn, new_figure, plain_label
from lightning_lora.influence.findings import GroupMap


def map_image(group_map: GroupMap) -> Image:
    scores = group_map.scores.float().nan_to_num().cpu().numpy()
    down, across = scores.shape
    cell_inches = float(np.clip(5 / max(down, across), 0.13, 0.6))
    figure = new_figure(max(6.0, 4 + cell_inches * across), max(4.5, 3 + cell_inches * down))
    axes = figure.add_subplot()
    limit = float(np.abs(scores).max()) or 1.0
    cells = axes.imshow(scores, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    figure.colorbar(cells, aspect=30, label="Mean score\n(positive lowers the loss)")
    axes.set(xlabel="Training rows", ylabel="Queries")

    style = {"size": 7 if cell_inches < 0.2 else 9, "parse_math": False, "usetex": False}
    axes.set_xticks(range(across), list(map(plain_label, group_map.row_groups)), rotation=90, **style)
    axes.set_yticks(range(down), list(map(plain_label, group_map.query_groups)), **style)
    return drawn(figure)
