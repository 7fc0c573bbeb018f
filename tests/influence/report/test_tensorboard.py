import html
import re

import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_lora.influence.report import map_image, top_rows_markdown
from lightning_lora.influence.result import GroupMap
from tests.helpers import influence_results


def test_text_stays_text_under_tensorboards_markdown():
    shown = markdown_to_safe_html(top_rows_markdown(influence_results.awkward_result()))
    assert set(re.findall(r"<(\w+)", shown)) == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    cells = {html.unescape(cell) for cell in re.findall("<td>(.*?)</td>", shown)}
    assert {influence_results.MARKUP, influence_results.ARABIC, influence_results.AWKWARD[3]} <= cells
    assert "\u202e" not in shown


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_map_takes_any_names_and_has_the_queries_down_the_side():
    image = map_image(GroupMap(["$\\frac$", "日本語"], [influence_results.OVERRIDE], torch.tensor([[-1.0], [1.0]])))
    assert (image.dtype, image.shape[2]) == (np.uint8, 3)
    red, _, blue = image[:, image.shape[1] // 2].astype(int).T
    assert np.flatnonzero(red > blue + 50).max() < np.flatnonzero(blue > red + 50).min()
