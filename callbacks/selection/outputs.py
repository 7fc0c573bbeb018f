"""What a selection leaves in the run's ``selection/``, in its loggers and on the terminal."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_lora.core.files import back_up_existing, write_csv
from lightning_lora.core.text import counted, one_line
from lightning_lora.datamodules.annotation.files import LabelFormat, write_rows_to_label
from lightning_lora.datamodules.annotation.pool import PoolRows, TextPoolRows
from lightning_lora.errors import InputError
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, is_dry_run, run_folder
from lightning_lora.runtime.tensorboard import log_image, tensorboard_writers
from lightning_lora.selection.files import FOLDER, Point, read_pool, save_pool
from lightning_lora.selection.plots import clusters_image, curve_image
from lightning_lora.selection.pool import Ids, Pool
from lightning_lora.selection.s2l import Clusters

LABELS, CHECKPOINT = "labels.jsonl", "round.ckpt"

_MOST_SOURCES = 100


class SelectionRecord:
    """All ranks must make the same calls. The first alone writes."""

    def __init__(self, trainer: Trainer, rows: PoolRows, pool: Pool, notes: Mapping[str, Any]) -> None:
        self._trainer, self._rows, self._pool, self._notes = trainer, rows, pool, notes
        self.folder = Path() if is_dry_run(trainer) else run_folder(trainer) / FOLDER
        self._writes, self._points_drawn = trainer.is_global_zero and not is_dry_run(trainer), 0

    def prepare_folder(self, is_resumed: bool) -> None:
        """A resumed run goes on in a folder that is not ahead of it. Anything else there is set aside."""
        is_own = False
        with suppress(InputError):
            theirs, ours = ([ids.tolist() for ids in pool.rounds] for pool in (read_pool(self.folder), self._pool))
            is_own = is_resumed and theirs == ours[: len(theirs)]
        if not self._trainer.strategy.broadcast(is_own or is_dry_run(self._trainer)):
            back_up_on_rank_zero(self._trainer, self.folder)

    def save_pool(self) -> None:
        rows, pool = self._rows, self._pool
        if not self._writes:
            return
        if isinstance(rows, TextPoolRows) and rows.labels:
            write_rows_to_label(self.folder / LABELS, rows, sorted(rows.labels))
        sources = [self._sources(ids) for ids in pool.rounds]
        save_pool(self.folder, pool, rows.record, {**self._notes, "sources": sources})

    def note_weights(self, round_number: int) -> None:
        """Record which round the run's saved weights are from, since later rounds' rows did not shape them."""
        self._notes = {**self._notes, "weights_round": round_number}
        self.save_pool()

    def save_curve(self, curve: Sequence[Point]) -> None:
        if not self._writes:
            return
        write_csv(self.folder / "curve.csv", curve)
        if any(point.keys() - {"round", "labels"} for point in curve):
            log_image(self._trainer, self.folder / "curve.png", curve_image(curve, self._notes["strategy"]), len(curve))
        for number, point in list(enumerate(curve))[self._points_drawn :]:
            counts = list(self._sources(self._pool.labeled_in(number + 1)).items())[:_MOST_SOURCES]
            scalars = {f"selection/{name}": value for name, value in point.items() if name != "labels"}
            scalars |= {f"selection_sources/{one_line(source, 60)}": count for source, count in counts}
            for board in tensorboard_writers(self._trainer):
                for name, value in scalars.items():
                    board.add_scalar(name, value, int(point["labels"]))
        self._points_drawn = len(curve)
        for logger in self._trainer.loggers:
            logger.log_metrics({"selection/labels": curve[-1]["labels"]}, self._trainer.global_step)
            logger.save()

    def save_clusters(self, clusters: Sequence[Clusters], steps: Sequence[int]) -> None:
        if self._writes and clusters:
            log_image(
                self._trainer, self.folder / "clusters.png", clusters_image(clusters, steps), len(self._pool.rounds) + 1
            )

    def ask_for_labels(self, ids: Ids, form: LabelFormat, checkpoint: str | None) -> str:
        """Write the rows to label, and return what to tell the user."""
        path, rows = self.folder / f"to_label_{len(self._pool.rounds) + 1}.{form}", self._rows
        if not self._writes or not isinstance(rows, TextPoolRows):
            return ""
        back_up_existing(path)
        write_rows_to_label(path, rows, ids.tolist())
        how = f"fit again with ActiveLearning(..., labels={str(path)!r})"
        how += f" and ckpt_path={checkpoint!r}, in a new Trainer." if checkpoint else "."
        if command := getattr(self._trainer, "command", None):
            words = [command, "fit", "--config", str(self.folder.parent / "config.yaml")]
            words += [*(["--ckpt_path", checkpoint] if checkpoint else []), "--active_learning.labels", str(path)]
            how = f"go on with:\n\n  {shlex.join(words)}"
        return f"{counted(len(ids), 'row')} to label: {path}\nFill in the column {rows.answer_field}. Then {how}"

    def summary(self, curve: Sequence[Point]) -> str:
        names = [name for name in curve[-1] if name not in ("round", "labels")][:5]
        widths = {name: max(10, len(name)) + 2 for name in names}
        lines = ["Round    Labels" + "".join(f"{name:>{width}}" for name, width in widths.items())]
        for point in curve:
            cells = (f"{point.get(name, math.nan):>{width}.4g}" for name, width in widths.items())
            lines.append(f"{point['round']:>5}{point['labels']:>10,}{''.join(cells)}")
        used = f"Trained on {int(curve[-1]['labels']):,} of {counted(len(self._pool.rows), 'row')}"
        strategy = self._notes["strategy"]
        how = (
            f", by {strategy}"
            if len(curve) > 1 or strategy in ("s2l", "random")
            else f"; {strategy} chooses from round 2 on"
        )
        return "\n".join([*lines, "", f"{used}{how}. They and the curve are in {self.folder}"])

    def _sources(self, ids: Ids) -> dict[str, int]:
        return dict(Counter(filter(None, map(self._rows.source, ids.tolist()))).most_common())
