"""The audit's summary, and what its page shows without a script."""

import subprocess
import sys
from dataclasses import replace

import numpy as np

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.report import page, render_audit_report, summarize_audit
from lightning_lora.audit.report.wording import FINDINGS
from lightning_lora.pages import columns
from tests.helpers.audit_results import LONG_LABEL, RUN, all_flagged, labelled_audit
from tests.helpers.browser import StaticPage
from tests.helpers.influence_results import AWKWARD

AUDIT = labelled_audit()


def test_the_summary_says_what_was_found_and_what_to_run():
    assert summarize_audit(replace(AUDIT, trusted={3}), RUN).splitlines() == [
        "4 of 29 rows are probably wrong.",
        "  3  wrong label",
        "  1  confused class",
        "  1  leak",
        "  1  conflict",
        "  1  repeat",
        "  1  skipped",
        "Confused classes: card is labelled card_arrival in 1 row.",
        "1 test row has nearly the same input as a training row, which makes the model's metrics look too good.",
        "",
        "The most suspect rows:",
        f"  line 7: labelled {LONG_LABEL}, suggested card",
        "      Where is ticket number5",
        "  line 11: labelled card_arrival, wrong label",
        "      Where is ticket number9",
        "  line 14: labelled card_arrival, suggested card",
        "      Where is ticket number12",
        "",
        "Note: A caveat.",
        "",
        "Review the rows in run/audit/report.html",
        "Repair the data:",
        "  lightning-lora repair run --output tickets_repaired.csv --deduplicate",
        "Check that it helps:",
        "  lightning-lora retrain run --deduplicate",
    ]


def test_no_control_character_reaches_the_terminal():
    awkward = "".join(AWKWARD)
    result = all_flagged("classes", {"text": awkward[::-1], "label": awkward}, suggestion=awkward, caveats=[awkward])
    assert summarize_audit(result, RUN).replace("\n", "").isprintable()


def test_the_page_opens_with_the_findings_and_the_commands():
    opening = StaticPage(render_audit_report(AUDIT, RUN)).text.split("Commands Review")[0]
    for expected in (
        "4 of 29 rows are probably wrong.",
        "3 Wrong label",
        "1 row of card is labelled card_arrival",
        f"line 7 {LONG_LABEL} → card",
        "The audit went by the embeddings of the frozen model.",
        "lightning-lora repair run --output tickets_repaired.csv --deduplicate",
        "1 test row has nearly the same input",
        "A caveat.",
    ):
        assert expected in opening
    assert FINDINGS.keys() == set(Finding)


def test_clean_data_is_called_clean():
    clean = replace(all_flagged("unlabeled", {}, 3), suspicion=np.zeros(3))
    assert "Nothing is flagged among 3 rows. What to do next The audit found nothing to repair" in (
        StaticPage(render_audit_report(clean, RUN)).text
    )
    assert "lightning-lora" not in summarize_audit(clean, RUN)


def test_beyond_the_limit_the_rows_with_findings_and_those_to_review_stay(monkeypatch):
    monkeypatch.setattr(columns, "MAX_ROWS", 12)
    shown = StaticPage(render_audit_report(AUDIT, RUN))
    assert shown.data["rows"]["id"] == [3, 5, 7, 8, 9, 12, 14, 15, 16, 18, 20, 21]
    assert "The other 18 are only in rows.csv" in shown.text


def test_a_label_stays_whole_however_short_the_texts_are_cut(monkeypatch):
    monkeypatch.setattr(page, "CHARACTERS_OF_ALL_ROWS", 60)
    result = replace(all_flagged("classes", {"text": "x" * 100, "label": LONG_LABEL}, 3), suspicion=np.zeros(3))
    text, label = StaticPage(render_audit_report(result, RUN)).data["rows"]["texts"][1]
    assert (len(text) <= 20, label) == (True, LONG_LABEL)


def test_the_report_imports_no_slow_library():
    code = "import sys, lightning_lora.audit.report; sys.exit(bool({'scipy', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
