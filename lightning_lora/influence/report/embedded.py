"""The rows and queries that the page's script searches and sorts, as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_lora.influence.report import wording
from lightning_lora.influence.report.comparison import ranks
from lightning_lora.influence.report.excerpts import ROW_CHARACTERS, cut
from lightning_lora.influence.result import InfluenceResult, ScoredRows

Behind = Mapping[int, Sequence[tuple[int, float]]]
"""A query's index -> the index and the score of each row behind it."""


def choose_rows(findings: InfluenceResult, needed: Iterable[int], most: int) -> list[int]:
    """The ``needed`` and the flagged rows, then those that stand out most in any column. The most harmful first."""
    influence = findings.influence
    order = influence.harm.argsort(descending=True, stable=True)
    if len(order) <= most:
        return order.tolist()
    columns = (influence.harm, -influence.harm, influence.self_influence, findings.train.losses.cpu())
    relevance = torch.stack([ranks(column) for column in columns]).amax(0)
    relevance[findings.flags.is_flagged.cpu()] += len(order)
    relevance[list(needed)] += 2 * len(order)
    return order[torch.isin(order, relevance.topk(most).indices)].tolist()


def embedded_json(findings: InfluenceResult, rows: list[int], behind: Behind) -> str:
    """With no ``<``, so that no text can end the element that holds it."""
    data = {"rows": _rows(findings, rows), "queries": _queries(findings, rows, behind)}
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _rows(findings: InfluenceResult, rows: list[int]) -> dict[str, Any]:
    train, influence = findings.train, findings.influence
    return _texts(train, rows, [train.describe(row).fields for row in train.ids[rows].tolist()]) | {
        "harm": _numbers(influence.harm[rows]),
        "self": _numbers(influence.self_influence[rows]),
        "cosine": _numbers(influence.cosine_harm[rows]),
        "flagged": findings.flags.is_flagged[rows].int().tolist(),
    }


def _queries(findings: InfluenceResult, rows: list[int], behind: Behind) -> dict[str, Any]:
    queries, order = findings.queries, list(behind)
    positions = {row: position for position, row in enumerate(rows)}
    fields = [
        {name: cut(text, ROW_CHARACTERS) for name, text in wording.query_fields(queries, query).items()}
        for query in order
    ]
    return _texts(queries.rows, order, fields) | {
        "base": None if queries.base_losses is None else _numbers(queries.base_losses[order]),
        "note": _coded(wording.base_note(queries, query) for query in order),
        "caption": _coded(wording.behind_caption(queries, query) for query in order),
        "behind": [[(positions[row], _number(score)) for row, score in behind[query]] for query in order],
    }


def _texts(rows: ScoredRows, indices: list[int], fields: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    ids = rows.ids[indices].tolist()
    texts = [rows.describe(row) for row in ids]
    return {
        "id": ids,
        "loss": _numbers(rows.losses[indices]),
        "file": _coded(text.file if rows.has_several_files else None for text in texts),
        "line": [text.line for text in texts],
        "group": _coded(text.group for text in texts),
        "names": _coded(tuple(row) for row in fields),
        "texts": [list(row.values()) for row in fields],
    }


def _coded(column: Iterable[object]) -> dict[str, Any]:
    """A column of few distinct values."""
    values: dict[object, int] = {}
    codes = [values.setdefault(value, len(values)) for value in column]
    return {"values": list(values), "codes": codes}


def _numbers(values: Tensor) -> list[float]:
    return [_number(value) for value in values.nan_to_num().tolist()]


def _number(value: float) -> float:
    return round(value, 2) if 100 <= abs(value) < 1e9 else float(f"{value:.5g}")
