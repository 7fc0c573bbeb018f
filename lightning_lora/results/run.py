"""A run's results as DataFrames."""

import json
import os
import warnings
from collections.abc import Hashable, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_lora.audit import files as audit_files
from lightning_lora.core.manifest import reporting_damage
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.io.sources import source_items
from lightning_lora.datamodules.io.splits import SPLIT_OF_OPTION
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.influence import files as influence_files
from lightning_lora.results import tables
from lightning_lora.results.flags import influence_table, read_flags
from lightning_lora.results.indexes import read_index
from lightning_lora.results.matching import read_same_rows
from lightning_lora.results.repaired_frame import repair_frame
from lightning_lora.results.training_data import find_training_data

_FILES = {
    "rows": ("audit/rows.csv", "influence/rows.csv"),
    "findings": ("audit/rows.csv",),
    "leaks": ("audit/leaks.csv",),
    "queries": ("influence/queries.csv",),
    "selected": ("selection/manifest.json",),
    "curve": ("selection/curve.csv", "federated/rounds.csv"),
    "trajectories": ("selection/trajectories.safetensors",),
    "clients": ("federated/clients.csv",),
    "metrics": ("metrics.json",),
    "history": ("events.out.tfevents.*",),
}
"""For each table, the files of which a run needs one in order to have it."""
_TEXT_COLUMNS = ["text", "text_pair", "prompt", "response", "chosen", "rejected", "label"]
_PLACE_COLUMNS = ["row", "file", "line", "targets", "group"]
_SHOWN_ROWS = 5


class Run:
    """The results of a run, as DataFrames. ``load_run`` and each callback's ``results`` give one. It needs no model.

    If the run read a DataFrame, the tables of its rows have that frame's index. Otherwise they are indexed by the rows'
    positions in the input, which are also in the column ``row``. A table that the run lacks raises ``InputError``.

    Attributes:
        folder: The run's folder.
        rows: Each audited or scored training row, with its texts, its suspicion and its harm.
        findings: The rows about which the audit noticed something, starting with the most suspect.
        leaks: The validation and test rows that repeat a training row.
        queries: The queries of influence scoring.
        selected: The rows that selection chose, with the round that chose each.
        curve: The metrics of each round of selection or of federated training.
        trajectories: Each row's loss at each recorded step.
        clients: The metrics of each federated client in each round.
        metrics: The last value of each logged metric, as a Series.
        history: Every scalar that was logged to TensorBoard, by step.
    """

    def __init__(self, folder: Path, data: pd.DataFrame | None = None) -> None:
        self.folder = folder
        self._data = data

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self._indexed(self._rows_by_id, "train")

    @cached_property
    def findings(self) -> pd.DataFrame:
        self._file("findings")
        return self.rows[self.rows["finding"].notna()].sort_values("suspicion", ascending=False, kind="stable")

    @cached_property
    def leaks(self) -> pd.DataFrame:
        self._file("findings")
        if not self._has("leaks"):
            return pd.DataFrame(columns=["split", "row", "duplicate_of"])
        leaks = tables.texts_frame(self._file("leaks")).set_index("row", drop=False)
        return pd.concat(self._indexed(rows, split) for split, rows in leaks.groupby("split", sort=False))

    @cached_property
    def queries(self) -> pd.DataFrame:
        queries = tables.texts_frame(self._file("queries")).set_index("row", drop=False)
        return self._indexed(_in_reading_order(queries), "queries")

    @cached_property
    def selected(self) -> pd.DataFrame:
        from lightning_lora.selection.files import read_pool  # The package `selection` imports torch.

        pool = read_pool(self._file("selected").parent)
        records = _read_json(self.folder / "selection/labeled.json")
        rounds = {row: number for number, ids in enumerate(pool.rounds, start=1) for row in ids.tolist()}
        rows = pd.DataFrame(records, index=sorted(rounds))
        rows = rows.rename(columns={"round": "text_round"}).assign(round=pd.Series(rounds))
        return self._indexed(rows, "train")

    @cached_property
    def curve(self) -> pd.DataFrame:
        return tables.metrics_frame(self._file("curve")).set_index("round")

    @cached_property
    def trajectories(self) -> pd.DataFrame:
        return self._indexed(tables.trajectories_frame(self._file("trajectories")), "train")

    @cached_property
    def clients(self) -> pd.DataFrame:
        return tables.metrics_frame(self._file("clients"), text_columns=("client", "rejected"))

    @cached_property
    def metrics(self) -> pd.Series:
        return pd.Series(_read_json(self._file("metrics")), dtype=float)

    @cached_property
    def history(self) -> pd.DataFrame:
        return tables.logged_scalars(self._file("history").parent)

    def top_rows(self, query: Hashable | pd.Series, count: int = 10, *, lowest: bool = False) -> pd.DataFrame:
        """Return the training rows with the highest influence ``score`` for a query, which did most to lower its loss.

        Args:
            query: The query, as it is named in the index of ``queries``, or a line of that table.
            count: The number of rows. If the matrix of scores was too large to save, at most influence.top_k are known.
            lowest: Return the rows with the lowest scores, which did most to raise the query's loss.
        """
        require_positive("count", count)
        folder = self._file("queries").parent
        scores = tables.query_scores(folder / influence_files.SCORES_FILE, self._query_id(query))
        if count > len(scores) // 2 and len(scores) < len(influence_files.read_scored_ids(folder) or ()):
            raise InputError(
                f"count is {count}, and only each query's {len(scores) // 2} highest and lowest scores were saved. "
                "Ask for no more, or score the rows again with a higher influence.top_k."
            )
        scores = scores.sort_values(ascending=lowest, kind="stable").head(count)
        rows = self._rows_by_id.reindex(scores.index).rename(columns={"score": "text_score"})
        return self._indexed(pd.concat([scores.rename("score"), rows], axis=1), "train")

    def repaired(
        self,
        data: pd.DataFrame | None = None,
        *,
        review: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        deduplicate: bool = False,
    ) -> pd.DataFrame:
        """Return a copy of the training data with the changes that the command ``repair`` makes, and with its index.

        Args:
            data: The frame that the run trained on, or from which a data set of your own was made. It is not needed
                if the run read files, or if a callback's ``results`` know the frame.
            review: One or more files of decisions that were saved from the audit's report.
            deduplicate: Also drop the rows that repeat others, or that leak into the validation or test rows.
        """
        self._file("rows")
        flags = read_flags(str(self.folder))  # The user may have edited the table since it was last read.
        frame = self._data if data is None else data
        if frame is not None:
            table = read_same_rows(frame, flags)
        elif (flags.manifest.get("source") or {}).get("train"):
            _, table = find_training_data(flags, str(self.folder), None, "the argument data")
            frame = pd.DataFrame(map(table.in_original_form, table.records()))
        else:
            raise InputError(
                "The run read no file, so its rows are not saved. Give their frame, as in repaired(frame)."
            )
        return repair_frame(frame, table, flags, list(map(os.fspath, source_items(review))), deduplicate)

    def __repr__(self) -> str:
        return f"<Run in {self.folder}, with {', '.join(filter(self._has, _FILES)) or 'no results'}>"

    def _repr_html_(self) -> str:
        parts = [f"<p>{escape(repr(self)[1:-1])}.</p>"]
        if self._has("rows"):
            flagged = counted(int(self.rows["flagged"].sum()), "row")
            ranking = "suspicion" if "suspicion" in self.rows else "harm"
            shown = self.rows.sort_values(ranking, ascending=False, kind="stable").head(_SHOWN_ROWS)
            shown = shown.drop(columns=_PLACE_COLUMNS, errors="ignore").dropna(axis=1, how="all")
            parts += [
                f"<p>Flagged: {flagged} of {len(self.rows):,}. These have the highest {ranking}:</p>",
                _html(shown),
            ]
        if self._has("curve"):
            parts.append(_html(self.curve))
        elif self._has("metrics"):
            parts.append(_html(self.metrics.to_frame("value")))
        return "\n".join(parts)

    @cached_property
    def _rows_by_id(self) -> pd.DataFrame:
        self._file("rows")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*flags rows by another rule", InputWarning)  # `repaired` says so.
            flags = read_flags(str(self.folder))
        rows = tables.rows_frame(flags.table)
        scored = self.folder / "influence/rows.csv"
        if flags.audit is not None and scored.is_file():
            scores = tables.rows_frame(influence_table(scored))
            rows = rows.join(scores[scores.columns.difference(rows.columns, sort=False)])
        return _in_reading_order(rows.assign(flagged=rows.index.isin(flags.ids)))

    def _query_id(self, query: Hashable | pd.Series) -> int:
        if isinstance(query, pd.Series):
            return int(query["row"])
        ids = [row for name, row in self.queries["row"].items() if name == query]
        if len(ids) != 1:
            raise InputError(
                f"query is {query!r}, which names {len(ids)} of the queries, {listing(map(repr, self.queries.index))}. "
                "Name exactly one, or give its line, as in queries.iloc[0]."
            )
        return int(ids[0])

    def _indexed(self, rows: pd.DataFrame, role: str) -> pd.DataFrame:
        """Return a table that is indexed by ids with the index of the frame in this role, if there was one."""
        index = self._index(role)
        train = index if role == "train" else self._index("train")
        if "duplicate_of" in rows and train is not None:
            names = [None if pd.isna(row) else train[row] for row in rows["duplicate_of"]]
            rows = rows.assign(duplicate_of=pd.Series(names, rows.index, dtype=object))
        ids = np.asarray(rows.index, dtype=np.int64)
        return rows.set_axis(pd.Index(ids) if index is None else index.take(ids))

    def _index(self, role: str) -> pd.Index | None:
        if role == "train" and self._data is not None:
            return self._data.index
        saved = (read_index(self.folder / name, role) for name in (audit_files.FOLDER, "influence", "selection"))
        return next((index for index in saved if index is not None), None)

    def _paths(self, table: str) -> list[Path]:
        return [path for pattern in _FILES[table] for path in self.folder.glob(pattern)]

    def _has(self, table: str) -> bool:
        return bool(self._paths(table))

    def _file(self, table: str) -> Path:
        """Return the file of a table, or raise ``InputError`` if the run has none."""
        if not self._has(table):
            raise InputError(
                f"The run in {self.folder} has no {table}, since it has no {' or '.join(_FILES[table])}. "
                f"It has {', '.join(filter(self._has, _FILES)) or 'no results'}."
            )
        return self._paths(table)[0]


def load_run(folder: str | os.PathLike[str], data: pd.DataFrame | None = None) -> Run:
    """Open the results of a run, as DataFrames. No model is loaded.

    Args:
        folder: The run's folder, such as lightning_logs/version_0.
        data: The frame that the run trained on, or from which a data set of your own was made, in the same order. The
            tables of rows get its index, and ``repaired`` repairs it.
    """
    path = Path(folder).expanduser()
    run = Run(path, data)
    if not any(map(run._has, _FILES)):
        runs = sorted(str(inner) for inner in path.glob("version_*"))
        fix = f"Name one of its runs: {listing(runs)}." if runs else "Give one such as lightning_logs/version_0."
        raise InputError(f"folder is {os.fspath(folder)!r}, which is not the folder of a run. {fix}")
    if data is not None:
        if not run._has("rows"):
            raise InputError(f"data is set, and {folder} has no audited or scored rows to match it to. Leave it out.")
        read_same_rows(data, read_flags(str(path)))
    return run


def _in_reading_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Put the texts first and the rows' places last. The columns of places that say nothing are left out."""
    if "file" in rows and rows["file"].isin(SPLIT_OF_OPTION).all():  # Rows from Python have their option as a file.
        rows = rows.drop(columns="file")
    texts = [name for name in _TEXT_COLUMNS if name in rows]
    places = [name for name in _PLACE_COLUMNS if name in rows]
    others = [name for name in rows if name not in texts and name not in places]
    return rows[[*texts, *others, *(name for name in places if rows[name].notna().any())]]


def _html(frame: pd.DataFrame) -> str:
    """Return a table in which each cell is plain text. The classes keep MathJax from reading prices as formulas."""
    return str(frame.to_html(na_rep="", float_format="{:.3g}".format, classes="tex2jax_ignore mathjax_ignore"))


def _read_json(path: Path) -> Any:
    with reporting_damage(path, "Copy it from the run again."):
        return json.loads(path.read_bytes())
