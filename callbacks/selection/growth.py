"""Growing the labelled part of the pool: by a strategy's choice, or by asking annotators.

The *pool* is the set of all training rows, and each *round* trains on the rows that have been chosen from it so far.
*Annotators* are the people who label the chosen rows if those have no labels yet.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from numpy.random import default_rng

from lightning_lora.callbacks.selection.labels import LabelState
from lightning_lora.callbacks.selection.options import RoundOptions
from lightning_lora.callbacks.selection.outputs import CHECKPOINT, SelectionOutputs
from lightning_lora.callbacks.selection.selectors import SelectionRequest, Selector
from lightning_lora.core.rows import DATA_SAMPLE, Rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.annotation.files import LabelFormat
from lightning_lora.datamodules.annotation.pool import make_pool_rows
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.runtime.run_folder import is_dry_run
from lightning_lora.selection.budget import LabelBudget
from lightning_lora.selection.pool import Ids


class GrowingPool:
    """The pool of one ``fit``, to which each round adds rows. All ranks must make the same calls.

    Attributes:
        labels: The rows, and which of them each round has chosen.
        seed: The seed from which each round's random choices are derived.
        outputs: Writes the run's ``selection/`` folder.
        label_request: The instructions for the user, once annotators have been asked for labels.
    """

    def __init__(
        self, trainer: Trainer, labels: LabelState, selector: Selector, budget: LabelBudget, seed: int
    ) -> None:
        self.labels = labels
        self.seed = seed
        metadata = {
            "strategy": selector.name,
            "seed": seed,
            "checkpoint": CHECKPOINT,
            DATA_SAMPLE: labels.rows.answered.content_sample,
        }
        self.outputs = SelectionOutputs(trainer, labels.rows, labels.pool, metadata)
        self.label_request = ""
        self._trainer = trainer
        self._selector = selector
        self._budget = budget
        self._cached_rows = lru_cache(maxsize=2)(labels.training_rows)

    @property
    def rounds(self) -> int:
        """The number of rounds whose rows have been chosen."""
        return len(self.labels.pool.rounds)

    def training_rows(self, number: int) -> Rows:
        """Return the rows that round ``number``, counted from 1, trains on.

        If that round's rows are not chosen yet, the rows of the latest chosen round are returned.
        """
        return self._cached_rows(min(number, self.rounds))

    def start(self, *, is_resumed: bool, has_given_rows: bool, finished_rounds: int) -> None:
        """Give the round that is about to be trained its rows, where that is possible without a trained model.

        Args:
            is_resumed: Whether the run continues from a checkpoint.
            has_given_rows: Whether the rows come from a checkpoint, an earlier run's pool or a file of labels.
            finished_rounds: The number of rounds that have been trained.
        """
        labels = self.labels
        count = 0 if has_given_rows else self._next_count()
        self.outputs.prepare_folder(is_resumed)
        if count and not labels.rows.is_annotated:
            labels.pool.add(self._choose(count))
        elif not count and len(labels.prelabeled) and self.rounds == finished_rounds:
            # No rows have to be chosen, so the next round consists of the rows that already have labels.
            labels.pool.add(labels.prelabeled)
        self.outputs.save_pool()

    def add_round(self, label_format: LabelFormat, checkpoint: str | None) -> bool:
        """Choose the next round's rows, and return whether training can go on with them.

        Training cannot go on if no row is left, or if annotators have to label the rows first. In that case they
        get a file in ``label_format``, and the user is told to resume from ``checkpoint``, if there is one.
        """
        count = self._next_count()
        if not count:
            rank_zero_info("No row is left in the pool, or in active_learning.budget.")
            return False
        chosen = self._choose(count)
        if self.labels.rows.is_annotated:
            self.label_request = self.outputs.request_labels(chosen, label_format, checkpoint)
            return False
        self.labels.pool.add(chosen)
        self.outputs.save_pool()
        return True

    def _next_count(self) -> int:
        return self._budget.next_count(self.labels.pool, len(self.labels.prelabeled))

    def _choose(self, count: int) -> Ids:
        """Return the ids that the strategy chooses on rank 0, on every rank."""
        labels = self.labels
        request = SelectionRequest(
            trainer=self._trainer,
            rows=labels.rows,
            pool=labels.pool,
            candidates=labels.candidates,
            count=count,
            random=default_rng([self.seed, self.rounds]),
            outputs=self.outputs,
        )
        choice = request.candidates if count == len(request.candidates) else self._selector.select(request)
        subject = f"The strategy {self._selector.name}"
        ids: Ids = self._trainer.strategy.broadcast(labels.pool.check_choice(choice, subject))
        if not 0 < len(ids) <= count:
            fix = "Return that many" if len(ids) else "If no score was finite, lower model.learning_rate"
            raise InputError(f"{subject} gave {counted(len(ids), 'row')}, where {count} were asked. {fix}.")
        if len(ids) < count:
            warn(f"{subject} gave {len(ids):,} of {count:,} rows. The others may have no finite score.")
        return ids


def open_pool(
    trainer: Trainer,
    data: RowDataModule,
    *,
    options: RoundOptions,
    selector: Selector,
    budget: LabelBudget,
    saved: Mapping[str, Any] | None,
) -> GrowingPool:
    """Make the pool of a ``fit``, and give its first round the rows that the user named or the strategy chooses.

    ``saved`` is the callback's state in the checkpoint that is being resumed, if there is one.
    """
    labels = LabelState(make_pool_rows(data, options.annotate))
    if selector.needs_labels and labels.rows.is_annotated:
        raise InputError(
            f"active_learning.strategy is {selector.name!r}, which reads the candidates' labels, and some rows "
            "have none. Choose another; or set active_learning.annotate to false, which leaves those rows out."
        )
    seed = data.seed if options.seed is None else options.seed
    if saved is not None:
        seed = saved["seed"]
        labels.load_state_dict(saved)
    elif options.pool is not None:
        labels.load_pool(options.pool)
    if options.labels is not None:
        labels.load_labels(options.labels)
    selector.prepare(labels.rows)

    has_given_rows = bool(saved or options.pool or options.labels)
    if not has_given_rows and not labels.rows.is_annotated and not is_dry_run(trainer):
        budget.require_reachable(len(labels.pool.rows), options.rounds)
    pool = GrowingPool(trainer, labels, selector, budget, seed)
    finished_rounds = 0 if saved is None else len(saved["curve"])  # The curve has a point for each finished round.
    pool.start(is_resumed=saved is not None, has_given_rows=has_given_rows, finished_rounds=finished_rounds)
    return pool
