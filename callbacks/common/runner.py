"""Running a Trainer's module on rows (examples) outside the Trainer's own loops, as scoring and selection need."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.module_adapters import Answer, LossFunction, adapt_module
from lightning_lora.compat.lightning import is_overridden
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import silent
from lightning_lora.core.rows import RowFeatures, RowLogits, RowLosses, Rows
from lightning_lora.datamodules.batching.dataset_rows import DatasetRows, JoinedRows
from lightning_lora.datamodules.batching.loaders import Split, find_loaders, loader_rows
from lightning_lora.datamodules.batching.plans import evaluation_plan
from lightning_lora.datamodules.row import TRANSFER_HOOKS, RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.devices.activations import activation_bytes_per_token, tokens_that_fit
from lightning_lora.devices.capabilities import free_memory
from lightning_lora.devices.transfers import sendable
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import Reduction, map_batches
from lightning_lora.models.inspection import tuned_model
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import distributed_context

_TOKENS_PER_BATCH_ON_CPU = 256
_TOKENS_PER_BATCH_IN_SHARED_MEMORY = 4096
_SHARE_FOR_ACTIVATIONS = 1 / 3
_SHARE_FOR_RESULTS = 1 / 16
"""The shares of an accelerator's free memory for a batch's activations, and for its results, such as gradients."""
_ROWS_PER_BATCH_OF_UNKNOWN_LENGTH = 8
_ROWS_PER_GENERATION = 8


class LightningRunner:
    """The Trainer's module and rows behind the interface ``ModelRunner``, which knows nothing of Lightning.

    The module runs as it would in a step, with the Trainer's precision and the batch-transfer hooks. It is called
    directly, because DDP's wrapper would expect the same calls on every rank.

    Args:
        trainer: A Trainer that has been given its module.
        loss_fn: The user's loss per row, which takes the place of the module's.
        reduction: Whether a row's loss is the sum or the mean over its targets.
        tokens_per_batch: The most tokens in a batch, padding included. By default 256 on a CPU, and on an
            accelerator as many as fit in its memory.
        on_this_rank_only: Whether this process works alone, on all the rows that it is given and with no progress bar.
            By default the ranks divide the rows among them, and must all make the same calls.
        for_attribution: Whether the rows' gradients are for scoring influence.

    Attributes:
        adapter: The interface to the module, which is the same for this package's modules and for others. It has
            nothing to do with a LoRA adapter.
        module: The Trainer's module.
        model: The same module, under the name that ``ModelRunner`` requires.
    """

    def __init__(
        self,
        trainer: Trainer,
        loss_fn: LossFunction | None = None,
        reduction: Reduction = "sum",
        tokens_per_batch: int | None = None,
        *,
        on_this_rank_only: bool = False,
        for_attribution: bool = False,
    ) -> None:
        self.trainer = trainer
        self.ranks = distributed_context(trainer)
        self.progress = progress_bars(trainer)
        if on_this_rank_only:
            self.ranks = DistributedContext(device=self.ranks.device)
            self.progress = silent
        self.module: LightningModule = trainer.lightning_module
        self.model: nn.Module = self.module
        self.datamodule: LightningDataModule | None = getattr(trainer, "datamodule", None)
        # The plugin is looked up for each pass, because the module may still replace it when it is set up.
        self.adapter = adapt_module(
            self.module, loss_fn, reduction, lambda: trainer.precision_plugin.forward_context(), for_attribution
        )
        self._chosen_tokens_per_batch = tokens_per_batch
        # Callbacks are set up before the module is, so a model that is built in a hook can only be checked later.
        if not any(is_overridden(hook, self.module) for hook in ("setup", "configure_model")):
            self.adapter.require_losses()

    @property
    def generates(self) -> bool:
        """Whether the model may generate text. This is false only for a Hugging Face model that cannot generate."""
        return self.adapter.generates

    @property
    def is_language_model(self) -> bool:
        """Whether the model is a Hugging Face model that generates text."""
        return self.adapter.is_language_model

    @cached_property
    def train(self) -> Rows:
        """The training rows, from the datamodule or else from the Trainer's training loader."""
        if isinstance(self.datamodule, RowDataModule):
            if self.datamodule.per_process_splits and self.ranks.world_size > 1:
                raise InputError(
                    "Each process has only its own clients' files, and not all rows. Set trainer.devices to 1."
                )
            return self._with_class_names(self.datamodule.rows("train"))
        rows = self._rows_of_loaders("train")
        if rows is None:
            raise InputError(
                "The Trainer has no training rows to score. Give it a datamodule or a module with a "
                "train_dataloader, or call fit first."
            )
        return rows

    @cached_property
    def validation(self) -> Rows | None:
        """The validation rows, from the datamodule or else from the Trainer's validation loaders, if there are any."""
        if isinstance(self.datamodule, RowDataModule):
            rows = self.datamodule.splits.get("validation")
            return None if rows is None else self._with_class_names(rows)
        return self._rows_of_loaders("validation")

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the training rows, the module or the datamodule, or ``None`` if none of them has one."""
        train = self.datamodule.splits.get("train") if isinstance(self.datamodule, RowDataModule) else self.train
        tokenizers = (getattr(owner, "tokenizer", None) for owner in (train, self.module, self.datamodule))
        return next((tokenizer for tokenizer in tokenizers if tokenizer is not None), None)

    @property
    def class_names(self) -> dict[float, str]:
        """The names that a Hugging Face classifier has for its classes, by their numbers."""
        model = tuned_model(self.module)  # The adapter would remember that a model which is not built yet is missing.
        names = {} if model is None or model.config.num_labels < 2 else model.config.id2label or {}
        return {number: str(name).removeprefix("LABEL_") for number, name in names.items()}

    def rows_of_loader(self, loader: Any, option: str) -> Rows:
        """Return the rows of a ``DataLoader`` that the user gave as this option."""
        return self._with_class_names(loader_rows(loader, option, self.tokenizer, self.ranks))

    def answered_rows(self, given: Any, option: str) -> Rows:
        """Read rows that are not part of the datamodule's splits, and require each of them to have an answer.

        Args:
            given: A ``DataLoader``, or any source of rows that the datamodule can read.
            option: The name of the option that ``given`` came from, for error messages.
        """
        if isinstance(given, DataLoader):
            return self.rows_of_loader(given, option)
        if not isinstance(self.datamodule, TextDataModule):
            raise InputError(
                f"{option} is not a DataLoader, and the Trainer has no lightning_lora datamodule that reads files or "
                "tables. Give a DataLoader."
            )
        queries = self.datamodule.read_queries(given, option)
        queries.require_answers()
        return queries.completed({})  # The argument would hold the model's answers to unanswered rows.

    def activation_bytes(self, rows: Rows) -> int:
        """Estimate the memory that the activations of the largest batch of ``rows`` take, or 0 if that is not known."""
        if rows.lengths is None or not len(rows):
            return 0
        longest = int(max(rows.lengths))
        tokens = max(longest, min(self._tokens_per_batch, longest * len(rows)))
        return tokens * activation_bytes_per_token(self.model)

    def plan(
        self, rows: Rows, ids: Sequence[int], one_at_a_time: bool = False, bytes_per_row: int = 0
    ) -> Sequence[list[int]]:
        """Return this rank's batches of the ids. All ranks get the same number of batches, so some may be empty.

        ``bytes_per_row`` is the size of a row's result, which on an accelerator limits the rows in a batch.
        """
        ids, lengths = rows.ids_and_lengths(ids)
        batch_size = None  # Rows of known lengths are batched by their number of tokens.
        if one_at_a_time:
            batch_size = 1
        elif lengths is None:
            own_size = getattr(rows, "batch_size", None) or getattr(self.datamodule, "batch_size", None)
            batch_size = own_size or _ROWS_PER_BATCH_OF_UNKNOWN_LENGTH
        if bytes_per_row and self._free_device_bytes is not None:
            fitting_rows = max(1, int(_SHARE_FOR_RESULTS * self._free_device_bytes / bytes_per_row))
            batch_size = min(batch_size or fitting_rows, fitting_rows)
        batches: list[list[int]] = []
        # Each of several loaders has its own collate function, so their rows cannot share a batch.
        ids_by_loader = rows.by_loader(ids) if isinstance(rows, JoinedRows) else [ids]
        for loader_ids in ids_by_loader:
            plans = evaluation_plan(
                loader_ids,
                lengths,
                processes=self.ranks.world_size,
                batch_size=batch_size,
                tokens_per_batch=self._tokens_per_batch,
            )
            batches += plans[self.ranks.rank]
        return batches

    def load(self, rows: Rows, ids: Sequence[int]) -> Any:
        """Return the batch of these ids in the Trainer's precision, moved to the device by the batch-transfer hooks."""
        before_transfer, transfer, after_transfer = map(self._transfer_hook, TRANSFER_HOOKS)
        loader_index = rows.loader_index(ids[0]) if isinstance(rows, JoinedRows) and ids else 0
        batch = self.trainer.precision_plugin.convert_input(sendable(rows.batch(ids)))
        batch = before_transfer(batch, loader_index)
        batch = transfer(batch, self.trainer.strategy.root_device, loader_index)
        batch = after_transfer(batch, loader_index)
        return self.adapter.prepare_batch(batch)

    def losses(self, batch: Any) -> RowLosses:
        """Return each row's loss and its number of targets, both of shape ``(rows,)``."""
        return self.adapter.losses(batch)

    def hidden(self, batch: Any) -> Tensor:
        """Return the last hidden state at the position that predicts the first target, of shape ``(rows, width)``."""
        return self.adapter.hidden(batch)

    def features(self, batch: Any) -> RowFeatures:
        """Return each row's hidden states and the model's uncertainty about it."""
        return self.adapter.features(batch)

    def logits(self, batch: Any) -> RowLogits:
        """Return the logits that predict each row's targets."""
        return self.adapter.logits(batch)

    def self_answered(self, batch: Any) -> Any:
        """Return the batch with a language model's own generated answers in place of its targets.

        If the model is not a language model, the batch is returned unchanged.
        """
        return self.adapter.self_answered(batch)

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        """Return a mask of shape ``(rows, tokens)``, false on padding, for each sequence that the model reads."""
        return self.adapter.token_masks(batch)

    def answers(self, rows: Rows, ids: Sequence[int], max_new_tokens: int) -> dict[int, Answer]:
        """Return the model's own answers by id, on every rank, each with whether it was cut at ``max_new_tokens``."""
        if self.adapter.limits_answers:  # The answers are generated token by token.
            # A step of generation costs about as much for one row as for several, however long their prompts are.
            ids, lengths = rows.ids_and_lengths(ids)
            plans = evaluation_plan(ids, lengths, processes=self.ranks.world_size, batch_size=_ROWS_PER_GENERATION)
            plan: Sequence[list[int]] = plans[self.ranks.rank]
        else:
            plan = self.plan(rows, ids)
        own: dict[int, Answer] = {}
        with self.trainer.precision_plugin.forward_context():
            batches = self.progress(plan, "Answering queries")
            for batch_ids, answers in map_batches(
                self, rows, batches, lambda _, batch: self.adapter.answers(batch, max_new_tokens)
            ):
                # A batch with no ids holds a stand-in row, whose answer `zip` drops.
                own |= {row: answer for row, answer in zip(batch_ids, answers, strict=False) if answer is not None}
        return {row: answer for part in self.ranks.all_gather_object(own) for row, answer in part.items()}

    @cached_property
    def _free_device_bytes(self) -> int | None:
        """The least free memory of any rank's accelerator. All ranks plan with the same figure."""
        device = self.trainer.strategy.root_device
        if (own := free_memory(device)) is None:
            return None
        return min(self.ranks.all_gather_object(own))

    @cached_property
    def _tokens_per_batch(self) -> int:
        if self._chosen_tokens_per_batch is not None:
            return self._chosen_tokens_per_batch
        if self.trainer.strategy.root_device.type == "cpu":
            return _TOKENS_PER_BATCH_ON_CPU
        if self._free_device_bytes is None:
            return _TOKENS_PER_BATCH_IN_SHARED_MEMORY
        return tokens_that_fit(_SHARE_FOR_ACTIVATIONS * self._free_device_bytes, activation_bytes_per_token(self.model))

    def _transfer_hook(self, name: str) -> Callable[..., Any]:
        """Return the datamodule's hook of this name if it overrides it, and else the module's, as Lightning does."""
        if self.datamodule is not None and is_overridden(name, self.datamodule):
            return getattr(self.datamodule, name)
        return getattr(self.module, name)

    def _rows_of_loaders(self, split: Split) -> Rows | None:
        loaders = find_loaders(self.trainer, split)
        if not loaders:
            return None
        if split == "train" and len(loaders) > 1:
            raise InputError(
                f"There are {len(loaders)} training loaders, whose batches make one step, so a row has no loss of "
                "its own. Score in a Trainer that has one of them as its training loader."
            )
        tokenizer = getattr(self.module, "tokenizer", None) or getattr(self.datamodule, "tokenizer", None)
        return self._with_class_names(loader_rows(loaders, f"The {split} loader", tokenizer, self.ranks))

    def _with_class_names(self, rows: Rows) -> Rows:
        """Let the rows of a user's own data set show their labels by the names that the model has for them."""
        for part in rows.parts if isinstance(rows, JoinedRows) else [rows]:
            if isinstance(part, DatasetRows):
                part.class_names = self.class_names
        return rows
