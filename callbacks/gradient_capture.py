"""The callback that takes every training row's gradient."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_lora.callbacks.extra_pass import PeriodicCallback, extra_pass, load_batch, row_datamodule
from lightning_lora.datamodules.plans import evaluation_plan
from lightning_lora.errors import InputError, InputWarning, counted, listing, require_choice, require_positive
from lightning_lora.gradients.blocks import model_fingerprint, values_per_row
from lightning_lora.gradients.capture import choose_method
from lightning_lora.gradients.collection import PassTotals, Reduction, RowGradients, capture_rows
from lightning_lora.gradients.store import GradientStore
from lightning_lora.rows import RowLosses, Rows
from lightning_lora.run import progress_of, ranks_of, run_folder

LossFunction = Callable[[LightningModule, Any], Tensor]

_PROBE_ROWS = 3


class Captured(NamedTuple):
    """This rank's share of the training rows' gradients, and the fingerprint of the weights that gave them."""

    store: GradientStore
    totals: PassTotals
    weights: str


class GradientCapture(PeriodicCallback):
    """Saves every training row's gradient of every trained matrix, in gradients/.

    InfluenceScoring does not need this callback. Where both are present they share one pass.

    Args:
        reduction: Whether a row's loss is the sum or the mean over its targets.
        every_n_epochs: Also capture after every n-th epoch, into gradients/epoch_<n>/.
        tokens_per_batch: Tokens in a batch, padding included. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
    """

    def __init__(
        self,
        reduction: Reduction = "sum",
        every_n_epochs: int | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        super().__init__("gradients", every_n_epochs)
        require_choice("reduction", reduction, get_args(Reduction))
        require_positive("tokens_per_batch", tokens_per_batch)
        if loss_fn is not None and reduction == "mean":
            raise InputError("reduction is 'mean', but loss_fn gives no count of targets. Take the mean in loss_fn.")
        self.reduction, self.tokens_per_batch, self.loss_fn = reduction, tokens_per_batch, loss_fn
        self.with_factors = False
        self._latest: Captured | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        row_datamodule(trainer).rows("train")
        if self.loss_fn is None and not hasattr(pl_module, "row_losses"):
            raise InputError(
                f"{type(pl_module).__name__} has no row_losses method. "
                "Give the callback a loss_fn(module, batch) that returns a loss per row."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.release()

    def release(self) -> None:
        """Forget the last capture, and delete its files unless they were saved."""
        if self._latest is not None:
            self._latest.store.close()
        self._latest = None

    def require_room(self, trainer: Trainer, module: LightningModule) -> None:
        values = values_per_row(module)
        if values == 0:
            raise InputError("The model has no trainable parameter. Load a peft adapter with is_trainable=True.")
        rows, folder = len(row_datamodule(trainer).rows("train")), run_folder(trainer).absolute()
        disk = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists()))
        needed, free = 4 * values * rows, min(ranks_of(trainer).gather(disk.free))
        if needed > free:
            raise InputError(
                f"The gradients of {counted(rows, 'row')}, of {values:,} values each, take {needed / 1e9:,.1f} GB on "
                f"disk, and {folder} has {free / 1e9:,.1f} GB free. Move trainer.default_root_dir, lower "
                "data.max_rows or model.lora.r, or name fewer model.lora.target_modules."
            )

    def training_gradients(self, trainer: Trainer, module: LightningModule) -> Captured:
        """The pass is made once for any number of callers. All ranks must call this."""
        ranks, weights = ranks_of(trainer), model_fingerprint(module)
        is_current = all(ranks.gather(self._latest is not None and self._latest.weights == weights))
        if self._latest is None or not is_current:
            self.release()
            rows, store = row_datamodule(trainer).rows("train"), GradientStore(run_folder(trainer), ranks)
            totals = self.capture(trainer, module, rows, "training rows", store.append, self.with_factors)
            store.finish()
            self._latest = Captured(store, totals, weights)
        return self._latest

    def capture(
        self,
        trainer: Trainer,
        module: LightningModule,
        rows: Rows,
        noun: str,
        keep: Callable[[RowGradients], None],
        with_factors: bool = False,
    ) -> PassTotals:
        """Give this rank's share of any rows to ``keep``. All ranks must call this."""
        row_losses = partial(self._row_losses, trainer, module)

        def loaded(batches: Sequence[list[int]]) -> Iterator[tuple[list[int], Any]]:
            for ids in progress_of(trainer)(batches, f"Gradients of {noun}"):
                yield ids, load_batch(trainer, rows, ids)

        with extra_pass(module):
            probe = load_batch(trainer, rows, [_shortest(rows)] * _PROBE_ROWS)
            method = choose_method(module, partial(row_losses, probe), _PROBE_ROWS)
            if method.obstacle:
                rank_zero_info(f"Capturing {noun} one at a time, which is slower: {method.obstacle}.")
            totals = capture_rows(
                module,
                method,
                row_losses,
                loaded(self._plan(trainer, rows, one_at_a_time=method.obstacle is not None)),
                keep,
                reduction=self.reduction,
                with_factors=with_factors,
                ranks=ranks_of(trainer),
            )
        if len(totals.non_finite) == len(rows):
            raise InputError(f"None of the {noun} has a finite loss and gradient. Lower model.learning_rate.")
        if totals.non_finite and trainer.is_global_zero:
            message = f"Left out of the {noun}, for a non-finite loss or gradient: row {listing(totals.non_finite)}."
            warnings.warn(message, InputWarning, stacklevel=1)
        return totals

    def provenance(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        return {
            "reduction": self.reduction,
            "model": getattr(module, "model_name_or_path", type(module).__name__),
            "model_fingerprint": model_fingerprint(module),
            **row_datamodule(trainer).provenance(),
        }

    def _run(self, trainer: Trainer, module: LightningModule, folder: Path) -> None:
        store, totals, _ = self.training_gradients(trainer, module)
        store.save(folder, self.provenance(trainer, module) | {"non_finite_rows": totals.non_finite})

    def _plan(self, trainer: Trainer, rows: Rows, one_at_a_time: bool) -> list[list[int]]:
        tokens = self.tokens_per_batch or (256 if trainer.strategy.root_device.type == "cpu" else 4096)
        batch_size = row_datamodule(trainer).batch_size if rows.lengths is None else None
        plan = evaluation_plan(
            rows.ids,
            rows.lengths,
            processes=trainer.world_size,
            batch_size=1 if one_at_a_time else batch_size,
            tokens_per_batch=tokens,
        )
        return plan[trainer.global_rank]

    def _row_losses(self, trainer: Trainer, module: Any, batch: Any) -> RowLosses:
        # The module is called directly: DDP's wrapper would expect the same calls on every rank.
        with trainer.precision_plugin.forward_context():
            if self.loss_fn is None:
                return RowLosses(*module.row_losses(batch))
            losses = self.loss_fn(module, batch)
        if losses.ndim != 1:
            raise InputError(f"loss_fn returned shape {tuple(losses.shape)}; return one loss per row, not reduced.")
        return RowLosses(losses, torch.ones_like(losses, dtype=torch.int64))


def _shortest(rows: Rows) -> int:
    return rows.ids[0] if rows.lengths is None else min(zip(rows.lengths, rows.ids, strict=True))[1]
