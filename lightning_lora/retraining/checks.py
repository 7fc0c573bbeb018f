"""Comparing models that are trained on all rows, on repaired rows, and on rows with as many random changes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import Rows
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.formatting.example import error_in_row
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.retraining.changes import RowChanges, random_controls
from lightning_lora.retraining.training import NewRun, UnwantedRecorder, train_and_evaluate, training_rows

Arm = Literal["all_rows", "repaired", "control"]
"""One of the three sets of rows that are compared."""
Verdict = Literal["helped", "hurt", "like_control", "within_spread", "one_seed"]

_SEED_LIMIT = 2**32


@dataclass(frozen=True)
class RepairCheck:
    """The metrics of models that were trained on all rows, on the repaired rows, and on the rows of a random control.

    Attributes:
        seeds: The random seed of each group of three trainings.
        values: Each metric's value for each seed, by the metric's name and then by ``all_rows``, ``repaired`` or
            ``control``.
    """

    seeds: list[int]
    values: dict[str, dict[Arm, list[float]]]

    def mean(self, metric: str, arm: Arm) -> float:
        """Return a metric's mean over the seeds, for ``all_rows``, ``repaired`` or ``control``."""
        return float(np.mean(self.values[metric][arm]))

    def spread(self, metric: str, arm: Arm) -> float:
        """Return a metric's sample standard deviation over the seeds, which is NaN if there is only one."""
        return float(np.std(self.values[metric][arm], ddof=1)) if len(self.seeds) > 1 else float("nan")

    def verdict(self, metric: str, mode: Literal["min", "max"]) -> Verdict:
        """Return whether the repair improved a metric, which is best at its ``min`` or at its ``max``.

        One mean beats another if it is better by more than the sum of their spreads. The result is ``helped`` if the
        repaired rows beat both all rows and the control, ``like_control`` if they beat only all rows, ``hurt`` if all
        rows beat them, and otherwise ``within_spread``. With no spread to judge by, it is ``one_seed``.
        """
        require_choice("mode", mode, ("min", "max"))
        sign = 1 if mode == "max" else -1

        def beats(first: Arm, second: Arm) -> bool:
            gain = sign * (self.mean(metric, first) - self.mean(metric, second))
            return gain > self.spread(metric, first) + self.spread(metric, second)

        if len(self.seeds) == 1:
            return "one_seed"
        if beats("repaired", "all_rows"):
            return "helped" if beats("repaired", "control") else "like_control"
        return "hurt" if beats("all_rows", "repaired") else "within_spread"


def repair_check(
    new_run: NewRun,
    datamodule: RowDataModule,
    dropped: Collection[int] = (),
    labels: Mapping[int, str] | None = None,
    *,
    seeds: int = 3,
    seed: int = 0,
    unwanted: DataSource | Rows | None = None,
) -> RepairCheck:
    """Test whether a repair improves the model, by training and evaluating three models for each of several seeds.

    The first model is trained on all rows, and the second on the repaired rows. The third is the control, for which as
    many random rows are dropped, and as many get another label at random. The models are evaluated on the test rows,
    or else on the validation rows. Those rows are never changed.

    Args:
        new_run: A function that returns a new Trainer and a new, untrained module.
        datamodule: The datamodule with the training rows, and with test or validation rows.
        dropped: The ids of the training rows to leave out.
        labels: The new label of each row to relabel, by its id: a class name, a JSON list of class names, or a number.
            A pair takes ``"swap"``.
            This needs a ``ClassificationDataModule``.
        seeds: The number of seeds. Each gives the module other starting weights, the rows another order, and the
            control other rows.
        seed: The first seed, from which the others count up. Each is given to ``seed_everything`` before a training.
        unwanted: Rows with answers that the model should not give, such as a file with the training data's columns.
            Their mean probability per token or label is then the metric ``unwanted/probability``, and that before
            training is ``unwanted/untrained_probability``. A model that predicts numbers gets ``unwanted/loss`` and
            ``unwanted/untrained_loss`` instead.
    """
    require_positive("seeds", seeds)
    train = training_rows(new_run, datamodule)
    repair = RowChanges(set(dropped), {row: str(label) for row, label in (labels or {}).items()})
    require_evaluation_rows(datamodule)
    repair.check(train)
    seed_values = [(seed + offset) % _SEED_LIMIT for offset in range(seeds)]
    controls = random_controls(train, repair, seed_values)
    repaired = repair.apply(train)
    recorders = [] if unwanted is None else [UnwantedRecorder(_answered_rows(datamodule, unwanted), train)]

    values = defaultdict[str, dict[Arm, list[float]]](lambda: {arm: [] for arm in get_args(Arm)})
    for offset, (seed_value, control) in enumerate(zip(seed_values, controls, strict=True)):
        arms: dict[Arm, Rows] = {"all_rows": train, "repaired": repaired, "control": control.apply(train)}
        for number, (arm, rows) in enumerate(arms.items(), start=offset * len(arms) + 1):
            rank_zero_info(f"Training {number} of {seeds * len(arms)}: {arm.replace('_', ' ')}, seed {seed_value}.")
            with ExitStack() as changes:
                # This seed orders the rows. The rows that are held out for validation do not depend on it.
                set_temporarily(changes, datamodule, "seed", (datamodule.seed + offset) % _SEED_LIMIT)
                metrics = train_and_evaluate(new_run, datamodule, rows, seed_value, recorders)
            for name, value in metrics.items():
                values[name][arm].append(value)
    return RepairCheck(seed_values, dict(values))


def removal_check(
    new_run: NewRun, datamodule: RowDataModule, flagged: Collection[int], *, seed: int = 0
) -> dict[str, dict[str, float]]:
    """Test whether removing the flagged rows improves the model, by training three models and evaluating each.

    The first model is trained on all rows, the second without the flagged rows, and the third without the same
    number of random rows. They are evaluated on the test rows, or on the validation rows if there are no test rows.
    If those rows were also the queries by which the rows were flagged, the gain looks larger than it would on new data.

    Args:
        new_run: A function that returns a new Trainer and a new, untrained module.
        datamodule: The datamodule with the training rows, and with test or validation rows.
        flagged: The ids of the training rows to leave out.
        seed: The random seed for choosing the random rows. It is also given to ``seed_everything`` before each
            training.

    Returns:
        Each model's metrics by name, under the keys ``all_rows``, ``without_flagged`` and ``without_random``.
    """
    check = repair_check(new_run, datamodule, flagged, seeds=1, seed=seed)
    arms: dict[str, Arm] = {"all_rows": "all_rows", "without_flagged": "repaired", "without_random": "control"}
    return {name: {metric: check.mean(metric, arm) for metric in check.values} for name, arm in arms.items()}


def require_evaluation_rows(datamodule: RowDataModule) -> None:
    """Raise ``InputError`` if the datamodule has no rows on which to compare models."""
    if not datamodule.splits.keys() & {"test", "validation"}:
        raise InputError(
            "There are no rows to measure the models on. Set data.test to a file of rows that you trust, or "
            "data.validation to a fraction of the training rows, such as 0.2."
        )


def _answered_rows(datamodule: RowDataModule, source: Any) -> Rows:
    if isinstance(source, Rows):
        return source
    if not isinstance(datamodule, TextDataModule):
        raise InputError(f"unwanted is set, and {type(datamodule).__name__} cannot read files. Leave it out.")
    queries = datamodule.read_queries(source, "unwanted", is_unwanted=True)
    if queries.unanswered:
        raise error_in_row(queries.table, queries.unanswered.ids[0], InputError("the row has no answer. Add it."))
    return queries.completed({})
