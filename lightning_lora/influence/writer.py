"""Writing a result to a run's ``influence/`` folder. :mod:`lightning_lora.influence.files` reads it back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.core.files import atomic_path, write_csv_rows, write_json, write_text
from lightning_lora.influence.files import FORMAT, MANIFEST_FILE, REPORT_FILE, SCORES_FILE, VERSION
from lightning_lora.influence.report import render_report
from lightning_lora.influence.result import SIGN, InfluenceResult, Queries, ScoredRows


def save_result(folder: Path, result: InfluenceResult, metadata: Mapping[str, Any]) -> None:
    """Write the scores, the tables of rows and queries, the report, and a manifest that includes ``metadata``.

    The manifest is written last, so a folder that has one is complete.
    """
    header = {"format": FORMAT, "version": VERSION, "sign": SIGN, **result.settings}
    with atomic_path(folder / SCORES_FILE) as temporary:
        save_file(_score_tensors(result), temporary, {name: str(value) for name, value in header.items()})
    write_csv_rows(folder / "rows.csv", _training_table(result))
    if len(result.queries):
        write_csv_rows(folder / "queries.csv", _query_table(result.queries))
    write_text(folder / REPORT_FILE, render_report(_with_commands_for(folder, result)))
    outcome = {
        "harm": result.harm_meaning,
        "flagged": int(result.flags.is_flagged.sum()),
        "flagging_rule": result.flags.rule,
        "metrics": result.metrics,
        "doubts": result.caveats,
        "non_finite_rows": result.train.non_finite,
        "non_finite_queries": result.queries.rows.non_finite,
    }
    write_json(folder / MANIFEST_FILE, {**header, **metadata, **outcome})


def _with_commands_for(folder: Path, result: InfluenceResult) -> InfluenceResult:
    """Point the report's commands at ``folder`` if it has flags of its own, as that of a further estimator has."""
    run = result.run
    if run is None or result.audit is not None or folder.parent.resolve() == Path(run.folder).resolve():
        return result
    # `filter` takes any folder of results. `retrain` needs the run's own folder.
    return replace(result, run=replace(run, folder=str(folder), can_retrain=False))


def _score_tensors(result: InfluenceResult) -> dict[str, Tensor]:
    """Return the dense matrix of scores, or each query's highest and lowest scores if the matrix was too large."""
    influence = result.influence
    tensors = {"scores": influence.scores, "train_rows": result.train.ids, "query_rows": result.queries.rows.ids}
    if len(influence.dense_queries) < len(result.queries):
        tensors["scores"] = influence.highest.scores
        tensors["indices"] = influence.highest.indices
        tensors["lowest_scores"] = influence.lowest.scores
        tensors["lowest_indices"] = influence.lowest.indices
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _training_table(result: InfluenceResult) -> Iterator[Sequence[Any]]:
    columns = {
        "harm": result.influence.harm.tolist(),
        "loss": result.train.losses.tolist(),
        "self_influence": result.influence.self_influence.tolist(),
        "flagged": result.flags.is_flagged.long().tolist(),
        "cosine_harm": result.influence.cosine_harm.tolist(),
    }
    return _table(result.train, columns)


def _query_table(queries: Queries) -> Iterator[Sequence[Any]]:
    count = len(queries)
    columns = {
        "kind": queries.roles,
        "loss": queries.rows.losses.tolist(),
        "base_loss": [None] * count if queries.base_losses is None else queries.base_losses.tolist(),
        "answer": [queries.answers.get(index) for index in range(count)],
    }
    return _table(queries.rows, columns, extra_fields=["correction"] if "corrected" in queries.roles else [])


def _table(
    rows: ScoredRows, columns: Mapping[str, Sequence[Any]], extra_fields: Sequence[str] = ()
) -> Iterator[Sequence[Any]]:
    """Yield the header, and then each row's id, its values of ``columns``, its origin and its texts.

    The text columns are the fields of the first row, and the ``extra_fields`` that only some rows have.
    """
    fields = list(dict.fromkeys([*rows.text(0).fields, *extra_fields]))
    header = ["row", *columns, "targets", "file", "line", "group"]
    # A user's data set may have a text field with the name of one of these columns, such as "loss".
    header += [f"text_{name}" if name.casefold() in header else name for name in fields]
    yield header
    for row, *values in zip(rows.ids.tolist(), *columns.values(), rows.targets.tolist(), strict=True):
        text = rows.describe(row)
        cells = (row, *values, text.file, text.line, text.group, *map(text.fields.get, fields))
        yield [f"{cell:.9g}" if isinstance(cell, float) else cell for cell in cells]
