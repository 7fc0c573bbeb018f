"""Updating a workbook's references to a sheet's cells, as Excel does when rows are deleted.

An *area* is a cell or a range, such as ``A2:B9``. A *rule* is a data validation or a conditional format.
"""

import re
from bisect import bisect_left, bisect_right
from xml.sax.saxutils import escape

_CELL = r"\$?[A-Z]{1,3}\$?\d+"
_AREA = re.compile(r"(?P<left>\$?[A-Z]*\$?)(?P<top>\d+)(?::(?P<right>\$?[A-Z]*\$?)(?P<bottom>\d+))?")
_RANGE_ATTRIBUTE = re.compile(r'(?P<start>\s(?:sq)?ref=")(?P<areas>[^"]*)')
# A whole XML element that is attached to some areas, such as a merged cell, a link, a rule or a comment.
_ANCHORED_ELEMENT = re.compile(
    r"<((?:\w+:)?(?:mergeCell|hyperlink|dataValidation|conditionalFormatting|ignoredError|comment|threadedComment))"
    r'\s[^>]*?(?<=\s)(?:sq)?ref="(?P<areas>[^"]*)"[^>]*?(?:/>|>.*?</\1>)',
    re.DOTALL,
)
_LIST_ELEMENT = re.compile(
    r"<((?:\w+:)?(?:mergeCells|hyperlinks|dataValidations|ignoredErrors))\b([^>/]*)>(?P<items>.*?)</\1>", re.DOTALL
)
_RULE_FORMULA = re.compile(r"(?P<start><(?:\w+:)?formula[12]?>)(?P<formula>[^<]*)")
# An area on the formula's own sheet, so not after a sheet's name and not a function such as LOG10(. Quoted text is
# matched too, in order to be skipped.
_LOCAL_AREA = re.compile(rf"""(?P<quoted>"[^"]*"|'[^']*')|(?<![\w!$:.]){_CELL}(?::{_CELL})?(?![\w(!])""")
_COMMENT_SHAPE = re.compile(r"<(\w+:shape)\s.*?</\1>", re.DOTALL)
_COMMENT_ROW = re.compile(r"(<\w+:Row>)(\d+)")


class RowDeletion:
    """The deletion of some rows from one sheet.

    Args:
        sheet: The sheet's name.
        rows: The numbers of the deleted rows, counted from 1.
    """

    def __init__(self, sheet: str, rows: list[int]) -> None:
        self._rows = sorted(rows)
        name = re.escape(escape(sheet.replace("'", "''")))
        sheet_prefix = rf"(?<![\w.\]'])(?:{name}|'{name}'|&apos;{name}&apos;)!"
        self._qualified_reference = re.compile(rf"({sheet_prefix})({_CELL}(?::{_CELL})?)")

    def new_row_number(self, number: int) -> int | None:
        """Return the number that a row has after the deletion, or ``None`` if it is deleted."""
        before = bisect_left(self._rows, number)
        return None if self._rows[before : before + 1] == [number] else number - before

    def update_sheet_xml(self, xml: str) -> str:
        """Update the XML around the sheet's rows, or that of its tables or comments.

        Links, comments and rules that lay wholly on deleted rows are removed.
        """
        xml = _ANCHORED_ELEMENT.sub(self._drop_if_deleted, xml)
        xml = _RANGE_ATTRIBUTE.sub(self._move_range_attribute, xml)
        xml = _RULE_FORMULA.sub(self._move_rule_formula, xml)
        xml = _LIST_ELEMENT.sub(_tidy_list, xml)
        xml = _COMMENT_SHAPE.sub(self._move_comment_shape, xml)
        return self.update_formulas(xml)

    def update_formulas(self, xml: str) -> str:
        """Update the references that name the sheet, as other sheets, defined names and charts have them."""
        return self._qualified_reference.sub(lambda match: match[1] + (self._move_area(match[2]) or "#REF!"), xml)

    def _drop_if_deleted(self, element: re.Match[str]) -> str:
        remaining_areas = self._move_areas(element["areas"])
        return element[0] if remaining_areas else ""

    def _move_range_attribute(self, attribute: re.Match[str]) -> str:
        return attribute["start"] + (self._move_areas(attribute["areas"]) or attribute["areas"])

    def _move_rule_formula(self, rule: re.Match[str]) -> str:
        return rule["start"] + _LOCAL_AREA.sub(self._move_rule_reference, rule["formula"])

    def _move_areas(self, areas: str) -> str:
        return " ".join(filter(None, map(self._move_area, areas.split())))

    def _move_area(self, area: str, keep_cell: bool = False) -> str | None:
        """Return an area such as ``A2:B9`` as it is after the deletion.

        If all its rows are deleted, the result is ``None``, or with ``keep_cell`` the row that takes their place.
        """
        if not (match := _AREA.fullmatch(area)):
            return area
        top = int(match["top"])
        bottom = int(match["bottom"] or match["top"])
        top -= bisect_left(self._rows, top)
        bottom -= bisect_right(self._rows, bottom)
        if bottom < top and not keep_cell:
            return None
        if not match["bottom"]:
            return f"{match['left']}{top}"
        return f"{match['left']}{top}:{match['right']}{max(top, bottom)}"

    def _move_rule_reference(self, match: re.Match[str]) -> str:
        """Update a reference in a rule's formula, and leave quoted text alone.

        The formula is written for the first row of the rule's range. If that row is deleted, the next one is used.
        """
        if match["quoted"]:
            return match[0]
        return self._move_area(match[0], keep_cell=True) or match[0]

    def _move_comment_shape(self, shape: re.Match[str]) -> str:
        if not (match := _COMMENT_ROW.search(shape[0])):
            return shape[0]
        row = self.new_row_number(int(match[2]) + 1)  # A shape counts its rows from 0.
        return "" if row is None else shape[0].replace(match[0], f"{match[1]}{row - 1}")


def _tidy_list(match: re.Match[str]) -> str:
    """Remove a list element that has become empty, which Excel takes for damage.

    A list that still has items loses its attribute ``count``, which is optional and may now be wrong.
    """
    return re.sub(r'\scount="\d+"', "", match[0], count=1) if match["items"].strip() else ""
