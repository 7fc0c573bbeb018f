"""Where a pool's labelled rows come from, other than a strategy: a checkpoint, a saved pool, or people."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks.selection.outputs import LABELS
from lightning_lora.core.rows import DATA_SAMPLE, is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.annotation.files import LABELS_OPTION, read_labels
from lightning_lora.datamodules.annotation.pool import PoolRows, TextPoolRows
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.selection.files import pool_folder, pool_notes, read_pool
from lightning_lora.selection.pool import Ids, Pool


class LabelState:
    """A pool with its rows."""

    def __init__(self, rows: PoolRows, is_loud: bool) -> None:
        self.rows, self.pool, self._is_loud = rows, Pool(rows.ids, rows.answered.input_fingerprint), is_loud
        if isinstance(rows, TextPoolRows) and not rows.is_annotated and is_loud:
            rows.answered.warn_about_missing_answers()

    @property
    def unused(self) -> Ids:
        """In a pool that people label: the rows that have a label, and are in no round yet."""
        if not (isinstance(self.rows, TextPoolRows) and self.rows.is_annotated):
            return self.pool.rows[:0]
        return np.intersect1d(self.pool.unlabeled, np.array([*self.rows.answered.ids, *self.rows.labels], np.int64))

    @property
    def candidates(self) -> Ids:
        return np.setdiff1d(self.pool.unlabeled, self.unused)

    def take_pool(self, path: str) -> None:
        """An earlier run's labelled rows become the first round."""
        saved, labels = read_pool(path), pool_folder(path) / LABELS
        subject = f"active_learning.pool is {path!r}, which"
        self._require_same(saved.fingerprint, pool_notes(path).get(DATA_SAMPLE), subject)
        if labels.is_file() and isinstance(self.rows, TextPoolRows):
            read_labels(str(labels), self.rows)
        if self.rows.is_annotated:
            return
        if len(lost := np.setdiff1d(saved.labeled, self.pool.rows)):
            self._warn(
                f"Left out {counted(len(lost), 'row')} of {path}, dropped or held out here: row {listing(lost)}."
            )
        if not len(kept := np.setdiff1d(saved.labeled, lost)):
            raise InputError(f"active_learning.pool is {path!r}, which has no labelled row to use. Unset it.")
        self.pool.add(kept)

    def take_labels(self, path: str) -> None:
        if not (isinstance(self.rows, TextPoolRows) and self.rows.is_annotated):
            raise InputError(
                f"{LABELS_OPTION} is {path!r}, and the pool has its labels already. Unset it; or, if a few rows lack "
                "theirs, set active_learning.annotate to true."
            )
        new, filled, blank = read_labels(path, self.rows)
        if not filled:
            raise InputError(f"{path} has no label yet. Fill in its column {self.rows.answer_field}.")
        rank_zero_info(f"{path}: {counted(len(new), 'new label')}.")
        if new and blank:
            self._warn(f"{path}: left {counted(blank, 'row')} with no label in the pool, to be asked for again.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "fingerprint": self.pool.fingerprint,
            DATA_SAMPLE: self.rows.answered.content_sample,
            "chosen": list(map(torch.from_numpy, self.pool.rounds)),
            "labels": dict(getattr(self.rows, "labels", {})),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_same(state["fingerprint"], state.get(DATA_SAMPLE), "The checkpoint")
        if isinstance(self.rows, TextPoolRows):
            for row, label in state["labels"].items():
                self.rows.add_label(row, label)
        for chosen in state["chosen"]:
            if len(lost := np.setdiff1d(chosen, self.pool.rows)):
                raise InputError(
                    f"The checkpoint was trained on row {listing(lost)}, which is now dropped or held out. Give the "
                    "data options of its run."
                )
            self.pool.add(chosen)

    def _require_same(self, fingerprint: str, sample: str | None, subject: str) -> None:
        if fingerprint != self.pool.fingerprint or not is_same_content(sample, self.rows.answered.content_sample):
            raise InputError(
                f"{subject} is from other training rows, so its ids may point elsewhere. Give data.train as it was; "
                f"new labels go into {LABELS_OPTION}, and not into the pool's own file."
            )

    def _warn(self, message: str) -> None:
        if self._is_loud:
            warnings.warn(message, InputWarning, stacklevel=1)
