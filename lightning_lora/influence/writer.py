"""The files of ``influence/``."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.core.files import atomic_path, write_csv_rows, write_json, write_text
from lightning_lora.influence.files import FORMAT, VERSION
from lightning_lora.influence.report import render_report
from lightning_lora.influence.result import SIGN, InfluenceResult, ScoredRows


def save_findings(folder: Path, findings: InfluenceResult, notes: Mapping[str, Any]) -> None:
    """The manifest, which gets the ``notes``, comes last. So a folder that has one is whole."""
    header = {"format": FORMAT, "version": VERSION, "sign": SIGN, **findings.settings}
    influence, train, queries = findings.influence, findings.train, findings.queries
    with atomic_path(folder / "scores.safetensors") as temporary:
        save_file(_tensors(findings), temporary, {name: str(value) for name, value in header.items()})
    of_rows = {"harm": influence.harm, "loss": train.losses, "self_influence": influence.self_influence}
    of_rows |= {"flagged": findings.flags.is_flagged.long(), "cosine_harm": influence.cosine_harm}
    write_csv_rows(folder / "rows.csv", _csv_rows(train, {name: column.tolist() for name, column in of_rows.items()}))
    if count := len(queries):
        of_queries = {
            "kind": queries.roles,
            "loss": queries.rows.losses.tolist(),
            "base_loss": [None] * count if queries.base_losses is None else queries.base_losses.tolist(),
            "answer": [queries.answers.get(index) for index in range(count)],
        }
        more = ["correction"] * ("corrected" in queries.roles)
        write_csv_rows(folder / "queries.csv", _csv_rows(queries.rows, of_queries, more))
    write_text(folder / "report.html", render_report(findings))
    outcome = {
        "harm": findings.harm_meaning,
        "flagged": int(findings.flags.is_flagged.sum()),
        "flagging_rule": findings.flags.rule,
        "metrics": findings.metrics,
        "doubts": findings.doubts,
        "non_finite_rows": train.non_finite,
        "non_finite_queries": queries.rows.non_finite,
    }
    write_json(folder / "manifest.json", {**header, **notes, **outcome})


def _tensors(findings: InfluenceResult) -> dict[str, Tensor]:
    influence = findings.influence
    tensors = {"scores": influence.scores, "train_rows": findings.train.ids, "query_rows": findings.queries.rows.ids}
    if len(influence.whole_queries) < len(findings.queries):
        tensors |= influence.highest._asdict()
        tensors |= {f"lowest_{name}": part for name, part in influence.lowest._asdict().items()}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _csv_rows(
    rows: ScoredRows, columns: Mapping[str, Sequence[Any]], more_fields: Sequence[str] = ()
) -> Iterator[Sequence[Any]]:
    """Yield the header, and then each row's id, figures, origin and texts."""
    fields = list(dict.fromkeys([*rows.text(0).fields, *more_fields]))
    header = ["row", *columns, "targets", "file", "line", "group"]
    # A foreign data set may call its texts anything.
    header += [f"text_{name}" if name.casefold() in header else name for name in fields]
    yield header
    for row, *values in zip(rows.ids.tolist(), *columns.values(), rows.targets.tolist(), strict=True):
        text = rows.describe(row)
        cells = (row, *values, text.file, text.line, text.group, *map(text.fields.get, fields))
        yield [f"{cell:.9g}" if isinstance(cell, float) else cell for cell in cells]
