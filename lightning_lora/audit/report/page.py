"""Rendering the audit's ``report.html``. An influence report that has an audit shows the same sections."""

from lightning_lora.audit.report.embedded import audit_data, featured_rows, row_priority
from lightning_lora.audit.report.overview import make_overview
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.pages.columns import CHARACTERS_OF_ALL_ROWS, choose_rows, text_columns
from lightning_lora.pages.excerpts import Excerpts
from lightning_lora.pages.rendering import render_page

REVIEW_ASSETS = tuple(
    f"audit/report/{name}"
    for name in ("review.css", "rows.js", "decisions.js", "label_dialog.js", "choices.js", "queues.js", "duplicates.js")
)
"""The style sheet and the scripts that the sections of ``sections.html.jinja`` need."""


def render_audit_report(result: AuditResult, run: AuditedRun) -> str:
    """Return the audit as one HTML page, which loads nothing from elsewhere."""
    ids = choose_rows(row_priority(result))
    texts = Excerpts(result.describe, len(ids), CHARACTERS_OF_ALL_ROWS, featured_rows(result))
    rows = text_columns(ids, map(texts, ids)) | {"flagged": result.is_flagged[ids].astype(int).tolist()}
    return render_page(
        "audit/report/page.html.jinja",
        [*REVIEW_ASSETS, "audit/report/page.js"],
        {"rows": rows, "audit": audit_data(result, run, ids)},
        overview=make_overview(result, run, texts),
        files=[name for name in rows["file"]["values"] if name],
        embedded_rows=len(ids),
        row_texts=texts,
    )
