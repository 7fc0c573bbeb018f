"""Excel workbooks, edited as XML. Saving through openpyxl would lose every formula's result, and charts and images."""

import io
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from lightning_lora.core.text import counted
from lightning_lora.datamodules.io.sheets import merged_ranges, read_workbook, sheet_parts
from lightning_lora.datamodules.io.streams import open_bytes
from lightning_lora.datamodules.io.writers.cuts import Cut
from lightning_lora.datamodules.io.writers.merged import MergedCells
from lightning_lora.datamodules.io.writers.references import Deletion

_ROW = re.compile(r"(<((?:\w+:)?row)(?=[\s/>])[^>]*?(?:/>|>.*?</\2>))", re.DOTALL)
_ROW_END = re.compile(r".*</(?:\w+:)?row>", re.DOTALL)
_ROW_NUMBER = re.compile(r"""<[^>]*?\sr=["'](\d+)""")
_ADDRESS = re.compile(r"""(<(?:\w+:)?(?:row|c)(?:\s[^>]*?)?\sr=["'][A-Z]*)\d+""")
_FORMULA = re.compile(r"<((?:\w+:)?f)(?=[\s/>])[^>]*?(?:/>|>[^<]*</\1>)")
_STRING_USE = re.compile(r"""\st=["']s["'][^>]*>\s*<(?:\w+:)?v>\s*(\d+)""")
_STRING = re.compile(r"<(\w+:|)si(?:\s*/>|>.*?</\1si>)", re.DOTALL)
_CHAIN_ENTRY = re.compile(r"<(?:\w+:)?(?:Override|Relationship)\s[^>]*calcChain\.xml[^>]*/>")
_CALCULATION = re.compile(r"(<(?:\w+:)?calcPr)\b(?![^>]*fullCalcOnLoad)")
_OWN_PARTS = ("/table", "/comments", "/threadedComment", "/vmlDrawing")
_CHUNK_CHARACTERS = 1 << 20


def cut_workbook(cut: Cut, titles: bool = True) -> None:
    lines = [line or 0 for line, _ in read_workbook(cut.source, cut.reading)]
    unwanted = [line for line, stays in zip(lines, cut.wanted, strict=True) if not stays]
    if not titles:
        unwanted += range(1, cut.reading.header_line)
        cut.notes.append("the rows above the header were left out, or these rows alone would be misread")
    sheet = cut.reading.found_under or ""
    with open_bytes(cut.source) as file, ZipFile(file) as original:
        # Writing a zip file seeks, which a gzip file cannot.
        packed = io.BytesIO()
        with ZipFile(packed, "w", ZIP_DEFLATED) as output:
            editor = _Editor(original, output, Deletion(sheet, unwanted), MergedCells(merged_ranges(file, sheet)))
            editor.copy(sheet_parts(file), sheet)
    cut.output.write(packed.getbuffer())
    if editor.formulas:
        cut.notes.append(f"replaced {counted(editor.formulas, 'formula')} in the sheet {sheet!r} by the saved results")


class _Editor:
    def __init__(self, original: ZipFile, output: ZipFile, deletion: Deletion, merged: MergedCells) -> None:
        self._original, self._output, self._deletion, self._merged = original, output, deletion, merged
        self._used_strings: set[int] = set()
        self.formulas = 0

    def copy(self, sheets: dict[str, str], sheet: str) -> None:
        own = self._own_parts(sheets[sheet])
        for name in sorted(self._original.namelist(), key=_is_strings):
            if name.endswith("calcChain.xml"):  # It lists the cells with formulas. Excel makes it again.
                continue
            with self._original.open(name) as part, self._output.open(name, "w") as output:
                if name == sheets[sheet]:
                    _write(output, map(self._noting_strings, self._without_rows(part)))
                elif name in sheets.values():
                    _write(output, map(self._noting_strings, map(self._deletion.in_formulas, _blocks(part))))
                elif _is_strings(name):
                    _write(output, [self._without_unused(_text(part).read())])
                elif name in own:
                    _write(output, [self._deletion.in_own_part(_text(part).read())])
                elif name.endswith((".xml", ".rels")):
                    xml = _CHAIN_ENTRY.sub("", self._deletion.in_formulas(_text(part).read()))
                    # Formulas in other sheets still have their old results, so the workbook is calculated on opening.
                    _write(output, [_CALCULATION.sub(r'\1 fullCalcOnLoad="1"', xml)])
                else:
                    shutil.copyfileobj(part, output)

    def _own_parts(self, sheet: str) -> set[str]:
        from openpyxl.packaging.relationship import get_dependents, get_rels_path

        if (links := get_rels_path(sheet)) not in self._original.namelist():
            return set()
        return {link.target for link in get_dependents(self._original, links) if link.Type.endswith(_OWN_PARTS)}

    def _without_rows(self, part: IO[bytes]) -> Iterator[str]:
        number = 0
        for block in _blocks(part):
            pieces = _ROW.split(block)
            for before, row in zip(pieces[::3], pieces[1::3], strict=False):
                yield self._deletion.in_own_part(before) if before.strip() else before
                stated = _ROW_NUMBER.match(row)
                number = int(stated[1]) if stated else number + 1
                if (moved := self._deletion.row(number)) is None:
                    self._merged.delete(number, row)
                else:
                    yield self._moved(self._merged.keep(number, row), moved)
            yield self._deletion.in_own_part(pieces[-1])

    def _moved(self, row: str, number: int) -> str:
        """A formula may draw on rows that are gone, and the row has to stay as it was trained on."""
        row, formulas = _FORMULA.subn("", row)
        self.formulas += formulas
        return _ADDRESS.sub(lambda found: f"{found[1]}{number}", row)

    def _noting_strings(self, xml: str) -> str:
        self._used_strings.update(map(int, _STRING_USE.findall(xml)))
        return xml

    def _without_unused(self, xml: str) -> str:
        """Cells name their texts by position, so those of the deleted rows are emptied in place."""
        positions = count()
        return _STRING.sub(
            lambda found: found[0] if next(positions) in self._used_strings else found.expand(r"<\1si><\1t/></\1si>"),
            xml,
        )


def _is_strings(name: str) -> bool:
    return name.lower().endswith("sharedstrings.xml")


def _text(part: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(part, "utf-8", "surrogateescape", newline="")


def _write(output: IO[bytes], texts: Iterable[str]) -> None:
    for text in texts:
        output.write(text.encode("utf-8", "surrogateescape"))


def _blocks(part: IO[bytes]) -> Iterator[str]:
    """A sheet's XML, in pieces that end where a row does."""
    text, pending = _text(part), ""
    while chunk := text.read(_CHUNK_CHARACTERS):
        pending += chunk
        if whole := _ROW_END.match(pending):
            yield whole[0]
            pending = pending[whole.end() :]
    yield pending
