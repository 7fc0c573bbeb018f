"""The files of ``influence/``."""

import csv
from pathlib import Path

from safetensors.torch import save_file

from lightning_lora.files import atomic_path, spreadsheet_text, write_json, write_text
from lightning_lora.influence.findings import SIGN, Findings
from lightning_lora.influence.report import render_report

VERSION = 1


def save_findings(folder: Path, findings: Findings) -> None:
    """Write the four files. The manifest comes last, so a folder that has one is whole."""
    header = {"format": "lightning_lora.influence", "version": VERSION, "sign": SIGN, **findings.settings}
    tensors = {
        "scores": findings.scores.contiguous(),
        "train_rows": findings.train.ids,
        "query_rows": findings.queries.ids,
    }
    with atomic_path(folder / "scores.safetensors") as temporary:
        save_file(tensors, temporary, {name: str(value) for name, value in header.items()})
    with atomic_path(folder / "rows.csv") as temporary:
        _write_rows(temporary, findings)
    write_text(folder / "report.html", render_report(findings))
    outcome = {
        "harm": findings.harm_meaning,
        "metrics": findings.metrics,
        "non_finite_rows": findings.train.non_finite,
        "non_finite_queries": findings.queries.non_finite,
    }
    write_json(folder / "manifest.json", header | outcome)


def _write_rows(path: Path, findings: Findings) -> None:
    train = findings.train
    numbers = (findings.harm, train.losses, findings.influence.self_influence)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["row", "harm", "loss", "self_influence", "targets", "file", "line", "group", *train.texts[0].fields]
        )
        for row, targets, text, *values in zip(
            train.ids.tolist(),
            train.targets.tolist(),
            train.texts,
            *(column.tolist() for column in numbers),
            strict=True,
        ):
            place = [spreadsheet_text(text.file), text.line, spreadsheet_text(text.group)]
            writer.writerow(
                [
                    row,
                    *(f"{value:.9g}" for value in values),
                    targets,
                    *place,
                    *map(spreadsheet_text, text.fields.values()),
                ]
            )
