"""Turning the files of a run into DataFrames."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from lightning_lora.core.files import original_text
from lightning_lora.core.manifest import reporting_damage
from lightning_lora.errors import InputError
from lightning_lora.results.row_table import RowTable

_WHOLE_NUMBERS = {"row", "line", "targets", "duplicate_of"}
_NUMBERS = {"suspicion", "harm", "cosine_harm", "self_influence", "loss", "base_loss"}
_REPAIR = "Copy it from the run again."


def rows_frame(table: RowTable) -> pd.DataFrame:
    """Return a ``rows.csv``, which a spreadsheet may have saved again, indexed by the rows' ids."""
    cells = pd.DataFrame({name: table.cells(name) for name in table.columns}, dtype=str)
    return _with_types(cells.assign(row=cells.index.astype(str))).sort_index()


def texts_frame(path: Path) -> pd.DataFrame:
    """Return a CSV file that lists queries or other rows with their texts. A text such as 007 or NA stays as it is."""
    return _with_types(_read_cells(path))


def metrics_frame(path: Path, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Return a CSV file whose columns are numbers, except for the ``text_columns``."""
    cells = _read_cells(path)
    cells = cells.mask(cells == "")
    numbers = cells.columns.difference(list(text_columns))
    return cells.assign(**{name: pd.to_numeric(cells[name], errors="coerce") for name in numbers})


def query_scores(path: Path, query: int) -> pd.Series:
    """Return the saved scores for the query with this id, indexed by the training rows' ids."""
    try:
        with safe_open(path, "numpy") as file:
            ids = file.get_tensor("train_rows")
            position = file.get_tensor("query_rows").tolist().index(query)
            line = {name: file.get_slice(name)[position] for name in file.keys() if not name.endswith("_rows")}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged. {_REPAIR}") from error
    if "indices" not in line:
        return pd.Series(line["scores"], ids)
    # The matrix was too large to save, so the file has only each query's highest and lowest scores.
    positions = np.concatenate([line["indices"], line["lowest_indices"]])
    scores = pd.Series(np.concatenate([line["scores"], line["lowest_scores"]]), ids[positions])
    return scores[~scores.index.duplicated()]


def trajectories_frame(path: Path) -> pd.DataFrame:
    """Return each row's loss at each recorded update, indexed by the rows' ids."""
    with safe_open(path, "numpy") as file:
        steps = pd.Index(file.get_tensor("steps"), name="step")
        return pd.DataFrame(file.get_tensor("losses"), file.get_tensor("rows"), steps)


def logged_scalars(folder: Path) -> pd.DataFrame:
    """Return the scalars in a folder's TensorBoard files, with a line for each step and a column for each name."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # This import is slow.

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()  # 0 keeps every point.
    names = [name for name in events.Tags()["scalars"] if name != "hp_metric"]
    curves = {name: {event.step: event.value for event in events.Scalars(name)} for name in names}
    return pd.DataFrame(curves).sort_index().rename_axis("step")


def _read_cells(path: Path) -> pd.DataFrame:
    with reporting_damage(path, _REPAIR):
        return pd.read_csv(path, dtype=str, keep_default_na=False).map(original_text)


def _with_types(cells: pd.DataFrame) -> pd.DataFrame:
    """Turn the columns of numbers into numbers, and blank cells into missing values."""
    frame = cells.mask(cells == "")
    for name in cells.columns.intersection([*_WHOLE_NUMBERS, *_NUMBERS]):
        numbers = pd.to_numeric(cells[name].str.replace(",", "."), errors="coerce")  # A spreadsheet may save commas.
        frame[name] = numbers.round().astype("Int64") if name in _WHOLE_NUMBERS else numbers.astype(float)
    return frame
