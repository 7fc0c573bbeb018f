"""Showing an audit to people: an HTML page in which they review rows, and a summary for the terminal."""

from lightning_lora.audit.report.page import render_audit_report
from lightning_lora.audit.report.summary import summarize_audit

__all__ = ["render_audit_report", "summarize_audit"]
