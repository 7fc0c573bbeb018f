"""The datamodule that serves plans, over rows of any kind."""

import os
import random
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence, Sized
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)
from torch.utils.hooks import RemovableHandle

from lightning_lora.core.data_settings import TextModel
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.rows import DATA_SAMPLE, Rows, is_same_content
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.datamodules.batching.loaders import Collate, DatasetRows
from lightning_lora.datamodules.batching.plan_loader import plan_loader
from lightning_lora.datamodules.batching.plans import Plan, budget_plan, evaluation_plan, training_plan
from lightning_lora.datamodules.batching.resuming import ExactResuming
from lightning_lora.datamodules.batching.samplers import EpochSampler, SubsetSampler
from lightning_lora.errors import InputError
from lightning_lora.runtime.callbacks import ensure_callback
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import require_same

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class RowDataModule(LightningDataModule):
    """Serves rows by a plan that depends only on the seed and the epoch, so that every row keeps its id.

    Args:
        train: A map-style data set.
        validation: Another, for validation.
        test: Another, for testing.
        collate_fn: Makes a batch from a list of items. By default PyTorch's.
        batch_size: Rows per batch, on each process.
        seed: Orders the rows. By default the one given to seed_everything, or 0.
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
        """A budget that replaces ``batch_size``, for subclasses whose rows have lengths."""
        self._samplers: OrderedDict[int, EpochSampler] = OrderedDict()
        self.per_process_splits: set[str] = set()
        """The splits of which each process has other rows."""
        self.skips_validation = False
        """Serve ``Trainer.validate`` one idle batch, for a run that is only there for its callbacks."""
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", "0")) if seed is None else seed
        given = {"train": train, "validation": validation, "test": test}
        self.splits: dict[str, Rows] = {
            split: DatasetRows(dataset, collate_fn) for split, dataset in given.items() if dataset is not None
        }
        self._resumed: dict[str, Any] | None = None

    @staticmethod
    def wrap(datamodule: LightningDataModule) -> "RowDataModule":
        """Take over a datamodule's data sets, collate functions, batch size and batch-transfer hooks."""
        return _Wrapper(datamodule)

    def rows(self, split: str, epoch: int | None = None) -> Rows:
        """The rows in use of a split that has to be there. The test rows stand in for ``predict``."""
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
        """What a result should record about the data that made it."""
        return {"data_fingerprint": self.rows("train").fingerprint, **self._sample} if "train" in self.splits else {}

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

    def plan(self, epoch: int) -> Plan:
        """For each process, the epoch's training batches as lists of row ids."""
        for sampler in reversed(self._samplers.values()):
            if (plan := sampler.plan(epoch)) is not None:
                return plan
        return self.plan_rows(
            self.rows("train", epoch), self.seed, epoch, self.trainer.world_size if self.trainer else 1
        )

    def plan_rows(self, rows: Rows, seed: int, epoch: int, processes: int) -> Plan:
        ids, lengths, trainer = rows.ids, rows.lengths, self.trainer
        if (tokens := self.tokens_per_batch) and lengths is not None:
            return budget_plan(ids, lengths, tokens_per_batch=tokens, processes=processes, seed=seed, epoch=epoch)
        return training_plan(
            ids,
            lengths,
            batch_size=self.batch_size,
            processes=processes,
            accumulation=trainer.accumulate_grad_batches if trainer else 1,
            seed=seed,
            epoch=epoch,
        )

    def train_dataloader(self) -> DataLoader[Any]:
        if getattr(self.trainer, "overfit_batches", 0):
            raise InputError("trainer.overfit_batches is not supported. Train on a few rows, as data.max_rows does.")
        if self.trainer is not None:
            ensure_callback(self.trainer, ExactResuming)
        epoch = self.trainer.current_epoch if self.trainer else 0
        return plan_loader(self.rows("train", epoch), self._batches_left, len(self.plan(epoch)[self._rank]))

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        if "validation" in self.per_process_splits and self.trainer is not None:
            if self.trainer.state.fn == TrainerFn.FITTING:
                return []
            if self.trainer.world_size > 1:
                raise InputError("Each process has its own clients' validation rows. Set trainer.devices to 1.")
        if (self.skips_validation or "validation" not in self.splits) and self.trainer is not None:
            if self.trainer.state.fn == TrainerFn.FITTING:
                return []
            # Lightning calls no hook of an empty loop, and scoring needs no validation rows.
            if not self.skips_validation:
                rank_zero_info("There are no validation rows, so there is no validation loss.")
            return plan_loader(self.rows("train"), lambda _: [[]], 1)
        return self._evaluation_loader("validation")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """What the plan depends on."""
        trainer, rows = self.trainer, self.rows("train").fingerprint if "train" in self.splits else None
        split = [self.batch_size, trainer.world_size, trainer.accumulate_grad_batches] if trainer else None
        budget = {"tokens_per_batch": self.tokens_per_batch} if self.tokens_per_batch else {}
        return {"seed": self.seed, "data_fingerprint": rows, "update": split} | budget | self._sample

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == TrainerFn.FITTING:
            self.seed, self._resumed = state_dict["seed"], state_dict
        if self.trainer is not None:
            ensure_callback(self.trainer, ExactResuming)

    @property
    def _sample(self) -> dict[str, str]:
        """The entry that identifies a user's own data set, whose fingerprint has only its type and length."""
        sample = self.rows("train").content_sample if "train" in self.splits else None
        return {} if sample is None else {DATA_SAMPLE: sample}

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    def _batches_left(self, epoch: int) -> Sequence[list[int]]:
        """Lightning resumes an epoch by counting on from where it was, and would be served its first batches again."""
        batches, resumed, self._resumed = self.plan(epoch)[self._rank], self._resumed, None
        if resumed is None or self.trainer is None:
            return batches
        done = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        now, resumed = self.state_dict(), dict(resumed)
        has_same_content = is_same_content(resumed.pop(DATA_SAMPLE, None), now.pop(DATA_SAMPLE, None))
        if done and not (has_same_content and resumed == now):
            raise InputError(
                "The checkpoint is from the middle of an epoch, and the training rows or their batches have changed "
                "since. Restore data.train, data.batch_size, trainer.devices and trainer.accumulate_grad_batches "
                "(and data.tokens_per_batch, if it was set), or start a new run from the adapter with model.adapter."
            )
        return batches[done:]

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        rows, processes = self.rows(split), self.trainer.world_size if self.trainer else 1
        tokens = self.tokens_per_batch
        batches = evaluation_plan(
            rows.ids,
            rows.lengths,
            processes=processes,
            batch_size=None if tokens else self.batch_size,
            tokens_per_batch=tokens,
        )[self._rank]
        random.Random(0).shuffle(batches)  # Or limit_val_batches would see the longest rows alone.
        return plan_loader(rows, lambda _: batches, len(batches))


class FileDataModule(RowDataModule, ABC):
    """Reads the user's files, and makes its rows once it has a model, whose tokenizer and limits decide how."""

    @abstractmethod
    def check_sources(self, needed: str) -> None:
        """Refuse at once, with no model at hand, if a file is missing or the ``needed`` split was not given."""

    @abstractmethod
    def load_for(self, module: LightningModule | TextModel | None) -> None:
        """Read and tokenise every split, with the tokenizer and within the limits of ``module``. Idempotent."""

    def setup(self, stage: str | None = None) -> None:
        self.load_for(self.trainer.lightning_module if self.trainer else None)
        if self.trainer is None:
            return
        for split in ("train", "validation", "test", "predict"):
            found = self.splits[split].fingerprint if split in self.splits.keys() - self.per_process_splits else None
            require_same(self.trainer, found, f"data.{split}", "Give every machine the same files and tokenizer.")

    @property
    def _progress(self) -> Progress:
        return progress_bars(self.trainer) if self.trainer else silent

    @property
    def _is_first(self) -> bool:
        return self.trainer is None or self.trainer.is_global_zero


class _Wrapper(RowDataModule):
    def __init__(self, datamodule: LightningDataModule) -> None:
        super().__init__()
        self._wrapped = datamodule
        hooks = {"test": "test_dataloader", "validation": "val_dataloader", "train": "train_dataloader"}
        hooks = {split: hook for split, hook in hooks.items() if is_overridden(hook, datamodule)}
        datamodule.prepare_data()
        for stage in ("fit", "test") if "test" in hooks else ("fit",):
            datamodule.setup(stage)
        for split, hook in hooks.items():
            loader = getattr(datamodule, hook)()
            if not _takes_every_row_once(loader):
                raise InputError(
                    f"{type(datamodule).__name__}.{hook} does not return one DataLoader that has a batch_size and "
                    "takes every row once. Give RowDataModule its rows, as a Subset if need be, and its collate_fn."
                )
            self.splits[split] = DatasetRows(loader.dataset, loader.collate_fn)
            self.batch_size = loader.batch_size  # The training loader comes last.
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
