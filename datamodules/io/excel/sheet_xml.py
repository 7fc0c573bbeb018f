"""Reading the XML of a sheet as a stream of text, so that it can be edited without changing anything else.

A workbook is a zip archive, whose files are called *members*.
"""

import io
import re
from collections.abc import Iterator
from typing import IO

# In these patterns, `(?:\w+:)?` allows a namespace prefix, and `\1` or `\2` repeats a tag's name in its closing tag.
FORMULA = re.compile(r"<((?:\w+:)?f)(?=[\s/>])[^>]*?(?:/>|>[^<]*</\1>)")
"""Matches a cell's formula, which stands before its saved result."""

ROW_START = re.compile(r"<(?P<tag>(?P<prefix>\w+:|)row)\b[^>]*?(?=/?>)")
"""Matches a row's opening tag, without the final ``>`` or ``/>``."""

# This matches a whole <row> element. Its groups are that element and its tag's name.
_ROW = re.compile(r"(<((?:\w+:)?row)(?=[\s/>])[^>]*?(?:/>|>.*?</\2>))", re.DOTALL)
_UP_TO_LAST_ROW_END = re.compile(r".*</(?:\w+:)?row>", re.DOTALL)
# The attribute r holds a row's number, as in <row r="7">.
_ROW_NUMBER = re.compile(r"""<[^>]*?\sr=["'](\d+)""")
_CHUNK_CHARACTERS = 1 << 20


def as_text(member: IO[bytes]) -> IO[str]:
    """Return a member as text that can be encoded to the same bytes again."""
    return io.TextIOWrapper(member, "utf-8", "surrogateescape", newline="")


def read_blocks(member: IO[bytes]) -> Iterator[str]:
    """Yield a sheet's XML in pieces that end where a row does."""
    text = as_text(member)
    pending = ""
    while chunk := text.read(_CHUNK_CHARACTERS):
        pending += chunk
        if whole_rows := _UP_TO_LAST_ROW_END.match(pending):
            yield whole_rows[0]
            pending = pending[whole_rows.end() :]
    yield pending


def read_rows(member: IO[bytes]) -> Iterator[tuple[int | None, str]]:
    """Yield all of a sheet's XML: each row with its number, and the text around the rows with ``None``."""
    number = 0
    for block in read_blocks(member):
        # The pieces come in threes: the text before a row, the row, and its tag's name. The last follows all rows.
        pieces = _ROW.split(block)
        for before, row_xml in zip(pieces[::3], pieces[1::3], strict=False):
            yield None, before
            stated_number = _ROW_NUMBER.match(row_xml)
            number = int(stated_number[1]) if stated_number else number + 1
            yield number, row_xml
        yield None, pieces[-1]
