"""Finding the rows of a sheet or a CSV file that sum up the other rows, and so are not data."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_lora.datamodules.io.parts import ContentError, Record
from lightning_lora.datamodules.io.records import NumberText, stored_value

_TOTAL = re.compile(r"(\w+ )?(sub-?)?total[se]?|totaal|gesamt(summe)?|summe|合[计計]|总计|итого", re.IGNORECASE)
_STATISTIC = re.compile(r"sum|average|avg|mean|count", re.IGNORECASE)
_NUMBER = re.compile(r"[$€£¥ ]*(-?)[$€£¥]?(\d[\d,. \xa0]{0,30})[%$€£¥]?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MAX_CELL_CHARACTERS = 40


def mark_totals(records: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record, bool]]:
    """Yield each record with its line, and whether it is a total.

    A total has a word such as ``Total`` followed by nothing but numbers, which are the sums, counts or means of their
    columns. The words ``sum``, ``average``, ``mean`` and ``count`` may also be data, so they mark a total only at the
    end of the file.

    Raises:
        ContentError: If the file ends in a row that is called a total, and its numbers do not add up.
    """
    sums = _ColumnSums()
    candidates: list[tuple[int, Record]] = []  # They are judged once it is known whether more data follows.
    for line, record in records:
        if _total_heading(record) is not None:
            candidates.append((line, record))
            continue
        for candidate_line, candidate in candidates:
            is_called_total = bool(_TOTAL.fullmatch(_total_heading(candidate) or ""))
            is_total = is_called_total and sums.match(candidate, may_be_mean=False)
            if is_total:
                sums.start_group()
            else:
                sums.add(candidate)
            yield candidate_line, candidate, is_total
        candidates.clear()
        sums.add(record)
        yield line, record, False

    for line, record in candidates:
        is_total = sums.match(record, may_be_mean=True)
        heading = _total_heading(record) or ""
        # A longer heading may be a row's own text, but a bare "Total" or "Grand total" hardly is.
        is_bare = " " not in heading.lower().removeprefix("grand ")
        if not is_total and is_bare and _TOTAL.fullmatch(heading):
            raise ContentError(
                f"starts with {heading!r} as a total does, but its numbers are not the sums of the rows above. "
                "Delete it if it is a total, or move it higher up if it is data.",
                line,
            )
        yield line, record, is_total


class _ColumnSums:
    """Each column's sum and count of numbers, over all the rows so far and over the rows since the last subtotal."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._sums_before_group: dict[str, float] = {}
        self._rows = 0

    def add(self, record: Record) -> None:
        """Add the numbers of a row of data to the sums."""
        self._rows += 1
        for key, cell in record.items():
            if cell and len(cell) <= _MAX_CELL_CHARACTERS and (number := _parse_number(cell)) is not None:
                self._sums[key] += number
                self._counts[key] += 1

    def start_group(self) -> None:
        """Begin the group of rows that the next subtotal covers."""
        self._sums_before_group = dict(self._sums)

    def match(self, record: Record, may_be_mean: bool) -> bool:
        """Return whether every number in a record sums up its column.

        A number may be the column's sum, its sum since the last subtotal, or the number of rows. With ``may_be_mean``,
        it may also be the column's mean.
        """
        numbers = {key: number for key, cell in record.items() if (number := _parse_number(cell)) is not None}
        for key, number in numbers.items():
            total = self._sums[key]
            expected = [total, total - self._sums_before_group.get(key, 0), self._rows]
            if may_be_mean and self._counts[key]:
                expected.append(total / self._counts[key])
            # A CSV file has its numbers as the spreadsheet displayed them, which is rounded. So a number may be off
            # by just over half of its last digit. Trailing zeros do not count, and one decimal always does.
            decimals = len(repr(number).partition(".")[2])
            if not any(math.isclose(number, each, rel_tol=1e-6, abs_tol=0.51 / 10**decimals) for each in expected):
                return False
        # A copy of a single row, or a row of zeros, would match by chance.
        return self._rows > 1 and any(numbers.values())


def _total_heading(record: Record) -> str | None:
    """Return the record's first text, if that names a total or a statistic and all its other cells are numbers."""
    cells = filter(None, record.values())
    first = next(cells, None)
    if not isinstance(first, str) or len(first) > _MAX_CELL_CHARACTERS:
        return None
    heading = first.strip(" :")
    if not (_TOTAL.fullmatch(heading) or _STATISTIC.fullmatch(heading)):
        return None
    others = [_parse_number(cell) for cell in cells if str(cell).strip()]
    return heading if others and None not in others else None


def _parse_number(cell: Any) -> float | None:
    """Return the number in a cell, which may have a currency sign, a decimal comma or thousands separators."""
    # Take a workbook's value as a spreadsheet's sum does: unrounded, and only once for a merged cell.
    cell = stored_value(cell)
    if isinstance(cell, NumberText):
        return float(cell)
    if not isinstance(cell, str) or len(cell) > _MAX_CELL_CHARACTERS:
        return None
    match = _NUMBER.fullmatch(cell)
    if match is None:
        return None
    digits = "".join(match[2].split())
    if "," in digits:
        digits = digits.replace(",", "") if _THOUSANDS.fullmatch(digits) else digits.replace(".", "").replace(",", ".")
    try:
        return float(match[1] + digits)
    except ValueError:
        return None
