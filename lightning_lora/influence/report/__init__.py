"""Findings for people: a self-contained page, a few lines for the terminal, and a table and a map for TensorBoard."""

from lightning_lora.influence.report.image import map_image
from lightning_lora.influence.report.markdown import top_rows_markdown
from lightning_lora.influence.report.page import render_report
from lightning_lora.influence.report.summary import summarize

__all__ = ["map_image", "render_report", "summarize", "top_rows_markdown"]
