"""Checking influence scores against the truth, by training again on subsets of the rows.

A *query* is an example whose loss the influence scores explain, usually a validation row. The *flagged* rows are the
training rows that influence scoring marked as harmful.
"""

import random
from collections.abc import Callable, Collection, Sequence

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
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
"""A function that creates a new Trainer and a new, untrained module."""

_MIN_SUBSETS = 3
_MAX_SUBSETS = 100_000


def retrain_on_subsets(
    new_run: NewRun,
    datamodule: RowDataModule,
    *,
    subsets: int = 30,
    fraction: float = 0.5,
    seed: int = 0,
    loss_fn: LossFunction | None = None,
) -> Retrainings:
    """Train a model on each of several random subsets of the rows, and measure its loss on every validation row.

    Args:
        new_run: A function that returns a new Trainer and a new, untrained module.
        datamodule: The datamodule with the training rows, and with the queries as its validation rows.
        subsets: The number of subsets, and so of models to train.
        fraction: The fraction of the training rows that each subset has.
        seed: The random seed for drawing the subsets. It is also given to ``seed_everything`` before each training.
        loss_fn: A function (module, batch) that returns one loss per row. It is needed for a module that has no
            ``row_losses`` method and does not wrap a Hugging Face model.

    Returns:
        The subsets and the losses, to pass to ``lightning_lora.influence.linear_datamodeling_score``.
    """
    require_between("subsets", subsets, _MIN_SUBSETS, _MAX_SUBSETS)
    train = _training_rows(new_run, datamodule)
    queries = datamodule.rows("validation")
    ids = torch.tensor(train.ids)
    if not 0 < round(fraction * len(train)) < len(train):
        raise InputError(
            f"fraction is {fraction}, which takes none or all of the {len(train):,} training rows. Give a fraction "
            "that takes some rows and leaves some out."
        )
    included = random_subsets(len(train), subsets, fraction, seed)
    recorder = _QueryLossRecorder(queries, loss_fn)
    for subset in included:
        _fit(new_run, datamodule, ids[subset].tolist(), seed, [recorder])
    return Retrainings(ids, torch.tensor(queries.ids), included, torch.stack(recorder.losses))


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
    ids = _training_rows(new_run, datamodule).ids
    flagged = set(flagged)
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
        results[name] = _evaluate(trainer, module, datamodule)
    return results


def _evaluate(trainer: Trainer, module: LightningModule, datamodule: RowDataModule) -> dict[str, float]:
    """Return the metrics on the test rows, or else on the validation rows."""
    # The user may have switched evaluation off during training, with a limit of 0.
    trainer.limit_val_batches = trainer.limit_val_batches or 1.0
    trainer.limit_test_batches = trainer.limit_test_batches or 1.0
    evaluate = trainer.test if "test" in datamodule.splits else trainer.validate
    metrics_by_loader = evaluate(module, datamodule=datamodule, verbose=False)
    return {name: value for metrics in metrics_by_loader for name, value in metrics.items()}


def _training_rows(new_run: NewRun, datamodule: object) -> Rows:
    """Return the training rows. A datamodule that reads files needs a module first, for its tokenizer."""
    if not isinstance(datamodule, RowDataModule):
        raise InputError(f"datamodule is a {type(datamodule).__name__}. Give RowDataModule.wrap(your_datamodule).")
    if isinstance(datamodule, FileDataModule):
        _, module = new_run()
        datamodule.load_for(module)
    return datamodule.rows("train")


def _fit(
    new_run: NewRun, datamodule: RowDataModule, ids: Sequence[int], seed: int, callbacks: Sequence[Callback] = ()
) -> tuple[Trainer, LightningModule]:
    """Train a new module on the rows with these ids, and return its Trainer and the module."""
    seed_everything(seed, verbose=False)
    trainer, module = new_run()
    if trainer.global_step:
        raise InputError("new_run returned a Trainer that has trained. Make a new Trainer and module in each call.")
    callbacks_of(trainer).extend(callbacks)
    with datamodule.training_on(ids):
        trainer.fit(module, datamodule=datamodule)
    return trainer, module


class _QueryLossRecorder(Callback):
    """A callback that appends the queries' losses to ``losses`` at the end of each training that it is part of."""

    def __init__(self, queries: Rows, loss_fn: LossFunction | None) -> None:
        self._queries = queries
        self._loss_fn = loss_fn
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_spawned(trainer):
            raise InputError("Spawned processes cannot hand the losses back. Set the Trainer's strategy to ddp.")
        self._runner = LightningRunner(trainer, self._loss_fn)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with best_weights(trainer), extra_pass(pl_module):
            self.losses.append(row_losses(self._runner, self._queries, self._queries.ids, "Losses of queries"))
