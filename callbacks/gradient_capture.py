"""The callback that takes every training row's gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info
from torch import Tensor

from lightning_lora.callbacks.extra_pass import PeriodicCallback, extra_pass, row_datamodule
from lightning_lora.datamodules.plans import evaluation_plan
from lightning_lora.errors import InputError, InputWarning, counted, listing, require_choice, require_positive
from lightning_lora.gradients.blocks import block_shapes, model_fingerprint
from lightning_lora.gradients.capture import choose_method
from lightning_lora.gradients.collection import Reduction, RowGradients, collect_gradients
from lightning_lora.gradients.store import save_gradients
from lightning_lora.rows import RowLosses, Rows
from lightning_lora.run import progress_of, ranks_of

LossFunction = Callable[[LightningModule, Any], Tensor]

_PROBE_ROWS = 3


class GradientCapture(PeriodicCallback):
    """Saves every training row's gradient of every trained matrix, in gradients/.

    InfluenceScoring does not need this callback. Where both are present they share one pass.

    Args:
        reduction: Whether a row's loss is the sum or the mean over its targets.
        every_n_epochs: Also capture after every n-th epoch, into gradients/epoch_<n>/.
        tokens_per_batch: Tokens in a batch, padding included. By default 1,024 on a CPU and 4,096 elsewhere.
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
        self._with_factors = False
        self._latest: tuple[str, RowGradients] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        row_datamodule(trainer).rows("train")
        if self.loss_fn is None and not hasattr(pl_module, "row_losses"):
            raise InputError(
                f"{type(pl_module).__name__} has no row_losses method. "
                "Give the callback a loss_fn(module, batch) that returns a loss per row."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.require_memory(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.release()

    def require_factors(self) -> None:
        """Have the training rows' pass also sum what EK-FAC needs."""
        self._with_factors = True

    def release(self) -> None:
        self._latest = None

    def require_memory(self, trainer: Trainer, module: LightningModule, further_bytes: int = 0) -> None:
        """Refuse before the work starts if the gradients, and ``further_bytes`` in each process, will not fit."""
        values = sum(outputs * inputs for outputs, inputs in block_shapes(module).values())
        if values == 0:
            raise InputError("The model has no trainable parameter. Load a peft adapter with is_trainable=True.")
        rows = len(row_datamodule(trainer).rows("train"))
        needed = 4 * values * rows / trainer.num_nodes + further_bytes * trainer.num_devices
        free = min(ranks_of(trainer).gather(psutil.virtual_memory().available))
        if needed > free:
            raise InputError(
                f"Keeping the gradients of {counted(rows, 'row')} of {values:,} values each, and working on them, "
                f"takes about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. Lower "
                "data.max_rows or model.lora.r, name fewer model.lora.target_modules, or use influence.estimator dot."
            )

    def training_gradients(self, trainer: Trainer, module: LightningModule) -> RowGradients:
        """This rank's share of the training rows. The pass is made once for any number of callers."""
        weights = model_fingerprint(module)
        is_current = self._latest is not None and self._latest[0] == weights
        if self._latest is None or not all(ranks_of(trainer).gather(is_current)):
            self.release()
            rows = row_datamodule(trainer).rows("train")
            self._latest = weights, self.capture(trainer, module, rows, "training rows", self._with_factors)
        return self._latest[1]

    def capture(
        self, trainer: Trainer, module: LightningModule, rows: Rows, noun: str, with_factors: bool = False
    ) -> RowGradients:
        """This rank's share of any rows. All ranks must call this."""
        ranks, row_losses = ranks_of(trainer), partial(self._row_losses, trainer, module)

        def loaded(batches: Sequence[list[int]]) -> Iterator[tuple[list[int], Any]]:
            for ids in progress_of(trainer)(batches, f"Gradients of {noun}"):
                yield ids, self.load(trainer, rows, ids)

        with extra_pass(module):
            probe = self.load(trainer, rows, [_shortest(rows)] * _PROBE_ROWS)
            method = choose_method(module, partial(row_losses, probe), _PROBE_ROWS)
            if method.obstacle:
                rank_zero_info(f"Capturing {noun} one at a time, which is slower: {method.obstacle}.")
            batches = self._plan(trainer, rows, one_at_a_time=method.obstacle is not None)
            gradients = collect_gradients(
                module,
                method,
                row_losses,
                loaded(batches),
                row_count=sum(map(len, batches)),
                reduction=self.reduction,
                with_factors=with_factors,
                ranks=ranks,
            )
        if len(gradients.non_finite) == len(rows):
            raise InputError(f"None of the {noun} has a finite loss and gradient. Lower model.learning_rate.")
        if gradients.non_finite and trainer.is_global_zero:
            message = f"Left out of the {noun}, for a non-finite loss or gradient: row {listing(gradients.non_finite)}."
            warnings.warn(message, InputWarning, stacklevel=1)
        return gradients

    @staticmethod
    def load(trainer: Trainer, rows: Rows, ids: Sequence[int]) -> Any:
        """A batch, on the device and in the precision that a step would get it in."""
        batch = trainer.precision_plugin.convert_input(rows.batch(ids))
        return move_data_to_device(batch, trainer.strategy.root_device)

    def provenance(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        return {
            "reduction": self.reduction,
            "model": getattr(module, "model_name_or_path", type(module).__name__),
            "model_fingerprint": model_fingerprint(module),
            **row_datamodule(trainer).provenance(),
        }

    def _run(self, trainer: Trainer, module: LightningModule, folder: Path) -> None:
        gradients = self.training_gradients(trainer, module)
        save_gradients(folder, gradients, self.provenance(trainer, module), ranks_of(trainer))

    def _plan(self, trainer: Trainer, rows: Rows, one_at_a_time: bool) -> list[list[int]]:
        tokens = self.tokens_per_batch or (1024 if trainer.strategy.root_device.type == "cpu" else 4096)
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
