"""The commands that a report tells its reader to run next. Only those that work for the run are given.

A *review* is the file of decisions that the reader saves from the page.
"""

import glob
import json
import os
import re
import shlex
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import NamedTuple

from lightning_lora.audit.files import VALIDATION_FRACTION
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.core.text import counted

# This splits a file's name into its stem, and a suffix such as .csv or .csv.gz.
_STEM_AND_SUFFIX = re.compile(r"(.+?)((?:\.[^.]+)?(?:\.gz|\.gzip)?)", re.IGNORECASE | re.DOTALL)


class Step(NamedTuple):
    """Something to do next.

    Attributes:
        title: A few words in the imperative.
        explanation: Sentences that say what the command does, or what to do if there is no command.
        command: A line for a POSIX shell, or ``None`` if the step has to be done in Python.
    """

    title: str
    explanation: str
    command: str | None = None


def review_name(result: AuditResult, run: AuditedRun) -> str:
    """Return the name under which the page saves a review. It differs between runs, so that none replaces another."""
    digest = sha256(result.fingerprint.encode() + os.fsencode(Path(run.folder).absolute()))
    digest.update(result.suspicion.tobytes())
    return f"review-{digest.hexdigest()[:8]}.json"


def audit_steps(result: AuditResult, run: AuditedRun, review: str | None = None) -> list[Step]:
    """Return the steps that act on an audit, either as it is or together with the review of this name."""
    if not (review or result.is_flagged.any() or result.redundant):
        return []
    options = ["--review", review] if review else []
    explanation = "This writes a copy of your data in its own format, and a list of the changes."
    if review:
        explanation += " Your decisions come before the audit's."
    if result.is_flagged.any():
        fate = "relabelled if the audit is sure of their label, and dropped if not"
        if result.task == "pairs":
            fate = "swapped if the audit is sure that they are reversed, and dropped if not"
        elif result.task in ("replies", "unlabeled"):
            fate = "dropped"
        explanation += f" {'The other flagged' if review else 'Flagged'} rows are {fate}."
    if result.redundant:
        options.append("--deduplicate")
        explanation += f" Deduplicating drops {counted(len(result.redundant), 'repeated or leaked row')}."

    if output := _output_path(run, "reviewed" if review else "repaired"):
        command = _command("repair", _path_argument(run.folder), "--output", output, *options)
        steps = [Step("Repair the data", explanation, command)]
    else:
        steps = [_repair_in_python(run)]
    steps += _retrain_steps(run, "the repaired rows", options)
    if review:
        steps.append(_next_audit(run, review, result.uses_harm))
    return steps


def filter_steps(run: AuditedRun) -> list[Step]:
    """Return the steps that act on the flagged rows of an influence run that has no audit."""
    if output := _output_path(run, "filtered"):
        explanation = "This writes a copy of your data in its own format, without the flagged rows."
        command = _command("filter", _path_argument(run.folder), "--output", output)
        first = Step("Drop the flagged rows", explanation, command)
    else:
        first = _repair_in_python(run)
    return [first, *_retrain_steps(run, "the rows that are not flagged", [])]


def _repair_in_python(run: AuditedRun) -> Step:
    explanation = f"For a repaired copy of the rows' DataFrame, call load_run({run.folder!r}).repaired(frame)."
    return Step("Change the rows in Python", explanation)


def _retrain_steps(run: AuditedRun, rows: str, options: list[str]) -> list[Step]:
    if run.config is None or not run.can_retrain:
        return []
    explanation = f"This trains on all rows, on {rows} and on a random control, and compares the models."
    if not run.has_evaluation_rows:
        options = [*options, "--data.validation", VALIDATION_FRACTION]
        explanation += (
            " It holds out a tenth of the rows to measure them on. Those share the file's faults, so give "
            "--data.test instead if you have rows that you trust."
        )
    return [Step("Check that it helps", explanation, _command("retrain", _path_argument(run.folder), *options))]


def _next_audit(run: AuditedRun, review: str, uses_harm: bool) -> Step:
    title = "Audit again"
    explanation = "The rows that you have checked become trusted rows, from which the audit learns to judge the others."
    if run.config is None:
        return Step(title, f"{explanation} Add the saved file to the option trusted of DataAudit.")
    trusted = json.dumps([*run.trusted, review], ensure_ascii=False) if run.trusted else review
    options = ["--config", _path_argument(run.config), "--audit.trusted", trusted]
    adapter = Path(run.folder, "adapter")
    if not adapter.is_dir():
        return Step(title, explanation, _command("audit", *options))
    # The next audit gets the same evidence as this one, from the trained model and from any influence scores.
    options += ["--model.adapter", _path_argument(str(adapter))]
    if uses_harm:  # The default estimator works from an adapter alone, which TracIn does not.
        return Step(title, explanation, _command("influence", *options, "--influence.estimator", "auto"))
    return Step(title, explanation, _command("audit", *options))


def _command(*arguments: str) -> str:
    return shlex.join(["lightning-lora", *arguments])


def _path_argument(path: str) -> str:
    """Keep a path that starts with a hyphen from being read as an option."""
    return f"./{path}" if path.startswith("-") else path


def _output_path(run: AuditedRun, ending: str) -> str | None:
    """Return an unused name for a copy of the run's data, or ``None`` if the data came from no file or hub name.

    A single file keeps its suffix. Any other source is written as a folder, whose name has none.
    """
    sources = (run.source or {}).get("train")
    if not sources:
        return None
    paths = [Path(os.path.expanduser(source)) for source in sources]  # noqa: PTH111 (Path's raises on an unknown user)
    name = Path(sources[0].removeprefix("package:")).name
    stem, suffix = match.groups() if (match := _STEM_AND_SUFFIX.fullmatch(name)) else ("data", "")
    is_one_file = len(sources) == 1 and (paths[0].is_file() or sources[0].startswith("package:"))
    if not is_one_file:
        suffix = ""
        if len(sources) > 1 or glob.has_magic(name):
            stem = "data"
    stem = re.sub(r"[^\w-]+", "_", stem).strip("_-") or "data"

    # A copy cannot be written into the folder that it is a copy of.
    enclosing = [path.resolve() for path in paths if Path.cwd().is_relative_to(path.resolve())]
    folder = min(enclosing).parent if enclosing else Path()
    candidates = (folder / f"{stem}_{ending}{f'_{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return str(next(path for path in candidates if not os.path.lexists(path)))
