"""Reading Excel workbooks as their cells are displayed, and deleting rows or changing cells in them."""

from lightning_lora.datamodules.io.excel.reader import read_workbook
from lightning_lora.datamodules.io.excel.writer import filter_workbook, filter_workbook_without_titles
from lightning_lora.datamodules.io.parts import FileFormat

__all__ = ["EXCEL"]

EXCEL = FileFormat(read_workbook, [filter_workbook, filter_workbook_without_titles])
