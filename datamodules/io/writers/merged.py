"""Saving the value of a merged cell whose top row is deleted. A workbook stores that value in the top row alone."""

import re
from collections import defaultdict
from collections.abc import Iterable

_CELL = re.compile(r"""<((?:\w+:)?c)\s[^>]*?(?<=\s)r=["']([A-Z]+)\d+["'][^>]*?(?:/>|>.*?</\1>)""", re.DOTALL)
_ROW_START = re.compile(r"<((?:\w+:)?row)\b[^>]*?(?=/?>)")
_RANGE = re.compile(r"([A-Z]+)(\d+):[A-Z]+(\d+)")


class MergedCells:
    """Takes a sheet's rows as XML, in order, and hands a deleted row's merged cells down to the next row that stays."""

    def __init__(self, ranges: Iterable[str]) -> None:
        self._bottoms: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for found in filter(None, map(_RANGE.fullmatch, ranges)):
            self._bottoms[int(found[2])][found[1]] = int(found[3])
        self._waiting: dict[str, tuple[int, str]] = {}

    def delete(self, number: int, row: str) -> None:
        if bottoms := self._bottoms.get(number):
            self._waiting |= {
                cell[2]: (bottoms[cell[2]], cell[0]) for cell in _CELL.finditer(row) if cell[2] in bottoms
            }

    def keep(self, number: int, row: str) -> str:
        """Return the row with any cells that were handed down to it. Their addresses still have the old row."""
        handed = {column: cell for column, (bottom, cell) in self._waiting.items() if number <= bottom}
        self._waiting = {}
        if not handed or not (start := _ROW_START.match(row)):
            return row
        cells = {cell[2]: cell[0] for cell in _CELL.finditer(row)} | handed
        in_order = (cells[column] for column in sorted(cells, key=lambda column: (len(column), column)))
        return f"{start[0]}>{''.join(in_order)}</{start[1]}>"
