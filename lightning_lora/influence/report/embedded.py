"""The JSON that is embedded in the page: the rows and queries that its script searches and sorts, column by column.

A *query* is an example that the user asked about, and a row's *harm* is its estimated effect on all queries, signed so
that a higher value is worse.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_lora.audit.report import embedded as audit_embedded
from lightning_lora.influence.report import wording
from lightning_lora.influence.report.comparison import average_ranks
from lightning_lora.influence.result import InfluenceResult
from lightning_lora.pages.columns import dictionary_encode, text_columns
from lightning_lora.pages.excerpts import ROW_CHARACTERS, shorten

Contributors = Mapping[int, Sequence[tuple[int, float]]]
"""For each query's index, the index and the score of each of the training rows that do it the most harm."""

_NEEDED = 10
"""A priority that is higher than any that ranks, flags and the audit add up to."""


def row_priority(result: InfluenceResult, needed: Iterable[int]) -> NDArray[np.float64]:
    """Return a number for each id of the source, which is higher the more the page needs the row.

    The training rows at the indices ``needed`` come first. Next are the flagged rows, and any others that the audit
    shows. Last are the rows with the highest or the lowest harm, the highest self-influence or the highest loss.
    """
    influence = result.influence
    ids = result.train.ids.cpu().numpy()
    if result.audit is None:
        priority = np.zeros(max(result.train.span, ids.max(initial=-1) + 1))
        priority[result.train.span :] = np.nan  # Beyond the span, only the ids of scored rows are known to exist.
        priority[ids] = result.flags.is_flagged.cpu().numpy()
    else:
        priority = np.floor(audit_embedded.row_priority(result.audit))
    columns = (influence.harm, -influence.harm, influence.self_influence, result.train.losses)
    priority[ids] += torch.stack([average_ranks(column) for column in columns]).amax(0).nan_to_num().numpy() / len(ids)
    priority[ids[list(needed)]] += _NEEDED
    return priority


def embedded_data(result: InfluenceResult, ids: list[int], contributors: Contributors) -> dict[str, Any]:
    """Return the data of the source's rows with these ids, of the queries in ``contributors``, and of any audit."""
    data = {"rows": _row_columns(result, ids), "queries": _query_columns(result, ids, contributors)}
    if result.audit is not None and result.run is not None:
        data["audit"] = audit_embedded.audit_data(result.audit, result.run, ids)
    return data


def _row_columns(result: InfluenceResult, ids: list[int]) -> dict[str, Any]:
    """Return the rows' columns. The numbers are ``None`` for a row that was not scored, such as a held-out one."""
    train = result.train
    index_of_id = {row: index for index, row in enumerate(train.ids.tolist())}
    indices = [index_of_id.get(row) for row in ids]

    def column(values: Tensor) -> list[float | None]:
        numbers = values.nan_to_num().tolist()
        return [None if index is None else _rounded(numbers[index]) for index in indices]

    flagged = set(train.ids[result.flags.is_flagged.cpu()].tolist())
    if result.audit is not None:
        flagged = set(result.audit.flagged_rows())
    return text_columns(ids, map(train.describe, ids)) | {
        "loss": column(train.losses),
        "harm": column(result.influence.harm),
        "self": column(result.influence.self_influence),
        "cosine": column(result.influence.cosine_harm),
        "flagged": [int(row in flagged) for row in ids],
    }


def _query_columns(result: InfluenceResult, ids: list[int], contributors: Contributors) -> dict[str, Any]:
    """Return the queries' columns. They refer to a training row by its position in ``ids``."""
    queries = result.queries
    order = list(contributors)
    position_of_index = np.searchsorted(ids, result.train.ids.cpu().numpy()).tolist()
    texts = []
    for query in order:
        fields = {name: shorten(text, ROW_CHARACTERS) for name, text in wording.query_fields(queries, query).items()}
        texts.append(replace(queries.rows.text(query), fields=fields))
    return text_columns(queries.rows.ids[order].tolist(), texts) | {
        "loss": _rounded_list(queries.rows.losses[order]),
        "base": None if queries.base_losses is None else _rounded_list(queries.base_losses[order]),
        "note": dictionary_encode(wording.base_model_note(queries, query) for query in order),
        "caption": dictionary_encode(wording.contributors_caption(queries, query) for query in order),
        "contributors": [
            [(position_of_index[row], _rounded(score)) for row, score in contributors[query]] for query in order
        ],
    }


def _rounded_list(values: Tensor) -> list[float]:
    return [_rounded(value) for value in values.nan_to_num().tolist()]


def _rounded(value: float) -> float:
    """Round to five significant digits, or to two decimals where the page shows all the digits before the point."""
    return round(value, 2) if 100 <= abs(value) < 1e9 else float(f"{value:.5g}")
