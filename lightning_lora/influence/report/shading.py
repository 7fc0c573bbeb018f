"""Scores as colours. The page's policy forbids style attributes, so each shade is a class of the style sheet."""

import math
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from markupsafe import Markup

from lightning_lora.influence.report.excerpts import GAP
from lightning_lora.influence.report.wording import figure
from lightning_lora.influence.result import Attribution, GroupMap

SHADES = 8
_TURN_TOKENS = 400
_PRINTED_COLUMNS = 12


class Turn(NamedTuple):
    """``share`` is of the row's score; ``None`` if that is 0. ``runs`` are texts, each with its shade."""

    name: str
    share: float | None
    runs: list[tuple[str, str]]


class ShadedMap(NamedTuple):
    """``lines`` holds the cells of each group of queries, which print their score if there is room."""

    lines: list[Markup]
    limit: float
    is_printed: bool


def shade(value: float, limit: float) -> str:
    """``warm1`` to ``warm8`` as ``value`` rises to ``limit``; ``cool1`` and so on below 0; and nothing near 0."""
    level = round(SHADES * abs(value) / limit) if limit and math.isfinite(value / limit) else 0
    return f"{'warm' if value > 0 else 'cool'}{level}" if level else ""


def shaded_turns(attribution: Attribution) -> list[Turn]:
    """Tokens that carry the row's score are warm whatever its sign, and those that offset it are cool."""
    total = attribution.rest + sum(sum(stretch.scores) for stretch in attribution.stretches)
    limit = max((abs(score) for stretch in attribution.stretches for score in stretch.scores), default=0.0)
    sign = math.copysign(1.0, total)
    turns = []
    for name, tokens, scores in attribution.stretches:
        kept = _strongest_passages([abs(score) for score in scores])
        shades = [shade(sign * score, limit) if at in kept else None for at, score in enumerate(scores)]
        runs = [
            (GAP, "") if key is None else ("".join(token for token, _ in run), key)
            for key, run in groupby(zip(tokens, shades, strict=True), itemgetter(1))
        ]
        turns.append(Turn(name, sum(scores) / total if total else None, runs))
    if total and abs(attribution.rest / total) >= 0.005:
        turns.append(Turn("no token", attribution.rest / total, []))
    return turns


def _strongest_passages(weights: list[float], context: int = 8) -> set[int]:
    """The positions to show of a turn: all, or in a long one those around its strongest tokens."""
    if len(weights) <= _TURN_TOKENS:
        return set(range(len(weights)))
    kept: set[int] = set()
    for at in sorted(range(len(weights)), key=weights.__getitem__, reverse=True):
        if len(kept) >= _TURN_TOKENS:
            break
        kept.update(range(at - context, at + context + 1))
    return kept


def shaded_map(group_map: GroupMap) -> ShadedMap:
    """Scores that raise the queries' loss are warm."""
    limit = float(group_map.scores.nan_to_num().abs().max())
    is_printed = len(group_map.row_groups) <= _PRINTED_COLUMNS

    def cell(score: float) -> str:
        printed = f"{round(score, 2) + 0.0:.2f}" if 0.05 <= limit < 100 else figure(score)
        return f'<td class="{shade(-score, limit)}" title="{figure(score)}">{printed if is_printed else ""}</td>'

    return ShadedMap([Markup("".join(map(cell, line))) for line in group_map.scores.tolist()], limit, is_printed)
