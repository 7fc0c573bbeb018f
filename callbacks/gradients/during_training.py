"""The part of ``GradientCapture`` that stores the per-row gradients of the training steps themselves.

A *store* is a folder of per-row gradients. Each gradient is held as *blocks*, one for each trained matrix.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_lora.callbacks.common.module_adapters import StepLoss
from lightning_lora.callbacks.gradients.options import STEP_FEATURES, CaptureOptions
from lightning_lora.compat.lightning import gradient_scaler
from lightning_lora.core.text import counted, size
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import block_shapes
from lightning_lora.gradients.capture import BatchGradients, CapturePlan
from lightning_lora.gradients.chunks import ChunkBuilder
from lightning_lora.gradients.collection import finite_row_gradients, probe_capture_plan
from lightning_lora.gradients.projection import Projection
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.gradients.steps import StepRecorder
from lightning_lora.gradients.store import GradientStore
from lightning_lora.influence.budget import MemoryBudget, StoragePlan, Workload
from lightning_lora.models.inspection import scored_parameters
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder

_ADVICE = "Unset gradients.during_training, and set gradients.every_n_epochs."


class StepCapture:
    """The recording of per-row gradients during one call of ``fit``. Creating it starts a new store.

    Args:
        trainer: The Trainer, at the start of training.
        options: How the gradients are projected and stored.
        step_loss: How the ``training_step`` of a module from outside this package reduces over its batch's targets.
    """

    def __init__(self, trainer: Trainer, options: CaptureOptions, step_loss: StepLoss) -> None:
        self._trainer = trainer
        self._options = options
        self._step_loss = step_loss
        self._runner = options.make_runner(trainer)
        if not isinstance(self._runner.datamodule, RowDataModule):
            raise InputError(
                "gradients.during_training has to know which rows a batch holds. Give the Trainer "
                "datamodule=RowDataModule(dataset, collate_fn=...) or datamodule=RowDataModule.wrap(your_datamodule)."
            )
        self._datamodule = self._runner.datamodule
        if not self._runner.adapter.trains_on_row_losses:
            raise InputError(
                f"gradients.during_training is set, and the steps also learn from other text than their rows. {_ADVICE}"
            )
        scored = scored_parameters(self._runner.module, options.layers)
        capture_plan = probe_capture_plan(self._runner, scored.parameters, self._runner.train)
        if capture_plan.obstacle or not self._runner.module.automatic_optimization:
            obstacle = capture_plan.obstacle or "the module uses manual optimisation"
            raise InputError(f"gradients.during_training is set, and {obstacle}. {_ADVICE}")

        folder = options.store_folder or run_folder(trainer) / "step_gradients"
        is_in_use = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if options.store and is_in_use:
            raise InputError(f"gradients.store is {options.store!r}, which is in use. Name a new folder.")
        storage_plan = self._choose_storage(capture_plan, scored.is_whole_model, folder)
        self._recorder = StepRecorder(capture_plan, Projection(storage_plan.projection_dim), _ADVICE)
        self._store = self._create_store(folder, storage_plan)

        self._hooks = ExitStack()
        self._chunks = ChunkBuilder(is_eager=True)  # A large batch is written at once, and not copied into a chunk.
        self._epoch: int | None = None
        self._batches_of_epoch: Sequence[list[int]] = ()
        self._step_columns: Mapping[str, float] = {}
        self._non_finite: list[int] = []

    def begin_batch(self) -> None:
        """Put the hooks on the module for the training step that is about to run."""
        trainer = self._trainer
        if self._epoch != trainer.current_epoch:
            self._epoch = trainer.current_epoch
            self._batches_of_epoch = self._datamodule.plan(self._epoch)[trainer.global_rank]
        learning_rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        self._step_columns = {"steps": trainer.global_step, "learning_rates": learning_rate}
        self._hooks.enter_context(self._recorder.recording())
        self._hooks.enter_context(self._runner.adapter.report_micro_batches(self._recorder.end_micro_batch))

    def begin_backward(self) -> None:
        """Note the factor by which mixed precision and gradient accumulation have multiplied the loss."""
        scale: Tensor | float = self._runner.adapter.backward_scale / self._trainer.accumulate_grad_batches
        if (scaler := gradient_scaler(self._trainer)) is not None:
            # Asking the scaler for its scale as a number would make the host wait.
            scale = scale * scaler.scale(torch.ones((), device=self._runner.module.device))
        self._recorder.loss_scale = scale

    def end_batch(self, batch: Any, batch_index: int) -> None:
        """Remove the hooks, and pass the rows' gradients on to the store, except those that are not finite."""
        self.remove_hooks()
        batch_ids = self._batches_of_epoch[batch_index]
        if not batch_ids:  # This rank's rows have run out, so its step was idle.
            return
        for positions, recorded in self._recorder.pop_gradients(len(batch_ids)):
            ids = [batch_ids[position] for position in positions]
            finite = finite_row_gradients(ids, self._rescale_to_row_losses(recorded, batch))
            self._non_finite += set(ids).difference(finite.rows.tolist())
            columns = {name: torch.full((len(finite),), value) for name, value in self._step_columns.items()}
            for chunk in self._chunks.add(replace(finite, columns=columns)):
                self._store.write(chunk)

    def remove_hooks(self) -> None:
        """Take the hooks of the present step off the module."""
        self._hooks.close()

    def flush(self) -> None:
        """Write the gradients that are still waiting in memory."""
        for chunk in self._chunks.flush():
            self._store.write(chunk)

    def finish(self) -> None:
        """Write the last gradients, and mark the store as complete. All ranks must call this."""
        self.flush()
        non_finite = sorted(row for part in self._runner.ranks.all_gather_object(self._non_finite) for row in part)
        self._store.finish(non_finite)
        if non_finite:
            warn(
                f"Left out {counted(len(non_finite), 'gradient')} that overflowed or had no finite loss in training. "
                "The store's manifest lists their rows."
            )

    def _rescale_to_row_losses(self, recorded: BatchGradients, batch: Any) -> BatchGradients:
        """Turn gradients of the step's loss into those of each row's own summed or mean loss, in place."""
        targets, step_divisor = self._runner.adapter.step_scale(batch, recorded.targets, self._step_loss)
        if self._options.reduction == "sum" and isinstance(step_divisor, int) and step_divisor == 1:
            return replace(recorded, targets=targets)
        factors = torch.ones_like(recorded.losses)
        factors *= step_divisor
        if self._options.reduction == "mean":
            factors /= targets.clamp(min=1)
        for block in recorded.blocks.values():
            block.mul_(factors[:, None, None])
        return replace(recorded, losses=recorded.losses * factors, targets=targets)

    def _choose_storage(self, capture_plan: CapturePlan, is_whole_model: bool, folder: Path) -> StoragePlan:
        """Choose the projection and the storage that fit on the disk, and log what they will take."""
        work = Workload(
            shapes=list(block_shapes(capture_plan.parameters).values()),
            rows=self._expected_gradients(),
            queries=0,
            estimators=[],
            sample_rows=0,
            is_whole_model=is_whole_model,
            needs_store=True,
        )
        plan = self._options.choose_plan(work, MemoryBudget(*free_bytes(self._trainer, folder)))
        rank_zero_info(
            f"Gradients during training: {work.values_per_row(plan.projection_dim):,} values for each row of each "
            f"step, in {plan.storage}. That takes about {size(work.needs(plan).disk)} of disk."
        )
        return plan

    def _create_store(self, folder: Path, plan: StoragePlan) -> GradientStore:
        if not self._options.store:
            back_up_on_rank_zero(self._trainer, folder)
        manifest = {
            "features": STEP_FEATURES,
            "reduction": self._options.reduction,
            "projection": plan.projection_dim,
            "dtype": plan.storage,
            **self._datamodule.provenance(),
            "blocks": {name: list(shape) for name, shape in self._recorder.shapes.items()},
            **identity_samples(self._runner.module, self._runner.train),
        }
        store = GradientStore(folder, manifest, self._runner.ranks)
        store.mark_incomplete()
        return store

    def _expected_gradients(self) -> int:
        """Estimate how many rows the remaining steps will see, or those of one epoch if training has no known end."""
        trainer = self._trainer
        rows = len(self._runner.train)
        batches_by_rank = self._datamodule.plan(0)  # In the first epoch, as in any, all ranks have equally many.
        steps_per_epoch = math.ceil(len(batches_by_rank[0]) / trainer.accumulate_grad_batches)
        remaining_steps = trainer.estimated_stepping_batches - trainer.global_step
        if 0 < remaining_steps < math.inf:
            return math.ceil(rows * remaining_steps / steps_per_epoch)
        return rows
