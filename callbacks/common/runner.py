"""A Trainer's module and rows, in the form that the method packages take. Neither has to know of this package."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import silent
from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses, Rows
from lightning_lora.datamodules.batching.loaders import JoinedRows, Split, find_loaders, loader_rows
from lightning_lora.datamodules.batching.plans import evaluation_plan
from lightning_lora.datamodules.row import TRANSFER_HOOKS, RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import Reduction
from lightning_lora.models.hf_features import HookedOutputs
from lightning_lora.models.hf_losses import (
    LOSS_FN_ADVICE,
    losses_from_labels,
    move_padding_right,
    self_answered,
    target_counts,
)
from lightning_lora.models.inspection import tuned_model
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import distributed_context

LossFunction = Callable[[LightningModule, Any], Tensor]

_MAX_NEW_TOKENS = 256
_ANSWERS_AT_ONCE = 8


class LightningRunner:
    """Runs the module as a step would, but directly: DDP's wrapper would expect the same calls on every rank."""

    def __init__(
        self,
        trainer: Trainer,
        loss_fn: LossFunction | None = None,
        reduction: Reduction = "sum",
        tokens_per_batch: int | None = None,
        *,
        on_this_rank_only: bool = False,
    ) -> None:
        self.trainer, self.ranks, self.progress = trainer, distributed_context(trainer), progress_bars(trainer)
        if on_this_rank_only:
            self.ranks = DistributedContext(device=self.ranks.device)
            self.progress = silent
        self.module: Any = trainer.lightning_module
        self.model: nn.Module = self.module
        self.datamodule: Any = getattr(trainer, "datamodule", None)
        self._loss_fn, self._reduction = loss_fn, reduction
        self._tokens = tokens_per_batch or (256 if trainer.strategy.root_device.type == "cpu" else 4096)
        self._reads_labels = loss_fn is None and not hasattr(self.module, "row_losses")
        # Callbacks are set up before a module that builds its model in a hook has done so.
        if not any(is_overridden(hook, self.module) for hook in ("setup", "configure_model")):
            self._require_losses()

    @cached_property
    def _wrapped(self) -> Any:
        return tuned_model(self.module)

    @cached_property
    def _is_recurrent(self) -> bool:
        return any(isinstance(layer, nn.RNNBase) for layer in self.model.modules())

    @property
    def has_encoder(self) -> bool:
        return bool(self._wrapped is not None and self._wrapped.config.is_encoder_decoder)

    @property
    def generates(self) -> bool:
        return self._wrapped is None or self._wrapped.can_generate()

    @property
    def is_language_model(self) -> bool:
        return self._wrapped is not None and self.generates

    @cached_property
    def train(self) -> Rows:
        if isinstance(self.datamodule, RowDataModule):
            if self.datamodule.per_process_splits and self.ranks.world_size > 1:
                raise InputError("Each process has only its own clients' files. Set trainer.devices to 1.")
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
        train = self.datamodule.splits.get("train") if isinstance(self.datamodule, RowDataModule) else self.train
        owners = (train, self.module, self.datamodule)
        return next((found for owner in owners if (found := getattr(owner, "tokenizer", None)) is not None), None)

    def answered_rows(self, given: Any, option: str) -> Rows:
        """Further rows, from a ``DataLoader`` or from what the datamodule reads."""
        if isinstance(given, DataLoader):
            return loader_rows(given, option, self.tokenizer, self.ranks)
        if not isinstance(self.datamodule, TextDataModule):
            raise InputError(f"{option} is a file, and the datamodule reads none. Give a DataLoader.")
        table = self.datamodule.read_queries(given, option)
        if len(table.unanswered):
            place = table.table.place(table.unanswered.ids[0])
            raise InputError(f"{table.table.name}, {place}: the row has no answer. Add it, or remove the row.")
        return table.completed({})

    def plan(self, rows: Rows, ids: Sequence[int], one_at_a_time: bool = False) -> Sequence[list[int]]:
        ids, lengths = rows.among(ids)
        batch_size = getattr(rows, "batch_size", None) or getattr(self.datamodule, "batch_size", None) or 8
        plan = partial(
            evaluation_plan,
            processes=self.ranks.world_size,
            batch_size=1 if one_at_a_time else batch_size if lengths is None else None,
            tokens_per_batch=self._tokens,
        )
        parts = rows.by_loader(ids) if isinstance(rows, JoinedRows) else [ids]
        return [batch for part in parts for batch in plan(part, lengths)[self.ranks.rank]]

    def load(self, rows: Rows, ids: Sequence[int]) -> Any:
        """In the Trainer's precision, through the batch-transfer hooks, on the device."""
        data = self.datamodule
        before, transfer, after = (
            getattr(data if data is not None and is_overridden(hook, data) else self.module, hook)
            for hook in TRANSFER_HOOKS
        )
        index = rows.loader_index(ids[0]) if isinstance(rows, JoinedRows) and ids else 0
        batch = before(self.trainer.precision_plugin.convert_input(rows.batch(ids)), index)
        batch = after(transfer(batch, self.trainer.strategy.root_device, index), index)
        return move_padding_right(batch, self.has_encoder) if self._reads_labels else batch

    def losses(self, batch: Any) -> RowLosses:
        self._require_losses()
        # cuDNN cannot differentiate a recurrent layer in evaluation mode.
        kernels = torch.backends.cudnn.flags(enabled=False) if self._is_recurrent else nullcontext()
        with self.trainer.precision_plugin.forward_context(), kernels:
            if self._loss_fn is not None:
                loss = self._loss_fn(self.module, batch)
                if loss.ndim != 1:
                    raise InputError(
                        f"loss_fn returned shape {tuple(loss.shape)}; return one loss per row, not reduced."
                    )
                return RowLosses(loss, torch.ones_like(loss, dtype=torch.int64))
            row_losses = getattr(self.module, "row_losses", partial(losses_from_labels, self._wrapped))
            loss, targets = row_losses(batch)
        return RowLosses(loss / targets.clamp(min=1) if self._reduction == "mean" else loss, targets)

    def targets(self, batch: Any) -> Tensor | None:
        """Each row's number of targets, where the batch's ``labels`` are what its loss comes from."""
        is_labelled = self._loss_fn is None and isinstance(batch, Mapping) and "labels" in batch
        return target_counts(self._wrapped, batch) if is_labelled and self._wrapped is not None else None

    def hidden(self, batch: Any) -> Tensor:
        if not hasattr(self.module, "row_features"):
            return self._overheard(batch).hidden()
        return self.features(batch).hidden

    def features(self, batch: Any) -> RowFeatures:
        if not hasattr(self.module, "row_features"):
            return self._overheard(batch).features()
        with self.trainer.precision_plugin.forward_context():
            return self.module.row_features(batch)

    def logits(self, batch: Any) -> RowLogits:
        if not hasattr(self.module, "row_logits"):
            return self._overheard(batch).logits()
        with self.trainer.precision_plugin.forward_context():
            return self.module.row_logits(batch)

    def self_answered(self, batch: Any) -> Any:
        """With a language model's own answers in place of the rows'. Other models' features need none."""
        with self.trainer.precision_plugin.forward_context():
            if hasattr(self.module, "self_answered"):
                return self.module.self_answered(batch)
            if not (self.is_language_model and isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
                return batch
            most = getattr(self.module, "max_new_tokens", _MAX_NEW_TOKENS)
            return self_answered(self._wrapped, move_padding_right(batch, self.has_encoder), most)

    def answers(self, rows: Rows, ids: Sequence[int], max_new_tokens: int) -> dict[int, tuple[str, bool]]:
        """The model's own answers by id, on every rank, each with whether it was cut at ``max_new_tokens``."""
        found: dict[int, tuple[str, bool]] = {}
        plan = self.plan(rows, ids)
        if hasattr(self.module, "short_answers"):
            # A step of generation costs about as much for one row as for several, however long their prompts are.
            ids, lengths = rows.among(ids)
            plan = evaluation_plan(ids, lengths, processes=self.ranks.world_size, batch_size=_ANSWERS_AT_ONCE)[
                self.ranks.rank
            ]
        with self.trainer.precision_plugin.forward_context():
            for part in self.progress(plan, "Answering queries"):
                batch = self.load(rows, part)
                if hasattr(self.module, "short_answers"):
                    answers = self.module.short_answers(batch, max_new_tokens)
                else:
                    answers = [(answer, False) for answer in self.module.row_answers(batch)]
                found |= {row: answer for row, answer in zip(part, answers, strict=False) if answer is not None}
        return {row: answer for part in self.ranks.all_gather_object(found) for row, answer in part.items()}

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        if hasattr(self.module, "token_masks"):
            return self.module.token_masks(batch)
        entries = batch if isinstance(batch, Mapping) else {}
        masks = [entries["attention_mask"]] if "attention_mask" in entries else []
        if self.has_encoder and "labels" in entries and entries["labels"].ndim == 2:
            masks.append(entries["labels"] != IGNORE_INDEX)
        return masks

    def _overheard(self, batch: Any) -> HookedOutputs:
        return HookedOutputs(self.module, partial(self.losses, batch), self._wrapped, batch)

    def _require_losses(self) -> None:
        if self._reads_labels and self._wrapped is None:
            raise InputError(
                f"{type(self.module).__name__} has no row_losses method, and does not wrap exactly one Hugging Face "
                f"model that is tuned. {LOSS_FN_ADVICE}"
            )

    def _from_loader(self, split: Split) -> Rows | None:
        loaders = find_loaders(self.trainer, split)
        if split == "train" and len(loaders) > 1:
            raise InputError(
                f"There are {len(loaders)} training loaders, whose batches make one step, so a row has no loss of "
                "its own. Score in a Trainer that has one of them as its training loader."
            )
        tokenizer = getattr(self.module, "tokenizer", None) or getattr(self.datamodule, "tokenizer", None)
        return loader_rows(loaders, f"The {split} loader", tokenizer, self.ranks) if loaders else None
