"""The base classes of the selection strategies.

A *strategy* chooses the rows that the next training (the next *round*) adds, and a *selector* is its implementation.
The *pool* is the set of all training rows, and the *candidates* are those of its rows that may still be chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.selection.outputs import SelectionOutputs
from lightning_lora.callbacks.selection.scoring import ModelScorer
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.errors import InputError
from lightning_lora.selection.budget import require_size
from lightning_lora.selection.candidates import Candidates
from lightning_lora.selection.pool import Ids, Pool

_DEFAULT_DROPOUT_PASSES = 10


@dataclass(frozen=True, kw_only=True)
class SelectorOptions:
    """The options that strategies read, as ``ActiveLearning`` describes them. ``None`` means that one is not set."""

    proxy: str | None = None
    proxy_options: Mapping[str, Any] | None = None
    proxy_epochs: int | None = None
    trajectories: str | None = None
    find_sources: bool | None = None
    clusters: int | None = None
    min_cluster_size: int | None = None
    targets: Any = None
    store: str | None = None
    gradient_values: int | None = None
    snapshots: int | None = None
    max_candidates: int | None = None
    dropout_passes: int | None = None
    tokens_per_batch: int | None = None
    loss_fn: LossFunction | None = None

    def __post_init__(self) -> None:
        counts = ("proxy_epochs", "clusters", "min_cluster_size", "gradient_values", "snapshots", "tokens_per_batch")
        for name in counts:
            require_positive(f"active_learning.{name}", getattr(self, name))
        require_size("active_learning.max_candidates", self.max_candidates)
        if self.dropout_passes is not None and self.dropout_passes < 2:
            raise InputError(f"active_learning.dropout_passes is {self.dropout_passes}; give 2 or more.")


@dataclass(frozen=True, kw_only=True)
class SelectionRequest:
    """What a selector is given when it has to choose a round's rows.

    Attributes:
        trainer: The Trainer, whose module has the weights of the round that has just ended.
        rows: The content of the pool's rows.
        pool: The ids that earlier rounds have chosen.
        candidates: The ids to choose from, in ascending order.
        count: The number of rows to choose, which is less than the number of candidates.
        random: A generator whose state depends only on the seed and the round.
        outputs: Writes to the run's ``selection/`` folder.
    """

    trainer: Trainer
    rows: PoolRows
    pool: Pool
    candidates: Ids
    count: int
    random: np.random.Generator
    outputs: SelectionOutputs

    def random_choice(self) -> Ids:
        """Return ``count`` candidates, drawn at random."""
        return self.random.choice(self.candidates, self.count, replace=False)


class Selector(ABC):
    """A strategy for choosing rows. ``ActiveLearning`` makes a new one for each ``fit``, and calls it on all ranks.

    Attributes:
        name: The name that messages and the run's files use.
        option_names: The fields of ``SelectorOptions`` that the strategy accepts. Setting any other is an error.
        needs_labels: Whether the strategy reads the candidates' labels. If so it can choose which rows to train on,
            but not which rows to have labelled.
        chooses_first_round: Whether the strategy also chooses the first round, when there is no trained model yet.
        trains_a_proxy: Whether the strategy trains another model, and saves its loss trajectories in the run.
        keeps_round_checkpoints: Whether a checkpoint of every round has to be kept, and not only of the last.
    """

    option_names: ClassVar[frozenset[str]] = frozenset({"max_candidates", "tokens_per_batch", "loss_fn"})
    needs_labels = False
    chooses_first_round = False
    trains_a_proxy = False
    keeps_round_checkpoints = False

    def __init__(self, name: str, options: SelectorOptions) -> None:
        self.name = name
        self.options = options

    @abstractmethod
    def select(self, request: SelectionRequest) -> Iterable[Any]:
        """Return the ids of the rows that the next round adds."""

    def prepare(self, rows: PoolRows) -> None:
        """Read whatever the strategy needs before the first round is chosen."""

    def check_model(self, trainer: Trainer, rows: PoolRows) -> None:
        """Raise ``InputError``, before any training, if the strategy cannot work with the Trainer's module."""

    def on_round_start(self) -> None:
        """Forget what was recorded about the previous round's training."""

    def on_optimizer_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        """Record whatever the strategy needs of an optimizer step that is about to be made."""

    def on_epoch_trained(self, trainer: Trainer, epochs_per_round: int) -> None:
        """Record whatever the strategy needs after the last batch of an epoch."""

    def state_dict(self) -> dict[str, Any]:
        """Return the entries that the strategy adds to the callback's state in a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the strategy from the callback's state, which another strategy may have saved."""

    def make_scorer(self, trainer: Trainer, rows: PoolRows, seed: int = 0) -> ModelScorer:
        """Return the object that runs the Trainer's module on the pool. ``seed`` is for passes with dropout."""
        runner = LightningRunner(trainer, self.options.loss_fn, "mean", self.options.tokens_per_batch)
        return ModelScorer(runner, rows, self.options.dropout_passes or _DEFAULT_DROPOUT_PASSES, seed)

    def make_candidates(self, request: SelectionRequest) -> tuple[Candidates, ModelScorer]:
        """Return the candidates, or a random sample of them if ``max_candidates`` is set, and their scorer."""
        ids = request.candidates
        sample_size = max(self.options.max_candidates or len(ids), request.count)
        if sample_size < len(ids):
            ids = np.sort(request.random.choice(ids, sample_size, replace=False))
        scorer = self.make_scorer(request.trainer, request.rows, seed=int(request.random.integers(2**32)))
        return Candidates(ids, request.pool.labeled, request.random, scorer, self.needs_labels), scorer


class ModelSelector(Selector):
    """A strategy that runs the trained model on the candidates. The first round has no model yet, and is random.

    A subclass implements :meth:`choose`.
    """

    @abstractmethod
    def choose(self, candidates: Candidates, count: int) -> Iterable[Any]:
        """Return the ids of ``count`` of the candidates."""

    def select(self, request: SelectionRequest) -> Iterable[Any]:
        if not request.pool.rounds:
            return request.random_choice()
        candidates, _ = self.make_candidates(request)
        with extra_pass(request.trainer.lightning_module):
            return self.choose(candidates, request.count)

    def check_model(self, trainer: Trainer, rows: PoolRows) -> None:
        with extra_pass(trainer.lightning_module):
            self.check_scorer(self.make_scorer(trainer, rows))

    def check_scorer(self, scorer: ModelScorer) -> None:
        """Raise ``InputError`` if the model lacks something that :meth:`choose` will ask of it."""
