"""What ``GradientCapture`` does when it listens to training itself."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.core.text import counted, size
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.blocks import block_shapes
from lightning_lora.gradients.chunks import Batcher
from lightning_lora.gradients.collection import finite_part, probe_capture_plan
from lightning_lora.gradients.projection import Projection
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.gradients.steps import StepTap
from lightning_lora.gradients.store import GradientStore
from lightning_lora.influence.budget import MemoryBudget, Workload, choose_way
from lightning_lora.models.inspection import scored_parameters
from lightning_lora.modules.base import RowLossModule
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder

StepLoss = Literal["mean", "sum"]


class StepCapture:
    """Lasts for one ``fit``. ``step_loss`` is how a foreign ``training_step`` reduces over its batch's targets."""

    def __init__(self, trainer: Trainer, options: CaptureOptions, step_loss: StepLoss) -> None:
        self._trainer, self._runner = trainer, options.runner(trainer)
        self._reduction, self._step_loss = options.reduction, step_loss
        module, data = self._runner.module, self._runner.datamodule
        if not isinstance(data, RowDataModule):
            raise InputError(
                "gradients.during_training has to know which rows a batch holds. Give the Trainer "
                "datamodule=RowDataModule(dataset, collate_fn=...) or datamodule=RowDataModule.wrap(your_datamodule)."
            )
        if isinstance(module, RowLossModule) and not module.trains_on_row_losses:
            raise InputError(
                "gradients.during_training is set, and the steps also learn from other text than their rows. Unset "
                "it, and set gradients.every_n_epochs."
            )
        scored = scored_parameters(module, options.layers)
        method = probe_capture_plan(self._runner, scored.parameters, self._runner.train)
        if method.obstacle or not module.automatic_optimization:
            raise InputError(
                f"gradients.during_training is set, and {method.obstacle or 'the module optimises by hand'}. Unset "
                "it, and set gradients.every_n_epochs."
            )
        folder = Path(options.store).expanduser() if options.store else run_folder(trainer) / "step_gradients"
        if options.store and folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"gradients.store is {options.store!r}, which is in use. Name a new folder.")
        shapes = list(block_shapes(scored.parameters).values())
        work = Workload(shapes, self._visits(), 0, [], 0, is_whole_model=scored.is_whole_model, needs_store=True)
        way = choose_way(
            work, options.projection, options.storage, MemoryBudget(*free_bytes(trainer, folder)), "gradients"
        )
        rank_zero_info(
            f"Gradients during training: {work.values(way.side):,} values for each row of each step, in "
            f"{way.storage}. That takes about {size(work.needs(way).disk)} of disk."
        )
        self._tap, self._hooks, self._batcher = (
            StepTap(method, Projection(way.side)),
            ExitStack(),
            Batcher(is_eager=True),
        )
        if not options.store:
            back_up_on_rank_zero(trainer, folder)
        manifest: dict[str, Any] = {
            "features": "steps",
            "reduction": options.reduction,
            "projection": way.side,
            "dtype": way.storage,
        }
        manifest |= data.provenance() | {"blocks": {name: list(shape) for name, shape in self._tap.shapes.items()}}
        manifest |= identity_samples(module, self._runner.train)
        self._store = GradientStore(folder, manifest, self._runner.ranks)
        self._store.begin()
        self._plan: Sequence[list[int]] = ()
        self._epoch: int | None = None
        self._columns: Mapping[str, Any] = {}
        self._non_finite: list[int] = []

    def begin_batch(self) -> None:
        trainer, module = self._trainer, self._runner.module
        if self._epoch != trainer.current_epoch:
            self._epoch = trainer.current_epoch
            self._plan = self._runner.datamodule.plan(self._epoch)[trainer.global_rank]
        rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        self._columns = {"steps": trainer.global_step, "learning_rates": rate}
        self._hooks.enter_context(self._tap.listening())
        if isinstance(module, RowLossModule):
            self._hooks.enter_context(module.register_micro_batch_hook(self._tap.close_pass))

    def begin_backward(self) -> None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        self._tap.loss_scale = (1 if scaler is None else scaler.get_scale()) / self._trainer.accumulate_grad_batches

    def end_batch(self, batch: Any, index: int) -> None:
        self.stop_listening()
        if not (ids := self._plan[index]):
            return
        for positions, found in self._tap.results(len(ids)):
            factor = torch.ones_like(found.losses)
            if not isinstance(self._runner.module, RowLossModule):
                targets = self._runner.targets(batch)
                found = replace(found, targets=found.targets if targets is None else targets)
                factor *= found.targets.sum() if self._step_loss == "mean" else 1
            if self._reduction == "mean":
                factor /= found.targets.clamp(min=1)
            if (factor != 1).any():
                blocks = {name: block.mul_(factor[:, None, None]) for name, block in found.blocks.items()}
                found = replace(found, losses=found.losses * factor, blocks=blocks)
            rows = [ids[position] for position in positions]
            part = finite_part(rows, found)
            self._non_finite += set(rows).difference(part.rows.tolist())
            columns = {name: torch.full((len(part),), value) for name, value in self._columns.items()}
            for chunk in self._batcher.add(replace(part, columns=columns)):
                self._store.write(chunk)

    def stop_listening(self) -> None:
        self._hooks.close()

    def flush(self) -> None:
        for chunk in self._batcher.rest():
            self._store.write(chunk)

    def finish(self) -> None:
        self.flush()
        left_out = sorted(row for part in self._runner.ranks.all_gather_object(self._non_finite) for row in part)
        self._store.finish(left_out)
        if left_out and self._trainer.is_global_zero:
            message = (
                f"Left out {counted(len(left_out), 'gradient')} that overflowed or had no finite loss in training."
            )
            warnings.warn(f"{message} The store's manifest has their rows.", InputWarning, stacklevel=1)

    def _visits(self) -> int:
        """About how many rows the steps that are left will take; those of one epoch if training has no end."""
        trainer, rows = self._trainer, len(self._runner.train)
        per_epoch = len(self._runner.datamodule.plan(0)[0]) / trainer.accumulate_grad_batches
        steps = trainer.estimated_stepping_batches - trainer.global_step
        return math.ceil(rows * steps / math.ceil(per_epoch)) if 0 < steps < math.inf else rows
