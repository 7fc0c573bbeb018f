"""Generated rows for the audit, with a known fault."""

import random

import torch

from lightning_lora.audit.analysis import Evidence, RowAnalyzer
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.core.rows import RowText


def clusters(seed=0, rows_per_class=60, classes=6, noise=0.7):
    """Return points around one centre for each class, and their classes."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.arange(classes).repeat_interleave(rows_per_class)
    centres = torch.randn(classes, 24, generator=generator)
    return centres[truth] + noise * torch.randn(len(truth), 24, generator=generator), truth


def sentences(count, seed=0, words=8):
    """Return sentences of made-up words, no two of which are alike."""
    draw = random.Random(seed)
    vocabulary = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(3, 7))) for _ in range(2000)]
    return [" ".join(draw.choices(vocabulary, k=words)).capitalize() + "." for _ in range(count)]


def rows_of(task, fields, **settings):
    """Return rows with these texts, as if they were the lines of one file. All are audited unless ``ids`` is given."""
    texts = [RowText("train.jsonl", line, None, row) for line, row in enumerate(fields, 1)]
    return AuditedRows(task, texts, **({"ids": range(len(texts)), "fingerprint": "0"} | settings))


def labelled_rows(labels, task="classes", texts=None, **settings):
    """Return rows with these labels. The classes are called c0, c1 and so on."""
    count = {"classes": int(labels.max()) + 1, "multi_label": labels.shape[-1], "scores": 0}[task]
    fields = [{"text": text, "label": "?"} for text in texts or sentences(len(labels))]
    return rows_of(task, fields, labels=labels, classes=[f"c{number}" for number in range(count)], **settings)


def audit_points(points, labels, task="classes", texts=None, **evidence):
    """Return the audit of labelled rows whose embeddings are ``points``, or each of a list of such tensors."""
    embeddings = dict(zip("ab", points if isinstance(points, list) else [points], strict=False))
    return RowAnalyzer(labelled_rows(labels, task, texts)).analyze(Evidence(embeddings, **evidence))


def kinds(result):
    """Return the name of each finding, by row."""
    return {row: str(finding.kind) for row, finding in result.findings.items()}


WRONG_ROWS = [4, 21, 38, 55, 72, 89]
"""The rows to which ``labelled_records`` gives a wrong label by default."""


def labelled_records(count=120, seed=0, wrong_rows=WRONG_ROWS):
    """Return texts of the classes a, b and c. Each has letters of its own, which even a random model tells apart."""
    draw = random.Random(seed)
    letters = ["klm", "nop", "qrs"]
    return [
        {"text": "".join(draw.choices(letters[row % 3], k=30)), "label": "abc"[(row + (row in wrong_rows)) % 3]}
        for row in range(count)
    ]
