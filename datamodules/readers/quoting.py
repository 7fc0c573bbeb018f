"""Telling whether a TSV's quotes are a writer's, as from pandas or Excel, or part of its text, as in MRPC."""

import re
from collections.abc import Iterable

_QUOTED = r'"(?:[^"]++|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t]*+)'
_WRITTEN_LINE = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


def is_quoted(lines: Iterable[str], width: int) -> bool:
    """Whether more lines show a writer's quoting than break its rules. Most rows have ``width`` cells.

    A writer quotes the header's names too, or else only the cells that need it, and leaves no quote outside a cell's.
    """
    votes, inside, seen_header = 0, False, False
    for line in lines:
        is_whole_row = line.count("\t") + 1 == width
        is_header = is_whole_row and not seen_header and bool(line.strip())
        seen_header |= is_header
        if '"' not in line:
            continue
        # A line that begins or ends within a cell is judged with the quotes that it lacks.
        continues = (line.count('"') + inside) % 2 == 1
        spans_lines = inside or continues
        if not _WRITTEN_LINE.fullmatch('"' * inside + line + '"' * continues):
            votes, inside = votes - 1, False
            continue
        if is_header and not spans_lines:
            return True
        if '""' in line or not is_whole_row:
            votes += 1
        elif spans_lines:
            votes += width == 1 and not continues
        else:
            # Excel also quotes a cell for its commas. No writer quotes the others.
            votes += 1 if all("," in cell for cell in line.split("\t") if '"' in cell) else -1
        inside = continues
    return votes > 0
