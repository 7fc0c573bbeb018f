"""The datamodule that serves rows of any kind by a plan, and the base class of those that read files.

A *plan* lists an epoch's batches of row ids for each process, as ``batching/plans.py`` describes. An *idle* batch has
no rows of its own, and only keeps its process in step with the others.
"""

import os
import random
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)
from torch.utils.hooks import RemovableHandle

from lightning_lora.compat.lightning import batches_started_in_epoch, is_overridden
from lightning_lora.core.data_settings import TextModel
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.rows import DATA_SAMPLE, Rows, is_same_content
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.datamodules.batching.dataset_rows import Collate, DatasetRows
from lightning_lora.datamodules.batching.plan_loader import plan_loader
from lightning_lora.datamodules.batching.plans import Plan, budget_plan, evaluation_plan, training_plan
from lightning_lora.datamodules.batching.resuming import ExactResuming
from lightning_lora.datamodules.batching.samplers import EpochSampler, SubsetSampler
from lightning_lora.devices.capabilities import CPU
from lightning_lora.errors import InputError
from lightning_lora.runtime.callbacks import ensure_callback
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import require_same

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class RowDataModule(LightningDataModule):
    """Serves any data set in batches that depend only on the seed and the epoch, so that every row keeps its id.

    Args:
        train: Training rows, as a map-style data set or a list.
        validation: Validation rows, as a map-style data set or a list.
        test: Test rows, as a map-style data set or a list.
        collate_fn: Function that makes a batch from a list of items. By default PyTorch's default_collate.
        batch_size: Number of rows in a batch, on each process.
        seed: Random seed for the order of the rows. By default the seed given to seed_everything, or 0.
    """

    def __init__(
        self,
        train: Dataset[Any] | Sequence[Any] | None = None,
        validation: Dataset[Any] | Sequence[Any] | None = None,
        test: Dataset[Any] | Sequence[Any] | None = None,
        *,
        collate_fn: Collate | None = None,
        batch_size: int = 8,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        require_between("data.seed", seed or 0, 0, 2**32 - 1)
        self.batch_size = batch_size
        self.tokens_per_batch: int | None = None
        """A limit on a batch's tokens that replaces ``batch_size``, for subclasses whose rows have lengths."""
        self._samplers: OrderedDict[int, EpochSampler] = OrderedDict()
        self.per_process_splits: set[str] = set()
        """The splits of which each process has different rows."""
        self._skips_validation = False
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", "0")) if seed is None else seed
        given = {"train": train, "validation": validation, "test": test}
        self.splits: dict[str, Rows] = {
            split: DatasetRows(dataset, collate_fn) for split, dataset in given.items() if dataset is not None
        }
        self._resumed_state: dict[str, Any] | None = None

    @staticmethod
    def wrap(datamodule: LightningDataModule) -> "RowDataModule":
        """Return a ``RowDataModule`` with another datamodule's data sets, collate functions, batch size and hooks.

        The hooks that are taken over are those that transfer a batch to the device.
        """
        return _WrappedDataModule(datamodule)

    def rows(self, split: str, epoch: int | None = None) -> Rows:
        """Return a split's rows, or raise ``InputError`` if it was not given. ``predict`` falls back on the test rows.

        For ``train`` these are the rows that the installed samplers select for ``epoch``.
        """
        if split == "predict" and split not in self.splits and "test" in self.splits:
            split = "test"
        if split not in self.splits:
            raise InputError(f"data.{split} is not set; give the {split} rows.")
        rows = self.splits[split]
        if split == "train":
            for sampler in self._samplers.values():
                rows = sampler.select_rows(rows, epoch)
        return rows

    def provenance(self) -> dict[str, Any]:
        """Return the entries with which a result records the data that made it."""
        if "train" not in self.splits:
            return {}
        return {"data_fingerprint": self.rows("train").fingerprint, **self._content_sample_entry}

    def use_sampler(self, sampler: EpochSampler) -> RemovableHandle:
        """Let ``sampler`` choose the training rows or batches, until the returned handle is removed.

        The handle is also a context manager, which removes the sampler on leaving the block.
        """
        handle = RemovableHandle(self._samplers)
        self._samplers[handle.id] = sampler
        return handle

    def training_on(self, ids: Sequence[int]) -> RemovableHandle:
        """Return a context manager within which only the training rows with these ids are used."""
        return self.use_sampler(SubsetSampler(ids))

    @contextmanager
    def skipping_validation(self) -> Iterator[None]:
        """Give ``Trainer.validate`` one idle batch in place of the validation rows, within this context.

        This is for a ``validate`` that is called only to run the callbacks, as for scoring influence.
        """
        with ExitStack() as changes:
            set_temporarily(changes, self, "_skips_validation", True)
            yield

    def plan(self, epoch: int) -> Plan:
        """Return an epoch's training batches for each process, as lists of row ids."""
        # Of the samplers that make plans, the one that was installed last decides.
        for sampler in reversed(self._samplers.values()):
            if (plan := sampler.plan(epoch)) is not None:
                return plan
        return self.plan_rows(self.rows("train", epoch), self.seed, epoch, self._world_size)

    def plan_rows(self, rows: Rows, seed: int, epoch: int, processes: int) -> Plan:
        """Return training batches of any ``rows`` for each process, with the datamodule's batch size or token limit."""
        for sampler in reversed(self._samplers.values()):
            if (plan := sampler.plan_rows(rows, seed, epoch, processes)) is not None:
                return plan
        if self.tokens_per_batch and rows.lengths is not None:
            return budget_plan(
                rows.ids,
                rows.lengths,
                tokens_per_batch=self.tokens_per_batch,
                processes=processes,
                seed=seed,
                epoch=epoch,
            )
        return training_plan(
            rows.ids,
            rows.lengths,
            batch_size=self.batch_size,
            processes=processes,
            accumulation=self.trainer.accumulate_grad_batches if self.trainer else 1,
            seed=seed,
            epoch=epoch,
        )

    def train_dataloader(self) -> DataLoader[Any]:
        if getattr(self.trainer, "overfit_batches", 0):
            raise InputError("trainer.overfit_batches is not supported. Train on a few rows, as data.max_rows does.")
        if self.trainer is not None:
            ensure_callback(self.trainer, ExactResuming)
        epoch = self.trainer.current_epoch if self.trainer else 0
        length = len(self.plan(epoch)[self._rank])
        return plan_loader(self.rows("train", epoch), self._batches_left, length, self._device)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        # With one file for each federated client, the processes have different rows, and cannot validate together.
        if "validation" in self.per_process_splits and self.trainer is not None:
            if self.trainer.state.fn == TrainerFn.FITTING:
                return []
            if self.trainer.world_size > 1:
                raise InputError("Each process has its own clients' validation rows. Set trainer.devices to 1.")
        if (self._skips_validation or "validation" not in self.splits) and self.trainer is not None:
            if self.trainer.state.fn == TrainerFn.FITTING:
                return []
            # Lightning calls no hook of an empty loop, so it gets one idle batch for the callbacks to run.
            if not self._skips_validation:
                rank_zero_info("There are no validation rows, so there is no validation loss.")
            return plan_loader(self.rows("train"), lambda _: [[]], 1)
        return self._evaluation_loader("validation")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return everything that the plan depends on, so that a resumed run can check that it is unchanged."""
        trainer = self.trainer
        state: dict[str, Any] = {
            "seed": self.seed,
            "data_fingerprint": self.rows("train").fingerprint if "train" in self.splits else None,
            "update": [self.batch_size, trainer.world_size, trainer.accumulate_grad_batches] if trainer else None,
        }
        if self.tokens_per_batch:
            state["tokens_per_batch"] = self.tokens_per_batch
        return state | self._content_sample_entry

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == TrainerFn.FITTING:
            self.seed = state_dict["seed"]
            self._resumed_state = state_dict
        if self.trainer is not None:
            ensure_callback(self.trainer, ExactResuming)

    @property
    def _content_sample_entry(self) -> dict[str, str]:
        """The metadata entry with a digest of some of the training rows, if they are the user's own data set.

        The fingerprint of such a data set covers only its type and its length. For other rows the dict is empty.
        """
        sample = self.rows("train").content_sample if "train" in self.splits else None
        return {} if sample is None else {DATA_SAMPLE: sample}

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else CPU

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _batches_left(self, epoch: int) -> Sequence[list[int]]:
        """Return this process's batches for an epoch, without those that were trained before the checkpoint.

        Lightning resumes an epoch by counting on from where it was, and would otherwise get its first batches again.
        """
        batches = self.plan(epoch)[self._rank]
        resumed = self._resumed_state
        self._resumed_state = None
        if resumed is None or self.trainer is None:
            return batches
        done = batches_started_in_epoch(self.trainer)
        now = self.state_dict()
        resumed = dict(resumed)
        has_same_content = is_same_content(resumed.pop(DATA_SAMPLE, None), now.pop(DATA_SAMPLE, None))
        if done and not (has_same_content and resumed == now):
            raise InputError(
                "The checkpoint is from the middle of an epoch, and the training rows or their batches have changed "
                "since. Restore data.train, data.batch_size, trainer.devices and trainer.accumulate_grad_batches "
                "(and data.tokens_per_batch, if it was set), or start a new run from the adapter with model.adapter."
            )
        return batches[done:]

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        rows = self.rows(split)
        batches = evaluation_plan(
            rows.ids,
            rows.lengths,
            processes=self._world_size,
            batch_size=None if self.tokens_per_batch else self.batch_size,
            tokens_per_batch=self.tokens_per_batch,
        )[self._rank]
        random.Random(0).shuffle(batches)  # Otherwise limit_val_batches would see only the longest rows.
        return plan_loader(rows, lambda _: batches, len(batches), self._device)


class FileDataModule(RowDataModule, ABC):
    """A datamodule that reads files. It tokenises them only once it has a model, whose tokenizer and limits apply."""

    @abstractmethod
    def check_sources(self, needed: str) -> None:
        """Raise ``InputError`` if a file is missing or the ``needed`` split was not given. This needs no model."""

    @abstractmethod
    def load_for(self, module: LightningModule | TextModel | None) -> None:
        """Read and tokenise every split with the tokenizer and limits of ``module``, unless that is done already."""

    def setup(self, stage: str | None = None) -> None:
        self.load_for(self.trainer.lightning_module if self.trainer else None)
        if self.trainer is None:
            return
        for split in ("train", "validation", "test", "predict"):
            is_shared = split in self.splits and split not in self.per_process_splits
            digest = self.splits[split].fingerprint if is_shared else None
            require_same(self.trainer, digest, f"data.{split}", "Give every machine the same files and tokenizer.")


def reading_progress(trainer: Trainer | None) -> Progress:
    """Return the progress bars to show while files are read and tokenised, which are none outside a Trainer."""
    return progress_bars(trainer) if trainer else silent


class _WrappedDataModule(RowDataModule):
    """The result of ``RowDataModule.wrap``."""

    def __init__(self, datamodule: LightningDataModule) -> None:
        super().__init__()
        self._wrapped = datamodule
        hooks = {"test": "test_dataloader", "validation": "val_dataloader", "train": "train_dataloader"}
        hooks = {split: hook for split, hook in hooks.items() if is_overridden(hook, datamodule)}
        datamodule.prepare_data()
        datamodule.setup("fit")
        if "test" in hooks:
            datamodule.setup("test")
        for split, hook in hooks.items():
            loader = getattr(datamodule, hook)()
            if not _takes_every_row_once(loader):
                raise InputError(
                    f"{type(datamodule).__name__}.{hook} does not return one DataLoader that has a batch_size and "
                    "takes every row once. Give RowDataModule its rows, as a Subset if need be, and its collate_fn."
                )
            self.splits[split] = DatasetRows(loader.dataset, loader.collate_fn)
            self.batch_size = loader.batch_size  # The training loader comes last, so its batch size is kept.
        for hook in TRANSFER_HOOKS:
            if is_overridden(hook, datamodule):
                setattr(self, hook, getattr(datamodule, hook))

    def setup(self, stage: str) -> None:
        self._wrapped.trainer = self.trainer


def _takes_every_row_once(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or loader.batch_size is None or not isinstance(loader.dataset, Sized):
        return False
    sampler = loader.sampler
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement and len(sampler) == len(loader.dataset)
    return isinstance(sampler, SequentialSampler | DistributedSampler)
