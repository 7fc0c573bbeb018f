"""Showing a result to people: an HTML page, a summary for the terminal, and a table and a heat map for TensorBoard."""

from lightning_lora.influence.report.image import map_image
from lightning_lora.influence.report.markdown import top_rows_markdown
from lightning_lora.influence.report.page import render_report
from lightning_lora.influence.report.summary import summarize

__all__ = ["map_image", "render_report", "summarize", "top_rows_markdown"]
