"""Moving a workbook's references to a sheet's cells, as Excel does when rows are deleted."""

import re
from bisect import bisect_left, bisect_right
from xml.sax.saxutils import escape

_CELL = r"\$?[A-Z]{1,3}\$?\d+"
_AREA = re.compile(r"(\$?[A-Z]*\$?)(\d+)(?::(\$?[A-Z]*\$?)(\d+))?")
_RANGE_ATTRIBUTE = re.compile(r'(\s(?:sq)?ref=")([^"]*)')
_ANCHORED = re.compile(
    r"<((?:\w+:)?(?:mergeCell|hyperlink|dataValidation|conditionalFormatting|ignoredError|comment|threadedComment))"
    r'\s[^>]*?(?<=\s)(?:sq)?ref="([^"]*)"[^>]*?(?:/>|>.*?</\1>)',
    re.DOTALL,
)
_LIST = re.compile(
    r"<((?:\w+:)?(?:mergeCells|hyperlinks|dataValidations|ignoredErrors))\b([^>/]*)>(.*?)</\1>", re.DOTALL
)
_RULE_FORMULA = re.compile(r"(<(?:\w+:)?formula[12]?>)([^<]*)")
_LOCAL_AREA = re.compile(rf"""("[^"]*"|'[^']*')|(?<![\w!$:.]){_CELL}(?::{_CELL})?(?![\w(!])""")
_NOTE_SHAPE = re.compile(r"<(\w+:shape)\s.*?</\1>", re.DOTALL)
_NOTE_ROW = re.compile(r"(<\w+:Row>)(\d+)")


class Deletion:
    """Some rows of one sheet, counted from 1, and where the others are once those are gone."""

    def __init__(self, sheet: str, rows: list[int]) -> None:
        self._rows = sorted(rows)
        name = re.escape(escape(sheet.replace("'", "''")))
        self._qualified = re.compile(rf"((?<![\w.\]'])(?:{name}|'{name}'|&apos;{name}&apos;)!)({_CELL}(?::{_CELL})?)")

    def row(self, number: int) -> int | None:
        before = bisect_left(self._rows, number)
        return None if self._rows[before : before + 1] == [number] else number - before

    def in_own_part(self, xml: str) -> str:
        """For the sheet apart from its rows, and for its tables and comments. What sat on deleted rows goes too."""
        xml = _ANCHORED.sub(lambda found: found[0] if self._areas(found[2]) else "", xml)
        xml = _RANGE_ATTRIBUTE.sub(lambda found: found[1] + (self._areas(found[2]) or found[2]), xml)
        xml = _RULE_FORMULA.sub(lambda found: found[1] + _LOCAL_AREA.sub(self._in_rule, found[2]), xml)
        # Excel takes an empty list for damage. The count of its items is optional.
        xml = _LIST.sub(lambda found: re.sub(r'\scount="\d+"', "", found[0], count=1) if found[3].strip() else "", xml)
        return self.in_formulas(_NOTE_SHAPE.sub(self._note_shape, xml))

    def in_formulas(self, xml: str) -> str:
        """For the references that name the sheet: in other sheets, defined names and charts."""
        return self._qualified.sub(lambda found: found[1] + (self._area(found[2]) or "#REF!"), xml)

    def _areas(self, areas: str) -> str:
        return " ".join(filter(None, map(self._area, areas.split())))

    def _area(self, area: str, keep_cell: bool = False) -> str | None:
        if not (found := _AREA.fullmatch(area)):
            return area
        top, bottom = int(found[2]), int(found[4] or found[2])
        top, bottom = top - bisect_left(self._rows, top), bottom - bisect_right(self._rows, bottom)
        if bottom < top and not keep_cell:
            return None
        return f"{found[1]}{top}" + (f":{found[3]}{max(top, bottom)}" if found[4] else "")

    def _in_rule(self, found: re.Match[str]) -> str:
        """A rule is written for the first row of its range. If that row goes, the next takes its place."""
        return found[1] or self._area(found[0], keep_cell=True) or found[0]

    def _note_shape(self, shape: re.Match[str]) -> str:
        if not (found := _NOTE_ROW.search(shape[0])):
            return shape[0]
        row = self.row(int(found[2]) + 1)
        return "" if row is None else shape[0].replace(found[0], f"{found[1]}{row - 1}")
