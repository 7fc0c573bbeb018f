"""The part of a page's JSON that holds the audit. ``rows.js`` reads it, and the rows' texts are embedded beside it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.audit import review
from lightning_lora.audit.report import wording
from lightning_lora.audit.report.commands import review_name
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.pages.columns import dictionary_encode, text_columns
from lightning_lora.pages.excerpts import Excerpts

MAX_LEAKS = 5_000
_CHARACTERS_OF_ALL_LEAKS = 2_000_000
_FEATURED_SUSPECTS = 2_000


def row_priority(result: AuditResult) -> NDArray[np.float64]:
    """Return a number from 0 to 4 for each row, which is higher the more the page needs the row.

    The rows to review come first, then the flagged rows, and then those with any other finding and their duplicates.
    """
    level = np.zeros(len(result))
    level[[*result.findings, *result.duplicate_of.values()]] = 1
    level[result.is_flagged] = 2
    level[[*result.to_review, *(leak.duplicate_of for leak in result.leaks[:MAX_LEAKS])]] = 3
    return level + np.nan_to_num(result.suspicion)


def featured_rows(result: AuditResult) -> set[int]:
    """Return the ids of the rows that a reader is most likely to judge, and whose texts are therefore cut least."""
    return {0, len(result) - 1, *result.to_review, *wording.unchecked_suspects(result)[:_FEATURED_SUSPECTS]}


def audit_data(result: AuditResult, run: AuditedRun, ids: list[int]) -> dict[str, Any]:
    """Return what the script knows of the audit. Its columns have an entry for each of the rows with these ids."""
    embedded = set(ids)
    findings = [result.findings.get(row, (None, None)) for row in ids]
    checked_suspects = [row for row in result.flagged_rows() if row in result.trusted]
    return {
        "task": result.task,
        "classes": list(result.classes),
        "rowCount": len(result),
        "review": {"format": review.FORMAT, "version": review.VERSION, "fingerprint": result.fingerprint},
        "reviewName": review_name(result, run),
        "findingNames": {kind: words.name for kind, words in wording.FINDINGS.items()},
        "suspicion": [None if math.isnan(value) else round(value, 5) for value in result.suspicion[ids].tolist()],
        "finding": dictionary_encode(kind for kind, _ in findings),
        "reason": dictionary_encode(reason for _, reason in findings),
        "suggestion": dictionary_encode(_suggestion(result, row) for row in ids),
        "duplicateOf": [
            (int(row), int(first)) for row, first in sorted(result.duplicate_of.items()) if {row, first} <= embedded
        ],
        "flagged": [row for row in wording.unchecked_suspects(result) + checked_suspects if row in embedded],
        "toReview": [int(row) for row in result.to_review],
        "trusted": [row for row in ids if row in result.trusted],
        "heldOut": [row for row in ids if row in result.held_out],
        "hasRedundantRows": bool(result.redundant),
        "leaks": _leak_columns(result),
    }


def _suggestion(result: AuditResult, row: int) -> tuple[str, bool] | None:
    suggestion = result.suggestions.get(row)
    return None if suggestion is None else (suggestion.label, bool(suggestion.is_sure))


def _leak_columns(result: AuditResult) -> dict[str, Any]:
    leaks = result.leaks[:MAX_LEAKS]
    texts = Excerpts(lambda position: leaks[position].text, len(leaks), _CHARACTERS_OF_ALL_LEAKS)
    return text_columns([int(leak.row) for leak in leaks], map(texts, range(len(leaks)))) | {
        "split": dictionary_encode(leak.split for leak in leaks),
        "duplicateOf": [int(leak.duplicate_of) for leak in leaks],
    }
