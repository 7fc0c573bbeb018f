"""The JSON that is embedded in the page: the rows and queries that its script searches and sorts, column by column.

A *query* is an example that the user asked about, and a row's *harm* is its estimated effect on all queries, signed so
that a higher value is worse.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_lora.influence.report import wording
from lightning_lora.influence.report.comparison import average_ranks
from lightning_lora.influence.report.excerpts import ROW_CHARACTERS, shorten
from lightning_lora.influence.result import InfluenceResult, ScoredRows

Contributors = Mapping[int, Sequence[tuple[int, float]]]
"""For each query's index, the index and the score of each of the training rows that do it the most harm."""


def choose_rows(result: InfluenceResult, needed: Iterable[int], limit: int) -> list[int]:
    """Return the indices of at most ``limit`` training rows to embed, the most harmful first.

    If there are more rows than that, the ``needed`` rows are chosen first and the flagged rows next. The remaining
    places go to the rows with the highest or the lowest harm, the highest self-influence or the highest loss.
    """
    influence = result.influence
    order = influence.harm.argsort(descending=True, stable=True)
    if len(order) <= limit:
        return order.tolist()
    columns = (influence.harm, -influence.harm, influence.self_influence, result.train.losses)
    # A row's priority is its highest rank in any column. Ranks are below `len(order)`, so adding that outranks them.
    priority = torch.stack([average_ranks(column) for column in columns]).amax(0)
    priority[result.flags.is_flagged.cpu()] += len(order)
    priority[list(needed)] += 2 * len(order)
    return order[torch.isin(order, priority.topk(limit).indices)].tolist()


def embedded_json(result: InfluenceResult, rows: list[int], contributors: Contributors) -> str:
    """Return the JSON of these training rows and of the queries in ``contributors``.

    Every ``<`` is escaped, so that no row's text can close the script element that holds the JSON.
    """
    data = {"rows": _training_columns(result, rows), "queries": _query_columns(result, rows, contributors)}
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _training_columns(result: InfluenceResult, rows: list[int]) -> dict[str, Any]:
    train = result.train
    fields = [train.describe(row).fields for row in train.ids[rows].tolist()]
    return _common_columns(train, rows, fields) | {
        "harm": _rounded_list(result.influence.harm[rows]),
        "self": _rounded_list(result.influence.self_influence[rows]),
        "cosine": _rounded_list(result.influence.cosine_harm[rows]),
        "flagged": result.flags.is_flagged[rows].int().tolist(),
    }


def _query_columns(result: InfluenceResult, rows: list[int], contributors: Contributors) -> dict[str, Any]:
    """Return the queries' columns. They refer to a training row by its position in ``rows``."""
    queries = result.queries
    order = list(contributors)
    positions = {row: position for position, row in enumerate(rows)}
    fields = [
        {name: shorten(text, ROW_CHARACTERS) for name, text in wording.query_fields(queries, query).items()}
        for query in order
    ]
    return _common_columns(queries.rows, order, fields) | {
        "base": None if queries.base_losses is None else _rounded_list(queries.base_losses[order]),
        "note": _dictionary_encode(wording.base_model_note(queries, query) for query in order),
        "caption": _dictionary_encode(wording.contributors_caption(queries, query) for query in order),
        "contributors": [[(positions[row], _rounded(score)) for row, score in contributors[query]] for query in order],
    }


def _common_columns(rows: ScoredRows, indices: list[int], fields: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    """Return the columns that both training rows and queries have. ``fields`` holds the texts to show for each."""
    ids = rows.ids[indices].tolist()
    texts = [rows.describe(row) for row in ids]
    return {
        "id": ids,
        "loss": _rounded_list(rows.losses[indices]),
        "file": _dictionary_encode(text.file if rows.has_several_files else None for text in texts),
        "line": [text.line for text in texts],
        "group": _dictionary_encode(text.group for text in texts),
        "names": _dictionary_encode(tuple(row) for row in fields),  # These are the headings of each entry's `texts`.
        "texts": [list(row.values()) for row in fields],
    }


def _dictionary_encode(column: Iterable[object]) -> dict[str, Any]:
    """Return a column as its distinct ``values`` and, under ``codes``, each entry's index among them."""
    values: dict[object, int] = {}
    codes = [values.setdefault(value, len(values)) for value in column]
    return {"values": list(values), "codes": codes}


def _rounded_list(values: Tensor) -> list[float]:
    return [_rounded(value) for value in values.nan_to_num().tolist()]


def _rounded(value: float) -> float:
    """Round to five significant digits, or to two decimals where the page shows all the digits before the point."""
    return round(value, 2) if 100 <= abs(value) < 1e9 else float(f"{value:.5g}")
