"""Audits with invented findings, for testing the reports."""

import numpy as np

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.result import AuditedRun, AuditResult, Confusion, Leak, RowFinding, Suggestion
from lightning_lora.core.rows import RowText

LONG_LABEL = "balance_not_updated_after_a_cheque_or_a_cash_deposit_at_the_counter_of_another_bank"
CLASSES = ["card_arrival", "card", "refund", LONG_LABEL]
RUN = AuditedRun("run", "run/config.yaml", {"train": ["package:tickets.csv"]}, "label", has_evaluation_rows=True)


def describe(row):
    """Return a row of a CSV file, whose line is its id plus 2. Row 5 has the long label."""
    label = LONG_LABEL if row == 5 else CLASSES[row % 3]
    return RowText("tickets.csv", row + 2, None, {"text": f"Where is\nticket number{row}", "label": label})


def labelled_audit():
    """Return an audit of 30 rows. It flags the rows 5, 3, 9 and 12 in that order, and row 29 is held out."""
    suspicion = np.full(30, 0.02)
    suspicion[[5, 3, 9, 12, 20]] = 0.99, 0.9, 0.8, 0.6, np.nan
    findings = {row: RowFinding(Finding.WRONG_LABEL, f"Reason {row}.") for row in (5, 3, 9)} | {
        12: RowFinding(Finding.CONFUSED_CLASS, "Reason 12."),
        14: RowFinding(Finding.LEAK, "It is a test row too."),
        16: RowFinding(Finding.CONFLICT, "Line 17 has another label."),
        21: RowFinding(Finding.REPEAT, "It repeats line 20."),
        20: RowFinding(Finding.SKIPPED, "It has no label."),
    }
    return AuditResult(
        "classes",
        suspicion,
        describe,
        "fingerprint",
        findings,
        suggestions={5: Suggestion("card", True), 3: Suggestion("refund", True), 12: Suggestion("card", False)},
        duplicate_of={15: 16, 16: 15, 21: 18},
        redundant={14, 21},
        classes=CLASSES,
        confusions=[Confusion("card", "card_arrival", 1)],
        leaks=[Leak("test", 0, RowText("test.csv", 2, None, {"text": "Leaked", "label": "refund"}), 14)],
        held_out={29},
        to_review=[7, 3, 8],
        evidence=["the embeddings of the frozen model"],
        caveats=["A caveat."],
    )


def all_flagged(task, fields, count=1, suggestion=None, **others):
    """Return an audit that flags each of ``count`` rows, which all have these fields and this suggested label."""
    suggestions = {} if suggestion is None else dict.fromkeys(range(count), Suggestion(suggestion, True))
    suspicion = np.linspace(0.99, 0.6, count)
    return AuditResult(
        task, suspicion, lambda row: RowText("a.jsonl", row + 1, None, fields), task, {}, suggestions, **others
    )
