"""The summary of an audit that is printed in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from lightning_lora.audit.files import FOLDER, REPORT_FILE
from lightning_lora.audit.report import wording
from lightning_lora.audit.report.commands import Step, audit_steps
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.core.text import counted, one_line

_SUSPECTS = 5
_CONFUSIONS = 3
_TEXT_WIDTH = 100
_WHOLE = 2_000
"""A width at which no ordinary label, path or sentence is cut."""


def summarize_audit(result: AuditResult, run: AuditedRun) -> str:
    """Return a few lines with what was found, the most suspect rows, the report's path and what to run next."""
    lines = [wording.headline(result), *_finding_lines(result)]
    if suspects := wording.top_suspects(result, _SUSPECTS, result.describe):
        lines += ["", "The most suspect rows:", *(line for suspect in suspects for line in _suspect_lines(suspect))]
    if result.caveats:
        lines += ["", *(f"Note: {one_line(caveat, _WHOLE)}" for caveat in result.caveats)]
    lines += ["", f"Review the rows in {Path(run.folder, FOLDER, REPORT_FILE)}"]
    return "\n".join(lines + step_lines(audit_steps(result, run)))


def step_lines(steps: Sequence[Step]) -> list[str]:
    """Return the lines that show each step's title, and under it the command or what to do in its place."""
    return [line for step in steps for line in (f"{step.title}:", f"  {step.command or step.explanation}")]


def _finding_lines(result: AuditResult) -> list[str]:
    counts = wording.count_findings(result)
    width = len(f"{max(counts.values(), default=0):,}")
    lines = [f"  {count:>{width},}  {wording.FINDINGS[kind].name.lower()}" for kind, count in counts.items()]
    for true_class, label, rows in result.confusions[:_CONFUSIONS]:
        sentence = f"Confused classes: {true_class} is labelled {label} in {counted(rows, 'row')}."
        lines.append(one_line(sentence, _WHOLE))
    if others := result.confusions[_CONFUSIONS:]:
        lines.append(f"The report lists {counted(len(others), 'more confused pair')}.")
    if result.length_bias:
        lines.append(f"Length bias: {result.length_bias}")
    if result.leaks:
        lines.append(wording.leak_sentence(result))
    return lines


def _suspect_lines(suspect: wording.Suspect) -> list[str]:
    """Return a line with a row's place, its label and the suggestion, and a line for each of its texts."""
    verdict = suspect.finding if suspect.suggestion is None else f"suggested {suspect.suggestion}"
    if suspect.label is not None:
        verdict = f"labelled {suspect.label}, {verdict}"
    texts = [one_line(text, _TEXT_WIDTH) or "(empty)" for text in suspect.texts]
    return [f"  {one_line(f'{suspect.place}: {verdict}', _WHOLE)}", *(f"      {text}" for text in texts)]
