"""Choosing a round's rows: how many, among which, and by what."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.callbacks.selection.labels import LabelState
from lightning_lora.callbacks.selection.less import LESSSelector
from lightning_lora.callbacks.selection.observing import ModelObserver
from lightning_lora.callbacks.selection.outputs import SelectionRecord
from lightning_lora.callbacks.selection.s2l import SmallToLarge
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.runtime.run_folder import is_dry_run
from lightning_lora.selection.candidates import Candidates
from lightning_lora.selection.pool import Ids
from lightning_lora.selection.strategies import Strategy

Size = int | float
"""A number of rows, or a share of the pool."""


def _rows(size: Size, pool: int) -> int:
    return size if isinstance(size, int) else max(1, round(size * pool))


@dataclass(frozen=True)
class Sizes:
    initial_size: Size | None
    query_size: Size
    budget: Size | None
    max_candidates: int | None

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is not None and not (size >= 1 if isinstance(size, int) else 0 < size <= 1):
                raise InputError(
                    f"active_learning.{name} is {size}; give a whole number of rows, or a share of the pool above 0 "
                    "and up to 1.0."
                )

    def require_reach(self, pool: int, rounds: int) -> None:
        most = _rows(self.initial_size or self.query_size, pool) + (rounds - 1) * _rows(self.query_size, pool)
        if self.budget is not None and most < min(pool, _rows(self.budget, pool)):
            raise InputError(
                f"active_learning.budget is {self.budget}, a cap, and the rounds come to only {counted(most, 'row')}. "
                "Raise active_learning.initial_size, query_size or rounds."
            )

    def next_count(self, labeling: LabelState) -> int:
        """How many rows the next round is to get."""
        pool, known, free = labeling.pool, len(labeling.unused), len(labeling.candidates)
        rows = partial(_rows, pool=len(pool.rows))
        wanted = rows(self.query_size) if pool.rounds or not known else 0
        if not pool.rounds and self.initial_size is not None:
            wanted = rows(self.initial_size) - known
            if wanted > free:
                raise InputError(
                    f"active_learning.initial_size is {self.initial_size}, and the pool has "
                    f"{counted(len(pool.rows), 'row')}. Lower it; 1.0 takes them all."
                )
        left = free if self.budget is None else rows(self.budget) - len(pool.labeled) - known
        return max(0, min(wanted, free, left))


@dataclass(frozen=True)
class Chooser:
    strategy: Strategy
    sizes: Sizes
    s2l: SmallToLarge
    targeting: LESSSelector
    dropout_passes: int
    tokens_per_batch: int | None
    loss_fn: LossFunction | None

    def __post_init__(self) -> None:
        require_positive("active_learning.tokens_per_batch", self.tokens_per_batch)
        if self.dropout_passes < 2:
            raise InputError(f"active_learning.dropout_passes is {self.dropout_passes}; give 2 or more.")

    def check(self, trainer: Trainer, labeling: LabelState) -> None:
        if self.strategy.choose is not None:
            with extra_pass(trainer.lightning_module):
                self._observer(trainer, labeling, 0).check(self.strategy)

    def choose(self, trainer: Trainer, labeling: LabelState, record: SelectionRecord, count: int, seed: int) -> Ids:
        """The first rank's choice, on every rank. With no trained model to ask, all strategies but S2L are random."""
        pool, ids, name = labeling.pool, labeling.candidates, self.strategy.name
        random = np.random.default_rng([seed, len(pool.rounds)])
        chosen: Iterable[Any]
        if count == len(ids):
            chosen = ids
        elif name == "s2l" and not is_dry_run(trainer):
            selection, steps = self.s2l.select(trainer, labeling.rows, ids, count, random, record.folder)
            record.save_clusters(selection.clusters, steps)
            chosen = selection.rows
        elif self.strategy.choose is None or not pool.rounds:
            chosen = random.choice(ids, count, replace=False)
        else:
            if (most := max(self.sizes.max_candidates or len(ids), count)) < len(ids):
                ids = np.sort(random.choice(ids, most, replace=False))
            observer = self._observer(trainer, labeling, int(random.integers(2**32)))
            with extra_pass(trainer.lightning_module):
                candidates = Candidates(ids, pool.labeled, random, observer, self.strategy.needs_labels)
                chosen = self.strategy.choose(candidates, count)
        found: Ids = trainer.strategy.broadcast(pool.checked(chosen, f"The strategy {name}"))
        if not 0 < len(found) <= count:
            fix = "Return that many" if len(found) else "If no score was finite, lower model.learning_rate"
            raise InputError(f"The strategy {name} gave {counted(len(found), 'row')}, where {count} were asked. {fix}.")
        if len(found) < count and trainer.is_global_zero:
            message = f"The strategy {name} gave {len(found):,} of {count:,} rows. The others may have no finite score."
            warnings.warn(message, InputWarning, stacklevel=1)
        return found

    def _observer(self, trainer: Trainer, labeling: LabelState, seed: int) -> ModelObserver:
        runner = LightningRunner(trainer, self.loss_fn, "mean", self.tokens_per_batch)
        return ModelObserver(runner, labeling.rows, self.targeting, self.dropout_passes, seed)
