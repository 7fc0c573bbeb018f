"""A Trainer's module and rows, in the form that the method packages take. Neither has to know of this package."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_lora.datamodules.loaders import loader_rows
from lightning_lora.datamodules.plans import evaluation_plan
from lightning_lora.datamodules.row import TRANSFER_HOOKS, RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import Reduction
from lightning_lora.modules.foreign import LOSS_FN_ADVICE, labelled_losses, last_hidden, target_counts
from lightning_lora.modules.inspection import hugging_face_models
from lightning_lora.rows import RowLosses, Rows
from lightning_lora.run import progress_of, ranks_of

LossFunction = Callable[[LightningModule, Any], Tensor]

_LOADERS = {"train": ("train_dataloader", "train_dataloader"), "validation": ("val_dataloaders", "val_dataloader")}


class TrainerHarness:
    """Runs the module as a step would, but directly: DDP's wrapper would expect the same calls on every rank."""

    def __init__(
        self,
        trainer: Trainer,
        loss_fn: LossFunction | None = None,
        reduction: Reduction = "sum",
        tokens_per_batch: int | None = None,
    ) -> None:
        self.trainer, self.ranks, self.progress = trainer, ranks_of(trainer), progress_of(trainer)
        self.module: Any = trainer.lightning_module
        self.model: nn.Module = self.module
        self.datamodule: Any = getattr(trainer, "datamodule", None)
        self._loss_fn, self._reduction = loss_fn, reduction
        self._tokens = tokens_per_batch or (256 if trainer.strategy.root_device.type == "cpu" else 4096)
        models = hugging_face_models(self.module)
        self._wrapped = models[0] if len(models) == 1 else None
        self.has_encoder = bool(self._wrapped is not None and self._wrapped.config.is_encoder_decoder)
        if loss_fn is None and not hasattr(self.module, "row_losses") and self._wrapped is None:
            raise InputError(
                f"{type(self.module).__name__} has no row_losses method, and does not wrap exactly one Hugging Face "
                f"model. {LOSS_FN_ADVICE}"
            )

    @cached_property
    def train(self) -> Rows:
        if isinstance(self.datamodule, RowDataModule):
            return self.datamodule.rows("train")
        if (rows := self._from_loader("train")) is None:
            raise InputError(
                "The Trainer has no training rows to score. Give it a datamodule or a module with a "
                "train_dataloader, or call fit first."
            )
        return rows

    @cached_property
    def validation(self) -> Rows | None:
        if isinstance(self.datamodule, RowDataModule):
            return self.datamodule.splits.get("validation")
        return self._from_loader("validation")

    @cached_property
    def tokenizer(self) -> Any:
        """The one that made the rows, if it can be found."""
        owners = (getattr(self.datamodule, "splits", {}).get("train"), self.module, self.datamodule)
        return next((found for owner in owners if (found := getattr(owner, "tokenizer", None)) is not None), None)

    def plan(self, rows: Rows, ids: Sequence[int], one_at_a_time: bool = False) -> Sequence[list[int]]:
        ids, lengths = rows.among(ids)
        batch_size = getattr(rows, "batch_size", None) or getattr(self.datamodule, "batch_size", 8)
        return evaluation_plan(
            ids,
            lengths,
            processes=self.ranks.size,
            batch_size=1 if one_at_a_time else batch_size if lengths is None else None,
            tokens_per_batch=self._tokens,
        )[self.ranks.index]

    def load(self, rows: Rows, ids: Sequence[int]) -> Any:
        """In the Trainer's precision, through the batch-transfer hooks, on the device."""
        before, transfer, after = (
            getattr(self.datamodule if self.datamodule and is_overridden(hook, self.datamodule) else self.module, hook)
            for hook in TRANSFER_HOOKS
        )
        batch = before(self.trainer.precision_plugin.convert_input(rows.batch(ids)), 0)
        return after(transfer(batch, self.trainer.strategy.root_device, 0), 0)

    def losses(self, batch: Any) -> RowLosses:
        with self.trainer.precision_plugin.forward_context():
            if self._loss_fn is not None:
                loss = self._loss_fn(self.module, batch)
                if loss.ndim != 1:
                    raise InputError(
                        f"loss_fn returned shape {tuple(loss.shape)}; return one loss per row, not reduced."
                    )
                return RowLosses(loss, torch.ones_like(loss, dtype=torch.int64))
            row_losses = getattr(self.module, "row_losses", partial(labelled_losses, self._wrapped))
            loss, targets = row_losses(batch)
        return RowLosses(loss / targets.clamp(min=1) if self._reduction == "mean" else loss, targets)

    def targets(self, batch: Any) -> Tensor | None:
        """Each row's number of targets, where the batch's ``labels`` are what its loss comes from."""
        is_labelled = self._loss_fn is None and isinstance(batch, Mapping) and "labels" in batch
        return target_counts(self._wrapped, batch) if is_labelled and self._wrapped is not None else None

    def hidden(self, batch: Any) -> Tensor:
        if not hasattr(self.module, "row_features"):
            return last_hidden(self.module, partial(self.losses, batch), self._wrapped, batch)
        with self.trainer.precision_plugin.forward_context():
            return self.module.row_features(batch).hidden

    def answers(self, rows: Rows, ids: Sequence[int]) -> dict[int, str]:
        """The model's own, by id, on every rank."""
        found: dict[int, str] = {}
        with self.trainer.precision_plugin.forward_context():
            for batch in self.progress(self.plan(rows, ids), "Answering queries"):
                found |= zip(batch, self.module.row_answers(self.load(rows, batch)), strict=False)
        return {row: answer for part in self.ranks.gather(found) for row, answer in part.items()}

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        if hasattr(self.module, "token_masks"):
            return self.module.token_masks(batch)
        return [batch["attention_mask"]] if isinstance(batch, Mapping) and "attention_mask" in batch else []

    def _from_loader(self, split: str) -> Rows | None:
        """The loader that the Trainer has set up; else the one that it would, since it does so only when it is due."""
        attribute, hook = _LOADERS[split]
        loader = getattr(self.trainer, attribute)
        for owner in (self.datamodule, self.module):
            if loader is None and owner is not None and is_overridden(hook, owner):
                if owner is self.datamodule and self.trainer.state.fn != "fit":
                    owner.setup("fit")
                loader = getattr(owner, hook)()
        if loader is None or (isinstance(loader, list | tuple) and not loader):
            return None
        return loader_rows(loader, f"The {split} loader", self.tokenizer)
