"""Deleting rows from an Excel workbook, and changing its cells, by editing its XML.

A workbook is a zip archive, whose files are called *members*. Its cells refer to their texts by an index into one list
of *shared strings*.

Saving through openpyxl would lose the result of every formula, and all charts and images.
"""

import io
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io.excel.cell_edits import ColumnEditor
from lightning_lora.datamodules.io.excel.reader import merged_ranges, number_formats, read_workbook, sheet_members
from lightning_lora.datamodules.io.excel.references import RowDeletion
from lightning_lora.datamodules.io.excel.sheet_xml import FORMULA, ROW_START, as_text, read_blocks, read_rows
from lightning_lora.datamodules.io.parts import FilterJob
from lightning_lora.datamodules.io.streams import open_bytes

# In these patterns, `(?:\w+:)?` allows a namespace prefix, and `\1` repeats a tag's name in its closing tag.
# The attribute r holds a row's number, as in <row r="7">, and a cell's address, as in <c r="B7">.
_CELL = re.compile(r"""<((?:\w+:)?c)\s[^>]*?(?<=\s)r=["'](?P<column>[A-Z]+)\d+["'][^>]*?(?:/>|>.*?</\1>)""", re.DOTALL)
_RANGE = re.compile(r"(?P<column>[A-Z]+)(?P<top>\d+):[A-Z]+(?P<bottom>\d+)")
# The opening tag of a row or a cell, up to its row number. The group is everything before that number.
_ADDRESS = re.compile(r"""(<(?:\w+:)?(?:row|c)(?:\s[^>]*?)?\sr=["'][A-Z]*)\d+""")
# A cell with t="s" holds the index of a shared string in its <v>, and each shared string is an <si> element.
_SHARED_STRING_INDEX = re.compile(r"""\st=["']s["'][^>]*>\s*<(?:\w+:)?v>\s*(\d+)""")
_SHARED_STRING = re.compile(r"<(\w+:|)si(?:\s*/>|>.*?</\1si>)", re.DOTALL)
# A reference to calcChain.xml, which is left out of the copy.
_CALC_CHAIN_ENTRY = re.compile(r"<(?:\w+:)?(?:Override|Relationship)\s[^>]*calcChain\.xml[^>]*/>")
# The workbook's calculation settings, unless they already say whether to recalculate on opening.
_CALC_PROPERTIES = re.compile(r"(<(?:\w+:)?calcPr)\b(?![^>]*fullCalcOnLoad)")
_ATTACHMENT_TYPES = ("/table", "/comments", "/threadedComment", "/vmlDrawing")


def filter_workbook(job: FilterJob) -> None:
    """Copy a workbook with the new cells and without the unwanted rows, so that the rows below those move up."""
    _copy_workbook(job, keeps_titles=True)


def filter_workbook_without_titles(job: FilterJob) -> None:
    """Copy a workbook as ``filter_workbook`` does, and also leave out the rows above the header."""
    job.warnings.append("the rows above the header were left out, because the other rows would otherwise be misread")
    _copy_workbook(job, keeps_titles=False)


def _copy_workbook(job: FilterJob, keeps_titles: bool) -> None:
    edited = [edits.column for edits in job.edits]
    rows = [
        (number, {name: record.get(name) for name in edited})
        for number, record in read_workbook(job.source, job.context)
    ]
    deleted = [number for (number, _), is_kept in zip(rows, job.keep_mask, strict=True) if not is_kept]
    if not keeps_titles:
        deleted += range(1, job.context.header_line)
    sheet = job.context.rows_key or ""  # The name of the sheet that the rows were read from.
    buffer = io.BytesIO()  # Writing a zip file needs seeking, which a gzip output does not allow.
    with (
        open_bytes(job.source) as file,
        number_formats(file, sheet) as number_format,
        ZipFile(file) as original,
        ZipFile(buffer, "w", ZIP_DEFLATED) as output,
    ):
        members = sheet_members(file)
        ranges = merged_ranges(file, sheet)
        columns = []
        for edits in job.edits:
            displayed = [(number, cells[edits.column]) for number, cells in rows]
            columns.append(ColumnEditor(edits, job.context, displayed, ranges, number_format))
            with original.open(members[sheet]) as member:
                columns[-1].study(read_rows(member))
        # A formula's result must change neither with the deleted rows, nor with a label that it copies from another.
        keeps_formulas = not deleted and not any(column.may_hold_formulas for column in columns)
        split_ranges = {area for column in columns for area in column.split_ranges}
        merged_cells = _MergedCells(ranges - split_ranges)
        editor = _WorkbookEditor(original, RowDeletion(sheet, deleted), merged_cells, columns, keeps_formulas)
        editor.write(output, members, sheet)
    job.output.write(buffer.getbuffer())
    if editor.replaced_formulas:
        formulas = counted(editor.replaced_formulas, "formula")
        job.warnings.append(f"replaced {formulas} in the sheet {sheet!r} by the saved results")
    if split_ranges:
        areas = listing(sorted(split_ranges))
        job.warnings.append(f"unmerged {counted(len(split_ranges), 'range')} with a new value: {areas}")


class _MergedCells:
    """Moves a merged cell whose top row is deleted to the next kept row, since only the top row stores its value.

    Every row of the sheet must be passed, in order, to either :meth:`delete` or :meth:`keep`.
    """

    def __init__(self, ranges: Iterable[str]) -> None:
        self._bottoms_by_top_row: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for match in filter(None, map(_RANGE.fullmatch, ranges)):
            self._bottoms_by_top_row[int(match["top"])][match["column"]] = int(match["bottom"])
        # For each column, the bottom row and the XML of a merged cell whose top row was deleted.
        self._pending: dict[str, tuple[int, str]] = {}

    def delete(self, number: int, row_xml: str) -> None:
        """Remember the merged cells that start in a deleted row."""
        if bottoms := self._bottoms_by_top_row.get(number):
            for cell in _CELL.finditer(row_xml):
                if cell["column"] in bottoms:
                    self._pending[cell["column"]] = bottoms[cell["column"]], cell[0]

    def keep(self, number: int, row_xml: str) -> str:
        """Return a kept row with the merged cells that move into it. Their addresses still name the old row."""
        moved = {column: cell for column, (bottom, cell) in self._pending.items() if number <= bottom}
        self._pending = {}
        if not moved or not (start := ROW_START.match(row_xml)):
            return row_xml
        cells = {cell["column"]: cell[0] for cell in _CELL.finditer(row_xml)} | moved
        columns = sorted(cells, key=lambda column: (len(column), column))  # Z comes before AA.
        return f"{start[0]}>{''.join(cells[column] for column in columns)}</{start['tag']}>"


class _WorkbookEditor:
    """Copies the members of a workbook's archive, and edits those that the deletion or the new cells affect.

    Attributes:
        replaced_formulas: How many formulas in the kept rows were replaced by their saved results.
    """

    def __init__(
        self,
        original: ZipFile,
        deletion: RowDeletion,
        merged_cells: _MergedCells,
        columns: Sequence[ColumnEditor],
        keeps_formulas: bool,
    ) -> None:
        self._original = original
        self._deletion = deletion
        self._merged_cells = merged_cells
        self._columns = columns
        self._keeps_formulas = keeps_formulas
        self._used_strings: set[int] = set()
        self.replaced_formulas = 0

    def write(self, archive: ZipFile, member_of_sheet: dict[str, str], sheet: str) -> None:
        """Write the edited workbook to ``archive``. The rows are deleted from ``sheet``."""
        attachments = self._attachments(member_of_sheet[sheet])
        # The shared strings come last, when it is known which of them are still used.
        for name in sorted(self._original.namelist(), key=_is_shared_strings):
            if name.endswith("calcChain.xml"):  # It lists the cells with formulas, and Excel makes it again.
                continue
            with self._original.open(name) as member, archive.open(name, "w") as output:
                if name == member_of_sheet[sheet]:
                    self._write_sheet(output, self._edited_rows(member))
                elif name in member_of_sheet.values():
                    self._write_sheet(output, map(self._deletion.update_formulas, read_blocks(member)))
                elif _is_shared_strings(name):
                    _write_xml(output, self._without_unused_strings(as_text(member).read()))
                elif name in attachments:
                    _write_xml(output, self._deletion.update_sheet_xml(as_text(member).read()))
                elif name.endswith((".xml", ".rels")):
                    xml = _CALC_CHAIN_ENTRY.sub("", self._deletion.update_formulas(as_text(member).read()))
                    # Formulas in other sheets still have their old results, so Excel must recalculate on opening.
                    _write_xml(output, _CALC_PROPERTIES.sub(r'\1 fullCalcOnLoad="1"', xml))
                else:
                    shutil.copyfileobj(member, output)

    def _attachments(self, sheet_member: str) -> set[str]:
        """Return the members that hold a sheet's tables and comments."""
        from openpyxl.packaging.relationship import get_dependents, get_rels_path

        links = get_rels_path(sheet_member)
        if links not in self._original.namelist():
            return set()
        return {link.target for link in get_dependents(self._original, links) if link.Type.endswith(_ATTACHMENT_TYPES)}

    def _write_sheet(self, output: IO[bytes], blocks: Iterable[str]) -> None:
        """Write a sheet's XML, and record which shared strings it uses."""
        for xml in blocks:
            self._used_strings.update(map(int, _SHARED_STRING_INDEX.findall(xml)))
            _write_xml(output, xml)

    def _edited_rows(self, member: IO[bytes]) -> Iterator[str]:
        for number, xml in read_rows(member):
            if number is None:
                rest = xml
                for column in self._columns:
                    rest = column.without_split_ranges(rest)
                yield self._deletion.update_sheet_xml(rest) if xml.strip() else xml
            elif (new_number := self._deletion.new_row_number(number)) is None:
                self._merged_cells.delete(number, xml)
            else:
                row_xml = self._without_formulas(self._merged_cells.keep(number, xml))
                for column in self._columns:
                    row_xml = column.edit(number, row_xml)
                yield _renumber(row_xml, new_number)

    def _without_formulas(self, row_xml: str) -> str:
        """Leave only the saved results of a row's formulas, unless the formulas are kept."""
        if self._keeps_formulas:
            return row_xml
        row_xml, formulas = FORMULA.subn("", row_xml)
        self.replaced_formulas += formulas
        return row_xml

    def _without_unused_strings(self, xml: str) -> str:
        """Empty the strings that no cell uses any more. They keep their places, as cells refer to them by index."""
        indices = count()

        def empty_if_unused(match: re.Match[str]) -> str:
            return match[0] if next(indices) in self._used_strings else match.expand(r"<\1si><\1t/></\1si>")

        return _SHARED_STRING.sub(empty_if_unused, xml)


def _renumber(row_xml: str, number: int) -> str:
    return _ADDRESS.sub(lambda match: f"{match[1]}{number}", row_xml)


def _is_shared_strings(name: str) -> bool:
    return name.lower().endswith("sharedstrings.xml")


def _write_xml(output: IO[bytes], xml: str) -> None:
    output.write(xml.encode("utf-8", "surrogateescape"))
