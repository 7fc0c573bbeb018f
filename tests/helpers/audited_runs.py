"""Audits with chosen findings about real data files, and the edits and reviews that a user makes of them."""

import json
from pathlib import Path

import numpy as np

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.result import AuditedRun, AuditResult, RowFinding, Suggestion
from lightning_lora.audit.writer import save_audit
from lightning_lora.core.files import write_csv
from lightning_lora.core.rows import RowText
from lightning_lora.datamodules.formatting.labels import label_text
from lightning_lora.datamodules.io import read_table
from tests.helpers.outputs import read_csv


def save_audit_of(file, flagged, run="run", task="classes", classes=("a", "b", "c"), **found):
    """Write ``run/audit/`` for a file with the columns text and label. ``flagged`` maps rows to a label or ``None``."""
    table = read_table(file, "data.train")
    answer = "response" if task == "replies" else "label"

    def describe(row):
        record = table.record(row)
        return RowText(*table.origin(row), None, {"text": record["text"], answer: label_text(record, "label")})

    result = AuditResult(
        task=task,
        suspicion=np.array([0.6 + row / 1000 if row in flagged else row / 1000 for row in range(len(table))]),
        describe=describe,
        fingerprint=table.fingerprint,
        findings=dict.fromkeys(flagged, RowFinding(Finding.WRONG_LABEL, "It does not fit.")),
        suggestions={row: Suggestion(label, True) for row, label in flagged.items() if label is not None},
        classes=classes,
        **found,
    )
    source = {"train": [str(file)], "text_unit": "line", "fingerprint": table.fingerprint}
    label_column = None if task == "replies" else "label"
    save_audit(Path(run, "audit"), result, AuditedRun(str(run), source=source, label_column=label_column))


def edit_table(path, **columns):
    """Give cells of a ``rows.csv`` new values, as in ``flagged={3: 1}``."""
    lines = read_csv(path)
    for line in lines:
        line |= {name: cells[int(line["row"])] for name, cells in columns.items() if int(line["row"]) in cells}
    write_csv(Path(path), lines)


def write_review(name, decisions, run="run"):
    """Write a review in which each row's decision is ``keep``, ``drop``, or else its new label. Return its name."""
    entries = [
        {"row": row, "action": choice}
        if choice in ("keep", "drop")
        else {"row": row, "action": "relabel", "label": choice}
        for row, choice in decisions.items()
    ]
    fingerprint = json.loads(Path(run, "audit/manifest.json").read_text(encoding="utf-8"))["fingerprint"]
    review = {"format": "lightning_lora.review", "version": 1, "fingerprint": fingerprint, "decisions": entries}
    Path(name).write_text(json.dumps(review))
    return name
