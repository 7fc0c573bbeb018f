"""The pool together with its rows, and the labels that come from a checkpoint, an earlier run or annotators.

The *pool* is the set of all training rows, and each *round* trains on the rows that have been chosen from it so far. A
pool is *annotated* if some of its rows lack labels, which people (the *annotators*) supply once the rows are chosen.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks.selection.options import RoundOptions
from lightning_lora.callbacks.selection.outputs import LABELS
from lightning_lora.core.rows import DATA_SAMPLE, Rows, is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.annotation.files import LABELS_OPTION, read_labels
from lightning_lora.datamodules.annotation.pool import PoolRows, TextPoolRows, make_pool_rows
from lightning_lora.datamodules.batching.samplers import FunctionSampler
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.selection.files import pool_folder, read_pool, read_pool_manifest
from lightning_lora.selection.pool import Ids, Pool


class LabelState:
    """Which rows of the pool have labels, and which of those a round has chosen.

    Attributes:
        rows: The content of the pool's rows.
        pool: The ids that each round has chosen.
    """

    def __init__(self, rows: PoolRows) -> None:
        self.rows = rows
        self.pool = Pool(rows.ids, rows.answered.input_fingerprint)
        if isinstance(rows, TextPoolRows) and not rows.is_annotated:
            # The datamodule did not report the rows that lack a label, since annotators might have been asked for them.
            rows.answered.warn_about_missing_answers()

    @property
    def prelabeled(self) -> Ids:
        """The rows that have a label and are in no round yet. Only a pool that annotators label has any."""
        if not (isinstance(self.rows, TextPoolRows) and self.rows.is_annotated):
            return self.pool.rows[:0]
        with_label = np.array([*self.rows.answered.ids, *self.rows.labels], np.int64)
        return np.intersect1d(self.pool.unlabeled, with_label)

    @property
    def candidates(self) -> Ids:
        """The rows that a strategy may choose."""
        return np.setdiff1d(self.pool.unlabeled, self.prelabeled)

    def training_rows(self, rounds: int) -> Rows:
        """Return the rows that the first ``rounds`` rounds chose, with their labels."""
        return self.rows.labeled(self.pool.labeled_in(rounds).tolist())

    def load_pool(self, path: str) -> None:
        """Take over the labelled rows of an earlier run, as this run's first round."""
        saved = read_pool(path)
        subject = f"active_learning.pool is {path!r}, which"
        self._require_same_rows(saved.fingerprint, read_pool_manifest(path).get(DATA_SAMPLE), subject)
        labels_file = pool_folder(path) / LABELS
        if labels_file.is_file() and isinstance(self.rows, TextPoolRows):
            read_labels(str(labels_file), self.rows)
        if self.rows.is_annotated:  # The earlier run's rows have labels now, so `prelabeled` returns them.
            return
        missing = np.setdiff1d(saved.labeled, self.pool.rows)
        if len(missing):
            warn(
                f"Left out {counted(len(missing), 'row')} of {path}, dropped or held out here: row {listing(missing)}."
            )
        usable = np.setdiff1d(saved.labeled, missing)
        if not len(usable):
            raise InputError(f"{subject} has no labelled row to use. Unset it.")
        self.pool.add(usable)

    def load_labels(self, path: str) -> None:
        """Read a file that annotators have filled in."""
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
            warn(f"{path}: left {counted(blank, 'row')} with no label in the pool, to be asked for again.")

    def state_dict(self) -> dict[str, Any]:
        """Return the chosen ids and the annotators' labels, for a checkpoint."""
        return {
            "fingerprint": self.pool.fingerprint,
            DATA_SAMPLE: self.rows.answered.content_sample,
            "chosen": [torch.from_numpy(ids) for ids in self.pool.rounds],
            "labels": dict(self.rows.labels) if isinstance(self.rows, TextPoolRows) else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a checkpoint's rounds and labels, after checking that they are of these rows."""
        self._require_same_rows(state["fingerprint"], state.get(DATA_SAMPLE), "The checkpoint")
        if isinstance(self.rows, TextPoolRows):
            for row, label in state["labels"].items():
                self.rows.add_label(row, label)
        for chosen in state["chosen"]:
            missing = np.setdiff1d(chosen, self.pool.rows)
            if len(missing):
                raise InputError(
                    f"The checkpoint was trained on row {listing(missing)}, which is now dropped or held out. Give the "
                    "data options of its run."
                )
            self.pool.add(chosen)

    def _require_same_rows(self, fingerprint: str, sample: str | None, subject: str) -> None:
        if fingerprint != self.pool.fingerprint or not is_same_content(sample, self.rows.answered.content_sample):
            raise InputError(
                f"{subject} is from other training rows, so its ids may point elsewhere. Give data.train as it was; "
                f"new labels go into {LABELS_OPTION}, and not into the pool's own file."
            )


def serve_trained_rows(
    trainer: Trainer, cleanup: ExitStack, options: RoundOptions, final_state: Mapping[str, Any]
) -> None:
    """Outside ``fit``, restrict the training rows to those that the weights have seen, until ``cleanup`` is closed.

    These are the rows of the callback's own last run if ``final_state`` is not empty, and otherwise the rows of the run
    that ``options.pool`` names. They are looked up only on demand, because only influence scoring needs them.
    """
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, RowDataModule) or not (final_state or options.pool):
        return

    @cache
    def trained_rows() -> Rows:
        rows = make_pool_rows(data, options.annotate)
        if final_state:
            return _rows_of_finished_run(rows, final_state)
        return _rows_of_saved_pool(rows, options.pool or "")

    cleanup.enter_context(data.use_sampler(FunctionSampler(lambda _: trained_rows())))


def _rows_of_finished_run(rows: PoolRows, state: Mapping[str, Any]) -> Rows:
    """Return the rows on which a run's final weights were trained, given the callback's state after that run."""
    labels = LabelState(rows)
    labels.load_state_dict(state)
    # `weights_round` is the round whose weights the run ended on, which need not be the last if an earlier one was
    # better. It is None until training ends. `begun` is the number of the round that started last.
    return labels.training_rows(state["weights_round"] or state["begun"])


def _rows_of_saved_pool(rows: PoolRows, path: str) -> Rows:
    """Return the rows on which a run's saved weights were trained, given that run's folder."""
    labels = LabelState(rows)
    labels.load_pool(path)
    ids = np.concatenate([labels.pool.labeled, labels.prelabeled])
    weights_round = read_pool_manifest(path).get("weights_round")
    if weights_round is not None:
        ids = np.intersect1d(ids, read_pool(path).labeled_in(weights_round))
    return rows.labeled(ids.tolist())
