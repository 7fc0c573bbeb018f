"""What active learning writes to the run's ``selection/`` folder, to its loggers and to the terminal.

The *pool* is the set of all training rows. The learning *curve* has each round's validation metrics against its number
of labelled rows. A row's *source* is the data set or group that it came from.
"""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.results import trainer_frames
from lightning_lora.core.files import back_up_existing, write_csv
from lightning_lora.core.text import counted, one_line
from lightning_lora.datamodules.annotation.files import LabelFormat, write_rows_to_label
from lightning_lora.datamodules.annotation.pool import PoolRows, TextPoolRows
from lightning_lora.errors import InputError
from lightning_lora.results.indexes import save_indexes
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, is_dry_run, run_folder, saved_config
from lightning_lora.runtime.tensorboard import log_image, log_scalars
from lightning_lora.selection.files import FOLDER, read_pool, save_pool
from lightning_lora.selection.plots import clusters_image, curve_image
from lightning_lora.selection.pool import Ids, Pool
from lightning_lora.selection.round_state import CurvePoint, metric_names
from lightning_lora.selection.s2l import Clusters

LABELS = "labels.jsonl"
CHECKPOINT = "round.ckpt"

_MAX_SOURCE_CURVES = 100
_MAX_METRICS_IN_SUMMARY = 5


class SelectionOutputs:
    """Writes a run's pool, curve and plots. All ranks must make the same calls, and only rank 0 writes.

    Args:
        trainer: The Trainer whose folder and loggers are written to.
        rows: The content of the pool's rows.
        pool: The ids that each round has chosen. It is read again at each call.
        metadata: Entries for the pool's manifest, which include the ``strategy``.
    """

    def __init__(self, trainer: Trainer, rows: PoolRows, pool: Pool, metadata: Mapping[str, Any]) -> None:
        # A dry run writes nothing, so it gets a placeholder and creates no folder.
        self.folder = Path() if is_dry_run(trainer) else run_folder(trainer) / FOLDER
        self._trainer = trainer
        self._rows = rows
        self._pool = pool
        self._metadata = dict(metadata)
        self._is_writer = trainer.is_global_zero and not is_dry_run(trainer)
        self._logged_points = 0

    def prepare_folder(self, is_resumed: bool) -> None:
        """Back up an existing ``selection/``, unless it holds the earlier rounds of the run that is being resumed."""
        can_stay = is_dry_run(self._trainer) or (is_resumed and self._holds_earlier_rounds())
        if not self._trainer.strategy.broadcast(can_stay):
            back_up_on_rank_zero(self._trainer, self.folder)

    def save_pool(self) -> None:
        """Write the pool, and any labels that annotators have given."""
        if not self._is_writer:
            return
        if isinstance(self._rows, TextPoolRows) and self._rows.labels:
            write_rows_to_label(self.folder / LABELS, self._rows, sorted(self._rows.labels))
        sources = [self._source_counts(ids) for ids in self._pool.rounds]
        save_indexes(self.folder, trainer_frames(self._trainer))
        save_pool(self.folder, self._pool, self._rows.record, {**self._metadata, "sources": sources})

    def save_weights_round(self, number: int) -> None:
        """Record which round the run's saved weights are from, since the rows of later rounds did not shape them."""
        self._metadata["weights_round"] = number
        self.save_pool()

    def save_curve(self, curve: list[CurvePoint]) -> None:
        """Write the learning curve as a table and a plot, and log its new points.

        In TensorBoard, a point's step is its number of labelled rows.
        """
        if not self._is_writer:
            return
        write_csv(self.folder / "curve.csv", curve)
        if metric_names(curve):
            image = curve_image(curve, self._metadata["strategy"])
            log_image(self._trainer, self.folder / "curve.png", image, step=len(curve))
        for index in range(self._logged_points, len(curve)):
            self._log_point(curve[index], rounds=index + 1)
        self._logged_points = len(curve)
        for logger in self._trainer.loggers:
            logger.log_metrics({"selection/labels": curve[-1]["labels"]}, self._trainer.global_step)
            logger.save()

    def save_clusters(self, clusters: Sequence[Clusters], steps: Sequence[int]) -> None:
        """Plot the clusters from which the strategy ``s2l`` has chosen the next round."""
        if self._is_writer and clusters:
            image = clusters_image(clusters, steps)
            log_image(self._trainer, self.folder / "clusters.png", image, step=len(self._pool.rounds) + 1)

    def request_labels(self, ids: Ids, label_format: LabelFormat, checkpoint: str | None) -> str:
        """Write a file of rows for annotators, and return instructions that tell the user how to go on."""
        if not self._is_writer or not isinstance(self._rows, TextPoolRows):
            return ""
        path = self.folder / f"to_label_{len(self._pool.rounds) + 1}.{label_format}"
        back_up_existing(path)
        write_rows_to_label(path, self._rows, ids.tolist())
        return (
            f"{counted(len(ids), 'row')} to label: {path}\n"
            f"Fill in the column {self._rows.answer_field}. Then {self._how_to_resume(path, checkpoint)}"
        )

    def summary(self, curve: list[CurvePoint], chooses_first_round: bool) -> str:
        """Return the learning curve as a table for the terminal, with a sentence on where the results are."""
        names = metric_names(curve[-1:])[:_MAX_METRICS_IN_SUMMARY]
        widths = {name: max(10, len(name)) + 2 for name in names}
        lines = ["Round    Labels" + "".join(f"{name:>{width}}" for name, width in widths.items())]
        for point in curve:
            cells = [f"{point.get(name, math.nan):>{width}.4g}" for name, width in widths.items()]
            lines.append(f"{point['round']:>5}{point['labels']:>10,}{''.join(cells)}")

        strategy = self._metadata["strategy"]
        sentence = f"Trained on {int(curve[-1]['labels']):,} of {counted(len(self._pool.rows), 'row')}"
        if len(curve) > 1 or chooses_first_round:
            sentence += f", chosen by {strategy}."
        else:
            sentence += f"; {strategy} chooses from round 2 on."
        return "\n".join([*lines, "", f"{sentence} The rows and the curve are in {self.folder}"])

    def _holds_earlier_rounds(self) -> bool:
        try:
            saved = [ids.tolist() for ids in read_pool(self.folder).rounds]
        except InputError:
            return False
        return saved == [ids.tolist() for ids in self._pool.rounds[: len(saved)]]

    def _log_point(self, point: CurvePoint, rounds: int) -> None:
        scalars = {f"selection/{name}": value for name, value in point.items() if name != "labels"}
        source_counts = self._source_counts(self._pool.labeled_in(rounds))
        for source, count in list(source_counts.items())[:_MAX_SOURCE_CURVES]:
            scalars[f"selection_sources/{one_line(source, 60)}"] = count
        log_scalars(self._trainer, scalars, step=int(point["labels"]))

    def _how_to_resume(self, labels: Path, checkpoint: str | None) -> str:
        config = saved_config(self._trainer)
        if config is None:
            ending = f" and ckpt_path={checkpoint!r}, in a new Trainer." if checkpoint else "."
            return f"fit again with ActiveLearning(..., labels={str(labels)!r}){ending}"
        command = ["lightning-lora", "fit", "--config", str(config)]
        if checkpoint:
            command += ["--ckpt_path", checkpoint]
        command += ["--active_learning.labels", str(labels)]
        return f"go on with:\n\n  {shlex.join(command)}"

    def _source_counts(self, ids: Ids) -> dict[str, int]:
        """Count the rows of each source, from the commonest source down."""
        sources = (self._rows.source(row) for row in ids.tolist())
        return dict(Counter(source for source in sources if source).most_common())
