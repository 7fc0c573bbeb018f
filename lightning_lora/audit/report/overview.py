"""Collecting what the templates show of an audit without a script: what was found, and what to do next."""

from collections.abc import Callable
from typing import NamedTuple

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.report import wording
from lightning_lora.audit.report.commands import Step, audit_steps, review_name
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.core.rows import RowText

_LEAD_ROWS = 3


class FindingCount(NamedTuple):
    """The number of rows that have one finding."""

    kind: Finding
    name: str
    meaning: str
    rows: int


class Overview(NamedTuple):
    """The variable ``overview`` of the macros in ``sections.html.jinja``.

    Attributes:
        result: The audit.
        headline: A sentence that says how many rows are flagged.
        findings: The findings that occur, by kind.
        leak_sentence: A sentence about the leaks, which is empty if there are none.
        suspects: The most suspect rows that no person has checked.
        unchecked: The number of flagged rows that no person has checked.
        review_name: The name under which the page saves the reader's decisions.
        steps: What to do next without those decisions.
        reviewed_steps: What to do next with them.
    """

    result: AuditResult
    headline: str
    findings: dict[Finding, FindingCount]
    leak_sentence: str
    suspects: list[wording.Suspect]
    unchecked: int
    review_name: str
    steps: list[Step]
    reviewed_steps: list[Step]


def make_overview(result: AuditResult, run: AuditedRun, describe: Callable[[int], RowText]) -> Overview:
    """Return the overview of an audit, whose rows are read with ``describe``."""
    name = review_name(result, run)
    counts = wording.count_findings(result)
    return Overview(
        result=result,
        headline=wording.headline(result),
        findings={kind: FindingCount(kind, *wording.FINDINGS[kind], rows) for kind, rows in counts.items()},
        leak_sentence=wording.leak_sentence(result),
        suspects=wording.top_suspects(result, _LEAD_ROWS, describe),
        unchecked=len(wording.unchecked_suspects(result)),
        review_name=name,
        steps=audit_steps(result, run),
        reviewed_steps=audit_steps(result, run, name),
    )
