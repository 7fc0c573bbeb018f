"""Writing an audit to a run's ``audit/`` folder. :mod:`lightning_lora.audit.files` describes the format."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_lora.audit.files import FORMAT, LEAKS_FILE, MANIFEST_FILE, REPORT_FILE, ROWS_FILE, VERSION
from lightning_lora.audit.report import render_audit_report
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.core.files import write_csv_rows, write_json, write_text

_PLACE_COLUMNS = ("file", "line")


def save_audit(folder: Path, result: AuditResult, run: AuditedRun) -> None:
    """Write the table of rows, any leaks, the report and the manifest.

    The manifest is written last, so a folder that has one is complete.
    """
    write_csv_rows(folder / ROWS_FILE, _row_table(result))
    if result.leaks:
        write_csv_rows(folder / LEAKS_FILE, _leak_table(result))
    write_text(folder / REPORT_FILE, render_audit_report(result, run))
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "task": result.task,
        "rows": len(result),
        "fingerprint": result.fingerprint,
        "source": run.source,
        "label_column": run.label_column,
        "has_evaluation_rows": run.has_evaluation_rows,
        "classes": result.classes,
        "flagged": int(result.is_flagged.sum()),
        "findings": Counter(finding.kind for finding in result.findings.values()),
        "confusions": [confusion._asdict() for confusion in result.confusions],
        "evidence": result.evidence,
        "caveats": result.caveats,
        # The user may edit and re-save the table, so the manifest keeps what the audit itself found.
        "flagged_rows": {row: _sure_label(result, row) for row in result.flagged_rows()},
        "duplicate_of": {int(row): int(first) for row, first in sorted(result.duplicate_of.items())},
        "redundant_rows": sorted(result.redundant),
    }
    if result.task == "pairs":
        manifest["swapped_columns"] = run.swapped_columns
        manifest["length_bias"] = result.length_bias and result.length_bias._asdict()
    write_json(folder / MANIFEST_FILE, manifest)


def _row_table(result: AuditResult) -> Iterator[Sequence[Any]]:
    """Yield the header, and then a line for every row of the source."""
    columns = ["row", "suspicion", "flagged", "finding", "suggested_label", "duplicate_of", "reason", *_PLACE_COLUMNS]
    first_audited = next(row for row, suspicion in enumerate(result.suspicion) if not math.isnan(suspicion))
    fields = list(result.describe(first_audited).fields)
    yield _header(columns, fields)
    is_flagged = result.is_flagged
    for row, suspicion in enumerate(result.suspicion.tolist()):
        kind, reason = result.findings.get(row, (None, None))
        label = _sure_label(result, row) if is_flagged[row] else None
        text = result.describe(row)
        yield [
            row,
            None if math.isnan(suspicion) else f"{suspicion:.9g}",
            int(is_flagged[row]),
            kind,
            label,
            result.duplicate_of.get(row),
            reason,
            text.file,
            text.line,
            *map(text.fields.get, fields),
        ]


def _sure_label(result: AuditResult, row: int) -> str | None:
    """Return the label that ``repair`` is to write into the data for a flagged row. A guess does not count."""
    suggestion = result.suggestions.get(row)
    return suggestion.label if suggestion is not None and suggestion.is_sure else None


def _leak_table(result: AuditResult) -> Iterator[Sequence[Any]]:
    fields = list(result.leaks[0].text.fields)
    yield _header(["split", "row", "duplicate_of", *_PLACE_COLUMNS], fields)
    for split, row, text, duplicate_of in result.leaks:
        yield [split, row, duplicate_of, text.file, text.line, *map(text.fields.get, fields)]


def _header(columns: list[str], fields: list[str]) -> list[str]:
    # A user's data set may have a text field with the name of one of the columns, such as "reason".
    return [*columns, *(f"text_{name}" if name.casefold() in columns else name for name in fields)]
