"""Showing scores as colours.

The page's Content Security Policy forbids style attributes, so each shade is a class in the style sheet.
"""

import math
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from markupsafe import Markup

from lightning_lora.influence.report.wording import format_number
from lightning_lora.influence.result import Attribution, GroupMap
from lightning_lora.pages.excerpts import GAP

SHADES = 8
_MAX_SPAN_TOKENS = 400
_MIN_SHOWN_REMAINDER = 0.005
_MAX_COLUMNS_WITH_NUMBERS = 12


class ShadedSpan(NamedTuple):
    """A prompt or a reply, ready to be shown in colour.

    Attributes:
        name: What the span is, such as ``prompt``.
        share: The span's fraction of the row's score, or ``None`` if that score is 0.
        runs: Consecutive pieces of the text, each with its CSS class.
    """

    name: str
    share: float | None
    runs: list[tuple[str, str]]


class ShadedMap(NamedTuple):
    """The mean scores by group, as the cells of an HTML table.

    Attributes:
        lines: The ``<td>`` elements for each group of queries.
        limit: The largest absolute score, which gets the darkest shade.
        shows_numbers: Whether there is room for the cells to show their scores.
    """

    lines: list[Markup]
    limit: float
    shows_numbers: bool


def shade(value: float, limit: float) -> str:
    """Return the CSS class for a value between ``-limit`` and ``limit``. A value near 0 gets no class.

    Example:
        >>> [shade(value, limit=1.0) for value in (1.0, 0.25, 0.01, -0.5)]
        ['warm8', 'warm2', '', 'cool4']
    """
    if not limit or not math.isfinite(value / limit):
        return ""
    level = round(SHADES * abs(value) / limit)
    if not level:
        return ""
    return f"warm{level}" if value > 0 else f"cool{level}"


def shade_spans(attribution: Attribution) -> list[ShadedSpan]:
    """Colour a row's tokens: warm if their part has the sign of the row's whole score, and cool if it opposes it."""
    # The remainder is the part of the row's score that belongs to no word, such as that of a classifier's head.
    total = attribution.remainder + sum(sum(span.scores) for span in attribution.spans)
    limit = max((abs(score) for span in attribution.spans for score in span.scores), default=0.0)
    sign = math.copysign(1.0, total)
    spans = []
    for name, tokens, scores in attribution.spans:
        shown = _positions_to_show([abs(score) for score in scores])
        # A token that is not shown gets `None`, and each run of such tokens becomes one gap mark.
        shades = [shade(sign * score, limit) if position in shown else None for position, score in enumerate(scores)]
        runs = []
        for css_class, run in groupby(zip(tokens, shades, strict=True), itemgetter(1)):
            if css_class is None:
                runs.append((GAP, ""))
            else:
                runs.append(("".join(token for token, _ in run), css_class))
        spans.append(ShadedSpan(name, sum(scores) / total if total else None, runs))
    if total and abs(attribution.remainder / total) >= _MIN_SHOWN_REMAINDER:
        spans.append(ShadedSpan("whole row", attribution.remainder / total, []))
    return spans


def _positions_to_show(weights: list[float], context: int = 8) -> set[int]:
    """Return all positions of a short span, and those around the tokens of the largest weight in a long one."""
    if len(weights) <= _MAX_SPAN_TOKENS:
        return set(range(len(weights)))
    shown: set[int] = set()
    for position in sorted(range(len(weights)), key=weights.__getitem__, reverse=True):
        if len(shown) >= _MAX_SPAN_TOKENS:
            break
        shown.update(range(position - context, position + context + 1))
    return shown


def shade_map(group_map: GroupMap) -> ShadedMap:
    """Colour the mean scores by group: warm where the rows raise the queries' loss, and cool where they lower it."""
    limit = float(group_map.scores.nan_to_num().abs().max())
    shows_numbers = len(group_map.row_groups) <= _MAX_COLUMNS_WITH_NUMBERS

    def cell(score: float) -> str:
        if not shows_numbers:
            text = ""
        elif 0.05 <= limit < 100:
            text = f"{score:z.2f}"  # Two decimals suit scores of this size, and `z` drops the sign of -0.00.
        else:
            text = format_number(score)
        # The score is negated because a positive one lowers the loss, and so has to be cool.
        return f'<td class="{shade(-score, limit)}" title="{format_number(score)}">{text}</td>'

    return ShadedMap([Markup("".join(map(cell, line))) for line in group_map.scores.tolist()], limit, shows_numbers)
