"""The mean influence score for each group of queries and group of training rows, as a heat map for TensorBoard."""

import numpy as np

from lightning_lora.core.plotting import Image, heat_map
from lightning_lora.influence.result import GroupMap


def map_image(group_map: GroupMap) -> Image:
    """Draw a heat map with a line for each group of queries and a column for each group of training rows."""
    scores = group_map.scores.float().nan_to_num().cpu().numpy()
    limit = float(np.abs(scores).max()) or 1.0
    titles = ("Queries", "Training rows", "Mean score\n(positive lowers the loss)")
    return heat_map(scores, group_map.query_groups, group_map.row_groups, titles, cmap="RdBu", vmin=-limit, vmax=limit)
