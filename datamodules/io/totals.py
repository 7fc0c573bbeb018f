"""Finding the rows of a sheet or a CSV file that sum up the others, and so are not data."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_lora.datamodules.io.parts import ContentError, Record
from lightning_lora.datamodules.io.records import Number, as_stored

_TOTAL = re.compile(r"(\w+ )?(sub-?)?total[se]?|totaal|gesamt(summe)?|summe|合[计計]|总计|итого", re.IGNORECASE)
_STATISTIC = re.compile(r"sum|average|avg|mean|count", re.IGNORECASE)
_NUMBER = re.compile(r"[$€£¥ ]*(-?)[$€£¥]?(\d[\d,. \xa0]{0,30})[%$€£¥]?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_LONGEST_CELL = 40


def mark_totals(records: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record, bool]]:
    """Yield each record with its line, and whether it is a total.

    A total has a word such as ``Total`` followed by nothing but numbers, which are the sums, counts or means of their
    columns. The words ``sum``, ``average``, ``mean`` and ``count`` may also be data, and count only at the end.

    Raises:
        ContentError: If the file ends in a row that is called a total, and its numbers do not bear that out.
    """
    columns = _Columns()
    waiting: list[tuple[int, Record]] = []
    for line, record in records:
        if _heading(record) is not None:
            waiting.append((line, record))
            continue
        for earlier_line, earlier in waiting:
            is_total = bool(_TOTAL.fullmatch(_heading(earlier) or "")) and columns.explain(earlier, may_be_mean=False)
            if is_total:
                columns.start_group()
            else:
                columns.add(earlier)
            yield earlier_line, earlier, is_total
        waiting.clear()
        columns.add(record)
        yield line, record, False
    for line, record in waiting:
        is_total, heading = columns.explain(record, may_be_mean=True), _heading(record) or ""
        if not is_total and " " not in heading.lower().removeprefix("grand ") and _TOTAL.fullmatch(heading):
            raise ContentError(
                f"starts with {heading!r} as a total does, but its numbers are not the sums of the rows above. "
                "Delete it if it is a total, or move it higher up if it is data.",
                line,
            )
        yield line, record, is_total


class _Columns:
    """Each column's sum and count of numbers, over all the rows so far and over those since the last subtotal."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._sums_before_group: dict[str, float] = {}
        self._rows = 0

    def add(self, record: Record) -> None:
        self._rows += 1
        for key, cell in record.items():
            if cell and len(cell) <= _LONGEST_CELL and (number := _number(cell)) is not None:
                self._sums[key] += number
                self._counts[key] += 1

    def start_group(self) -> None:
        self._sums_before_group = dict(self._sums)

    def explain(self, record: Record, may_be_mean: bool) -> bool:
        """Say whether every number in the record sums up its column."""
        numbers = {key: number for key, cell in record.items() if (number := _number(cell)) is not None}
        for key, number in numbers.items():
            total = self._sums[key]
            expected = [total, total - self._sums_before_group.get(key, 0), self._rows]
            expected += [total / self._counts[key]] if may_be_mean and self._counts[key] else []
            # A CSV file has its numbers as they were shown, which is rounded.
            decimals = len(repr(number).partition(".")[2])
            if not any(math.isclose(number, each, rel_tol=1e-6, abs_tol=0.51 / 10**decimals) for each in expected):
                return False
        return self._rows > 1 and any(numbers.values())


def _heading(record: Record) -> str | None:
    """Return the record's first text, if that names a total or a statistic and all its other cells are numbers."""
    cells = filter(None, record.values())
    first = next(cells, None)
    if not isinstance(first, str) or len(first) > _LONGEST_CELL:
        return None
    heading = first.strip(" :")
    if not (_TOTAL.fullmatch(heading) or _STATISTIC.fullmatch(heading)):
        return None
    others = [_number(cell) for cell in cells if str(cell).strip()]
    return heading if others and None not in others else None


def _number(cell: Any) -> float | None:
    cell = as_stored(cell)  # A sum has each merged cell once, and none of the rounding.
    if isinstance(cell, Number):
        return float(cell)
    if not isinstance(cell, str) or len(cell) > _LONGEST_CELL or not (found := _NUMBER.fullmatch(cell)):
        return None
    digits = "".join(found[2].split())
    if "," in digits:
        digits = digits.replace(",", "") if _THOUSANDS.fullmatch(digits) else digits.replace(".", "").replace(",", ".")
    try:
        return float(found[1] + digits)
    except ValueError:
        return None
