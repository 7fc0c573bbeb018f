"""The phrases about an audit that the HTML page and the terminal summary have in common."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.result import AuditResult
from lightning_lora.core.rows import RowText
from lightning_lora.core.text import counted


class FindingWording(NamedTuple):
    """What a finding is called, and a sentence that explains it."""

    name: str
    meaning: str


class Suspect(NamedTuple):
    """A flagged row as a short list shows it. ``place`` is such as ``line 12``, and ``texts`` leaves out the label."""

    place: str
    texts: list[str]
    label: str | None
    suggestion: str | None
    finding: str


FINDINGS = {
    Finding.WRONG_LABEL: FindingWording("Wrong label", "The label does not fit the text."),
    Finding.CONFUSED_CLASS: FindingWording("Confused class", "Much of one class has the label of another."),
    Finding.EMPTY_REPLY: FindingWording("Empty reply", "The reply says nothing."),
    Finding.ECHOED_PROMPT: FindingWording("Echoed prompt", "The reply repeats the prompt."),
    Finding.BOILERPLATE: FindingWording("Boilerplate", "Many unrelated prompts have the same reply."),
    Finding.MISMATCHED_REPLY: FindingWording("Mismatched reply", "The reply belongs to another prompt."),
    Finding.CUT_REPLY: FindingWording("Cut reply", "The reply stops before its end."),
    Finding.REVERSED_PAIR: FindingWording("Reversed pair", "The other pairs favour replies like the rejected one."),
    Finding.IDENTICAL_REPLIES: FindingWording("Identical replies", "The chosen and the rejected reply are the same."),
    Finding.HARMFUL: FindingWording("Harmful", "Training on the row works against trusted answers."),
    Finding.CHECKED_WRONG: FindingWording("Checked as wrong", "A person has found the row to be wrong."),
    Finding.LEAK: FindingWording("Leak", "The input is among both the training and the validation or test rows."),
    Finding.CONFLICT: FindingWording("Conflict", "Another row has nearly the same input, and a different answer."),
    Finding.REPEAT: FindingWording("Repeat", "An earlier row has nearly the same input, and the same answer."),
    Finding.SKIPPED: FindingWording("Skipped", "The row is not trained on, and so was not audited."),
}


def headline(result: AuditResult) -> str:
    """Return a sentence that says how many of the audited rows are flagged."""
    audited = int(np.isfinite(result.suspicion).sum())
    flagged = int(result.is_flagged.sum())
    if not flagged:
        return f"Nothing is flagged among {counted(audited, 'row')}."
    return f"{flagged:,} of {counted(audited, 'row')} {'is' if flagged == 1 else 'are'} probably wrong."


def count_findings(result: AuditResult) -> dict[Finding, int]:
    """Return the number of rows with each finding that occurs, in the order in which ``Finding`` lists them."""
    counts = Counter(finding.kind for finding in result.findings.values())
    return {kind: counts[kind] for kind in Finding if counts[kind]}


def leak_sentence(result: AuditResult) -> str:
    """Return a sentence with the numbers of leaked validation and test rows, or nothing if there are none."""
    counts = Counter(leak.split for leak in result.leaks)
    if not counts:
        return ""
    subject = " and ".join(counted(count, f"{split} row") for split, count in counts.items())
    verb = "has" if len(result.leaks) == 1 else "have"
    return f"{subject} {verb} nearly the same input as a training row, which makes the model's metrics look too good."


def unchecked_suspects(result: AuditResult) -> list[int]:
    """Return the ids of the flagged rows that no person has checked yet, the most suspect first."""
    return [row for row in result.flagged_rows() if row not in result.trusted]


def top_suspects(result: AuditResult, count: int, describe: Callable[[int], RowText]) -> list[Suspect]:
    """Return the most suspect rows that no person has checked yet, which are read with ``describe``."""
    rows = unchecked_suspects(result)[:count]
    # The ids run through the files in order, so comparing the first row with the last is enough.
    has_several_files = bool(rows) and describe(0).file != describe(len(result) - 1).file
    suspects = []
    for row in rows:
        text = describe(row)
        place = f"row {row}"
        if text.line is not None:
            place = f"{text.file}:{text.line}" if has_several_files else f"line {text.line}"
        finding = FINDINGS[result.findings[row].kind].name.lower() if row in result.findings else "flagged"
        suggestion = result.suggestions[row].label if row in result.suggestions and not text.is_pair else None
        texts = [value for name, value in text.fields.items() if name != "label"]
        if text.is_pair:
            texts = [value if name == "prompt" else f"{name}: {value}" for name, value in text.fields.items()]
        suspects.append(Suspect(place, texts, text.fields.get("label"), suggestion, finding))
    return suspects
