"""Telling whether a TSV's quotes are a writer's, as from pandas or Excel, or part of its text, as in MRPC."""

import re
from collections import Counter
from collections.abc import Iterable

_LIST_SEPARATORS = ",;"
_QUOTED = r'"(?:[^"]++|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t]*+)'
_WRITTEN_LINE = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


def is_quoted(lines: Iterable[str], width: int) -> bool:
    """Whether more lines show a writer's quoting than break its rules. Most rows have ``width`` cells.

    A writer quotes the header's names too, or else only the cells that need it, and leaves no quote outside a cell's.
    """
    votes, inside, seen_header = 0, False, False
    # Excel also quotes every cell that has its list separator, so one such cell without quotes rules Excel out.
    quoted_for: Counter[str] = Counter()
    unquoted: set[str] = set()
    for line in lines:
        is_whole_row = line.count("\t") + 1 == width
        is_header = is_whole_row and not seen_header and bool(line.strip())
        seen_header |= is_header
        if not inside:
            unquoted.update(mark for mark in _LIST_SEPARATORS if mark not in unquoted and _is_unquoted(mark, line))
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
            cells = [cell for cell in line.split("\t") if '"' in cell]
            quoted_for.update(mark for mark in _LIST_SEPARATORS if all(mark in cell for cell in cells))
            votes -= 1  # No writer quotes a cell without a reason. Excel's reasons are counted below.
        inside = continues
    by_excel = max((count for mark, count in quoted_for.items() if mark not in unquoted), default=0)
    return votes + 2 * by_excel > 0


def _is_unquoted(mark: str, line: str) -> bool:
    return mark in line and any(mark in cell and '"' not in cell for cell in line.split("\t"))
