"""Rendering the audit's ``report.html``."""

from html import escape

from lightning_lora.audit.report.summary import summarize_audit
from lightning_lora.audit.result import AuditedRun, AuditResult


def render_audit_report(result: AuditResult, run: AuditedRun) -> str:
    """Return the audit as one HTML page, which loads nothing from elsewhere."""
    summary = escape(summarize_audit(result, run))
    return f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Audit</title><pre>{summary}</pre></html>'
