"""Keeping the index of each DataFrame that a run has read, so that its results lead back to that frame's rows."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_lora.core.files import atomic_path
from lightning_lora.core.manifest import reporting_damage


def save_indexes(folder: Path, frames: Mapping[str, pd.DataFrame]) -> None:
    """Write each frame's index into a result's folder, unless it only numbers the rows from 0.

    Args:
        folder: The result's folder.
        frames: The frames by their role, which is the name of a split or ``queries``.
    """
    for role, frame in frames.items():
        index = frame.index
        if index.name is None and index.equals(pd.RangeIndex(len(index))):
            continue
        with atomic_path(_path(folder, role)) as temporary:
            try:
                _write(index, temporary)
            except (pa.ArrowException, OverflowError):
                # A column of Parquet has one type, and an index may mix several.
                _write(pd.Index(list(map(str, index)), name=index.name), temporary)


def read_index(folder: Path, role: str) -> pd.Index | None:
    """Return the index that :func:`save_indexes` wrote for a role, if it wrote one."""
    path = _path(folder, role)
    if not path.is_file():
        return None
    with reporting_damage(path, "Delete it, and the rows are named by their positions."):
        index = pd.read_parquet(path).index
    if isinstance(index[0], np.ndarray):  # Parquet gives a tuple back as an array, which cannot name a row.
        return pd.Index(map(tuple, index), name=index.name, tupleize_cols=False)
    return index


def _write(index: pd.Index, path: Path) -> None:
    pd.DataFrame({"row": range(len(index))}, index=index).to_parquet(path, index=True)


def _path(folder: Path, role: str) -> Path:
    return folder / f"{role}_index.parquet"
