"""Changing cells of one column in the XML of a sheet.

A cell is a ``<c>`` element. Its attribute ``r`` is its address, ``s`` is the index of its *style*, which includes its
number format, and ``t`` is its type. All three are optional.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from xml.sax.saxutils import escape

from lightning_lora.datamodules.io.edits import cell_text, plain_number
from lightning_lora.datamodules.io.excel.number_formats import format_cell
from lightning_lora.datamodules.io.excel.sheet_xml import FORMULA, ROW_START
from lightning_lora.datamodules.io.grids import column_indices
from lightning_lora.datamodules.io.parts import CellEdits, ContentError, ReadContext

_CELL = re.compile(r"<((?:\w+:)?c)(?=[\s/>])(?P<attributes>[^>]*?)(?:/>|>(?P<content>.*?)</\1>)", re.DOTALL)
_ATTRIBUTE = re.compile(r"""\s([rst])=["']([^"']*)""")
_VALUE = re.compile(r"<(?:\w+:)?(?:v>[^<]|is>)")
# A formula with this type fills other cells than its own, and those cells do not show it.
_FORMULA_OF_RANGE = re.compile(r"""<(?:\w+:)?f\s[^>]*?(?<=\s)t=["'](?:array|dataTable)""")
_MERGE_ELEMENT = re.compile(r"""<((?:\w+:)?mergeCell)\s[^>]*?ref=["'](?P<area>[^"']*)[^>]*?(?:/>|>\s*</\1>)""")
_DIGITS = re.compile(r"\d[\d,]*(\.\d+)?")


@dataclass(frozen=True)
class _Cell:
    """A cell without its address and its formula. ``content`` is the XML inside the element."""

    style: int = 0
    type: str = "n"
    content: str = ""

    @property
    def is_filled(self) -> bool:
        return bool(_VALUE.search(self.content))


class ColumnEditor:
    """Writes new values into one column of a sheet, each with the type and the number format that the column has.

    A range of merged cells in which a row gets a new value is split up. Its other rows then store the old value.

    Args:
        edits: The new values.
        context: The context that reading the sheet has filled in.
        displayed: The number of each of the sheet's rows of data, and what the row displays in the edited column.
        merged_ranges: The sheet's merged ranges, such as ``B2:B5``.
        number_format: Returns the number format of a style.

    Attributes:
        split_ranges: The merged ranges that are split up.
        may_hold_formulas: Whether :meth:`study` found a formula that may fill a cell of the column.
    """

    def __init__(
        self,
        edits: CellEdits,
        context: ReadContext,
        displayed: list[tuple[int, str | None]],
        merged_ranges: Iterable[str],
        number_format: Callable[[int], str],
    ) -> None:
        self._number_format = number_format
        self._indices = column_indices(context, edits.column)
        self._values = {displayed[position][0]: value for position, value in edits.values.items()}
        self._displayed = dict(displayed)
        self._wanted = set(map(_as_displayed, self._values.values()))
        self._cell_of_text: dict[str, _Cell] = {}  # For each new value that a row already has, that row's cell.
        self._first_cell: _Cell | None = None  # It shows the column's type.
        self._top_rows: dict[tuple[int, int], int] = {}  # The top row for each lower cell of a range that is split.
        self._top_cells: dict[tuple[int, int], _Cell] = {}
        self.split_ranges = {area for area in merged_ranges if self._split_if_edited(area, context.header_line)}
        self.may_hold_formulas = False

    def study(self, rows: Iterable[tuple[int | None, str]]) -> None:
        """Find the cells that the new ones are modelled on, in the sheet's rows as ``read_rows`` yields them."""
        top_rows = set(self._top_rows.values())
        for number, row_xml in rows:
            if number is None:
                continue
            self.may_hold_formulas |= bool(_FORMULA_OF_RANGE.search(row_xml))
            for index, element in _cell_elements(row_xml):
                if index not in self._indices:
                    continue
                self.may_hold_formulas |= bool(FORMULA.search(element[0]))
                cell = _parse_cell(element)
                if number in top_rows:
                    self._top_cells[number, index] = cell
                if cell.is_filled and (text := self._displayed.get(number)):
                    self._first_cell = self._first_cell or cell
                    if text in self._wanted:
                        self._cell_of_text.setdefault(text, cell)

    def edit(self, number: int, row_xml: str) -> str:
        """Return a row's XML with its new cells."""
        for index in self._indices:
            top_cell = self._top_cells.get((self._top_rows.get((number, index), 0), index))
            if number in self._values or top_cell:
                row_xml = self._write_cell(number, row_xml, index, top_cell)
        return row_xml

    def without_split_ranges(self, xml: str) -> str:
        """Remove the ranges that are split up from the XML that follows a sheet's rows."""
        return _MERGE_ELEMENT.sub(lambda merge: "" if merge["area"] in self.split_ranges else merge[0], xml)

    def _split_if_edited(self, area: str, header_row: int) -> bool:
        """Return whether a merged range has to be split up, and if so remember which cells need its value."""
        from openpyxl.worksheet.cell_range import CellRange

        merged = CellRange(area)
        rows = range(merged.min_row, merged.max_row + 1)
        indices = [index for index in self._indices if merged.min_col <= index + 1 <= merged.max_col]
        if not indices or not any(number in self._values for number in rows):
            return False
        if indices != [merged.min_col - 1] or merged.min_row <= header_row:
            raise ContentError(f"has a cell to change inside the merged cells {area}. Unmerge them in Excel.")
        self._top_rows |= {(number, indices[0]): rows[0] for number in rows[1:] if number in self._displayed}
        return len(rows) > 1

    def _write_cell(self, number: int, row_xml: str, index: int, top_cell: _Cell | None) -> str:
        """Replace or add a row's cell at ``index``. ``top_cell`` is what it displays if it was merged."""
        from openpyxl.utils import get_column_letter

        row_start = ROW_START.match(row_xml)
        if row_start is None:
            return row_xml
        if row_xml.endswith("/>"):
            row_xml = f"{row_start[0]}></{row_start['tag']}>"
        start = end = row_start.end() + 1
        old = top_cell
        for other_index, element in _cell_elements(row_xml):
            if other_index < index:
                start = end = element.end()
            elif other_index == index:
                start, end = element.span()
                old = old or _parse_cell(element)
        prefix = row_start["prefix"]
        new = top_cell if top_cell and number not in self._values else self._new_cell(number, old, prefix)
        attributes = f'r="{get_column_letter(index + 1)}{number}" s="{new.style}" t="{new.type}"'
        return f"{row_xml[:start]}<{prefix}c {attributes}>{new.content}</{prefix}c>{row_xml[end:]}"

    def _new_cell(self, row_number: int, old: _Cell | None, prefix: str) -> _Cell:
        """Return a row's new cell. It keeps the font and the colours of ``old`` if that has the right number format."""
        value = self._values[row_number]
        text = _as_displayed(value)
        same_cell = self._cell_of_text.get(text)
        model = same_cell or (old if self._displayed[row_number] else self._first_cell) or _Cell(type="s")
        code = self._number_format(model.style)
        style = old.style if old and self._number_format(old.style) == code else model.style

        number = None
        if model.type == "n" and same_cell:
            # That cell may display 3 and store 3.4. The new one then stores 3, which is right in both respects.
            number = plain_number(text)
            number = number if number is not None and format_cell(number, code) == text else None
        elif model.type == "n":
            number = next((each for each in _possible_numbers(text) if format_cell(each, code) == text), None)
            number = plain_number(text) if number is None else number

        if number is not None:
            return _Cell(style, "n", f"<{prefix}v>{repr(number).removesuffix('.0')}</{prefix}v>")
        if same_cell:
            return replace(same_cell, style=style)
        if not text:
            return _Cell(style)
        if text in ("TRUE", "FALSE") and (model.type == "b" or isinstance(value, bool)):
            return _Cell(style, "b", f"<{prefix}v>{int(text == 'TRUE')}</{prefix}v>")
        # Only an <f> element makes a formula, so this stays text even if it starts with an equals sign.
        content = f'<{prefix}is><{prefix}t xml:space="preserve">{escape(text)}</{prefix}t></{prefix}is>'
        return _Cell(style, "inlineStr", content)


def _as_displayed(value: Any) -> str:
    return str(value).upper() if isinstance(value, bool) else cell_text(value)


def _possible_numbers(text: str) -> list[float]:
    """Return the numbers that a cell may store if it displays ``text``, such as ``30%`` or ``($1,200.50)``."""
    if (number := plain_number(text)) is not None:
        return [number]
    if (digits := _DIGITS.search(text)) is None:
        return []
    return [float(sign + digits[0].replace(",", "") + scale) for sign in "+-" for scale in ("", "e-2")]


def _cell_elements(row_xml: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each cell of a row with the index of its column. A cell without an address follows the one before it."""
    from openpyxl.utils import column_index_from_string

    index = -1
    for element in _CELL.finditer(row_xml):
        address = dict(_ATTRIBUTE.findall(element["attributes"])).get("r")
        index = column_index_from_string(address.rstrip("0123456789")) - 1 if address else index + 1
        yield index, element


def _parse_cell(element: re.Match[str]) -> _Cell:
    attributes = dict(_ATTRIBUTE.findall(element["attributes"]))
    return _Cell(int(attributes.get("s") or 0), attributes.get("t", "n"), FORMULA.sub("", element["content"] or ""))
