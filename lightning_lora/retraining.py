"""Checking influence the slow way: by training again on some of the rows."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_between
from lightning_lora.datamodules.row import FileDataModule, RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import row_losses
from lightning_lora.influence.datamodeling import Retrainings, random_subsets
from lightning_lora.runtime.callbacks import callbacks_of
from lightning_lora.runtime.distributed import is_spawned
from lightning_lora.training.best_weights import best_weights

__all__ = ["removal_check", "retrain_on_subsets"]

NewRun = Callable[[], tuple[Trainer, LightningModule]]
"""Makes a Trainer and an untrained module."""

_FEWEST_SUBSETS = 3


def retrain_on_subsets(
    new_run: NewRun,
    datamodule: RowDataModule,
    *,
    subsets: int = 30,
    fraction: float = 0.5,
    seed: int = 0,
    loss_fn: LossFunction | None = None,
) -> Retrainings:
    """Train on random subsets of the rows, and take the loss of each validation row, for the datamodeling score.

    Args:
        new_run: Returns a new Trainer and a new, untrained module.
        datamodule: The training rows, and the queries as its validation rows.
        subsets: How many models to train.
        fraction: The share of the rows that each is trained on.
        seed: Draws the subsets, and is given to seed_everything before each training.
        loss_fn: As for ``InfluenceScoring``.
    """
    require_between("subsets", subsets, _FEWEST_SUBSETS, 100_000)
    train = _training_rows(new_run, datamodule)
    queries, ids = datamodule.rows("validation"), torch.tensor(train.ids)
    if not 0 < round(fraction * len(train)) < len(train):
        raise InputError(f"fraction is {fraction}, of {len(train):,} rows; give one that takes some and leaves some.")
    included, recorder = random_subsets(len(train), subsets, fraction, seed), _QueryLosses(queries, loss_fn)
    for subset in included:
        _fit(new_run, datamodule, ids[subset].tolist(), seed, [recorder])
    return Retrainings(ids, torch.tensor(queries.ids), included, torch.stack(recorder.losses))


def removal_check(
    new_run: NewRun, datamodule: RowDataModule, flagged: Collection[int], *, seed: int = 0
) -> dict[str, dict[str, float]]:
    """Train on all rows, without the flagged ones, and without as many random ones, and measure each model.

    The metrics are those of the test rows, or else of the validation rows. If those were the queries, they chose
    the flagged rows, and flatter the result.

    Args:
        new_run: Returns a new Trainer and a new, untrained module.
        datamodule: The rows.
        flagged: The ids of the rows to leave out.
        seed: Draws the random rows, and is given to seed_everything before each training.

    Returns:
        The metrics under ``all_rows``, ``without_flagged`` and ``without_random``.
    """
    ids, flagged = _training_rows(new_run, datamodule).ids, set(flagged)
    if not datamodule.splits.keys() & {"test", "validation"}:
        raise InputError("There are no rows to measure the models on. Set data.test, or data.validation.")
    if unknown := sorted(flagged.difference(ids)):
        raise InputError(
            f"Row {listing(unknown)} is flagged, and is not a training row. Give the rows that were scored."
        )
    if not 0 < len(flagged) < len(ids):
        raise InputError(f"{len(flagged):,} of the {len(ids):,} rows are flagged. Flag some, and not all.")
    at_random = set(random.Random(seed).sample(ids, len(flagged)))
    left_out = {"all_rows": set(), "without_flagged": flagged, "without_random": at_random}
    results = {}
    for name, dropped in left_out.items():
        trainer, module = _fit(new_run, datamodule, [row for row in ids if row not in dropped], seed)
        measure = trainer.test if "test" in datamodule.splits else trainer.validate
        trainer.limit_val_batches, trainer.limit_test_batches = (
            limit or 1.0 for limit in (trainer.limit_val_batches, trainer.limit_test_batches)
        )
        results[name] = {
            key: value for part in measure(module, datamodule=datamodule, verbose=False) for key, value in part.items()
        }
    return results


def _training_rows(new_run: NewRun, datamodule: Any) -> Rows:
    if not isinstance(datamodule, RowDataModule):
        raise InputError(f"datamodule is a {type(datamodule).__name__}. Give RowDataModule.wrap(your_datamodule).")
    if isinstance(datamodule, FileDataModule):
        datamodule.load_for(new_run()[1])
    return datamodule.rows("train")


def _fit(
    new_run: NewRun, datamodule: RowDataModule, ids: Sequence[int], seed: int, callbacks: Sequence[Callback] = ()
) -> tuple[Trainer, LightningModule]:
    seed_everything(seed, verbose=False)
    trainer, module = new_run()
    if trainer.global_step:
        raise InputError("new_run returned a Trainer that has trained. Make a new Trainer and module in each call.")
    callbacks_of(trainer).extend(callbacks)
    with datamodule.training_on(ids):
        trainer.fit(module, datamodule=datamodule)
    return trainer, module


class _QueryLosses(Callback):
    def __init__(self, queries: Rows, loss_fn: LossFunction | None) -> None:
        self._queries, self._loss_fn = queries, loss_fn
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_spawned(trainer):
            raise InputError("Spawned processes cannot hand the losses back. Set the Trainer's strategy to ddp.")
        self._runner = LightningRunner(trainer, self._loss_fn)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with best_weights(trainer), extra_pass(pl_module):
            self.losses.append(row_losses(self._runner, self._queries, self._queries.ids, "Losses of queries"))
