"""Training a new module on given rows, and measuring it."""

from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.compat.lightning import callbacks_of, is_spawned
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.batching.samplers import FunctionSampler
from lightning_lora.datamodules.row import FileDataModule, RowDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import Reduction, row_losses
from lightning_lora.training.best_weights import best_weights

NewRun = Callable[[], tuple[Trainer, LightningModule]]
"""A function that creates a new Trainer and a new, untrained module."""


def train_and_evaluate(
    new_run: NewRun, datamodule: RowDataModule, rows: Rows, seed: int, recorders: Sequence["UnwantedRecorder"]
) -> dict[str, float]:
    """Train a new module on these rows, and return its metrics. The module is freed before the next is built."""
    metrics = _evaluate(*train_module(new_run, datamodule, rows, seed, recorders), datamodule)
    for recorder in recorders:
        metrics |= recorder.metrics
    return metrics


def _evaluate(trainer: Trainer, module: LightningModule, datamodule: RowDataModule) -> dict[str, float]:
    """Return the metrics on the test rows, or else on the validation rows."""
    # The user may have switched evaluation off during training, with a limit of 0.
    trainer.limit_val_batches = trainer.limit_val_batches or 1.0
    trainer.limit_test_batches = trainer.limit_test_batches or 1.0
    evaluate = trainer.test if "test" in datamodule.splits else trainer.validate
    metrics_by_loader = evaluate(module, datamodule=datamodule, verbose=False)
    return {name: value for metrics in metrics_by_loader for name, value in metrics.items()}


def training_rows(new_run: NewRun, datamodule: object) -> Rows:
    """Return the training rows. A datamodule that reads files needs a module first, for its tokenizer."""
    if not isinstance(datamodule, RowDataModule):
        raise InputError(f"datamodule is a {type(datamodule).__name__}. Give RowDataModule.wrap(your_datamodule).")
    if isinstance(datamodule, FileDataModule):
        _, module = new_run()
        datamodule.load_for(module)
    return datamodule.rows("train")


def train_module(
    new_run: NewRun, datamodule: RowDataModule, rows: Rows, seed: int, callbacks: Sequence[Callback] = ()
) -> tuple[Trainer, LightningModule]:
    """Train a new module on these rows, and return its Trainer and the module."""
    seed_everything(seed, verbose=False)
    trainer, module = new_run()
    if trainer.global_step:
        raise InputError("new_run returned a Trainer that has trained. Make a new Trainer and module in each call.")
    callbacks_of(trainer).extend(callbacks)
    with datamodule.use_sampler(FunctionSampler(lambda _: rows)):
        trainer.fit(module, datamodule=datamodule)
    return trainer, module


class QueryLossRecorder(Callback):
    """A callback that appends the queries' losses to ``losses`` at the end of each training that it is part of."""

    def __init__(self, queries: Rows, loss_fn: LossFunction | None, reduction: Reduction = "sum") -> None:
        self._reduction = reduction
        self._queries = queries
        self._loss_fn = loss_fn
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_spawned(trainer):
            raise InputError("Spawned processes cannot hand the losses back. Set the Trainer's strategy to ddp.")
        self._runner = LightningRunner(trainer, self._loss_fn, self._reduction)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with best_weights(trainer):
            self._record(pl_module)
        del self._runner  # It would keep the module in memory during the next training.

    def _record(self, module: LightningModule) -> None:
        with extra_pass(module):
            self.losses.append(row_losses(self._runner, self._queries, self._queries.ids, "Losses of queries"))


class UnwantedRecorder(QueryLossRecorder):
    """A callback that measures how likely some unwanted answers are, at the start and at the end of each training."""

    def __init__(self, unwanted: Rows, train: Rows) -> None:
        super().__init__(unwanted, loss_fn=None, reduction="mean")
        self._is_regression = isinstance(train, TokenizedRows) and train.settings.regression

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._record(pl_module)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the latest training."""
        losses = torch.stack(self.losses[-2:])
        name, values = ("loss", losses) if self._is_regression else ("probability", losses.neg().exp())
        before, after = values.nanmean(1).tolist()
        return {f"unwanted/untrained_{name}": before, f"unwanted/{name}": after}
