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
    if suspects := wording.unchecked_suspects(result)[:_SUSPECTS]:
        has_several_files = result.describe(0).file != result.describe(len(result) - 1).file
        lines += ["", "The most suspect rows:"]
        for row in suspects:
            lines += _suspect_lines(result, row, has_several_files)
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
        sentence = (
            f"The class {true_class} is confused with {label}, which is the label of {counted(rows, 'row')} of it."
        )
        lines.append(one_line(sentence, _WHOLE))
    if others := result.confusions[_CONFUSIONS:]:
        lines.append(f"The report lists {counted(len(others), 'more confused pair')}.")
    if result.leaks:
        lines.append(wording.leak_sentence(result))
    return lines


def _suspect_lines(result: AuditResult, row: int, has_several_files: bool) -> list[str]:
    """Return a line with a row's place, its label and the suggestion, and a line for each of its texts."""
    text = result.describe(row)
    place = f"row {row}"
    if text.line is not None:
        place = f"{text.file}:{text.line}" if has_several_files else f"line {text.line}"
    verdict = wording.FINDINGS[result.findings[row].kind].name.lower() if row in result.findings else "flagged"
    if "label" in text.fields:
        suggestion = result.suggestions.get(row)
        verdict = f"labelled {text.fields['label']}, " + (f"suggested {suggestion.label}" if suggestion else verdict)
    texts = [one_line(value, _TEXT_WIDTH) or "(empty)" for name, value in text.fields.items() if name != "label"]
    return [f"  {one_line(f'{place}: {verdict}', _WHOLE)}", *(f"      {value}" for value in texts)]
