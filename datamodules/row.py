"""The datamodule that serves plans, over rows of any kind."""

import os
from collections.abc import Callable, Sequence, Sized
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from lightning_lora.datamodules.loading import plan_loader
from lightning_lora.datamodules.plans import Plan, evaluation_plan, training_plan
from lightning_lora.errors import InputError, require_between, require_positive
from lightning_lora.files import fingerprint
from lightning_lora.rows import Rows

Collate = Callable[[list[Any]], Any]


class DatasetRows(Rows):
    """A map-style data set, whose indices are the ids. Its batches are what its collate function makes of them."""

    def __init__(self, dataset: Dataset[Any] | Sequence[Any], collate_fn: Collate | None) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or len(dataset) == 0:
            raise InputError(
                f"Cannot take rows from this {type(dataset).__name__}; give a map-style data set with rows."
            )
        self._dataset, self._collate = dataset, collate_fn or default_collate
        self.ids, self.lengths = range(len(dataset)), None
        self.fingerprint = fingerprint(type(dataset).__name__, str(len(dataset)))

    def batch(self, ids: Sequence[int]) -> Any:
        # There is no telling how to blank a foreign batch, so an idle one repeats a row, as DistributedSampler does.
        return self._collate([self._dataset[row] for row in ids or [0]])


class RowDataModule(LightningDataModule):
    """Serves rows by a plan that depends only on the seed and the epoch, so that every row keeps its id.

    Args:
        train: A map-style data set.
        validation: Another, for validation.
        test: Another, for testing.
        collate_fn: Makes a batch from a list of items. By default PyTorch's.
        batch_size: Rows per batch, on each process.
        seed: Orders the rows. By default the one given to seed_everything, or 0.

    Attributes:
        splits: The rows of ``train``, ``validation`` and ``test``, as far as they were given.
    """

    def __init__(
        self,
        train: Dataset[Any] | Sequence[Any] | None = None,
        validation: Dataset[Any] | Sequence[Any] | None = None,
        test: Dataset[Any] | Sequence[Any] | None = None,
        collate_fn: Collate | None = None,
        batch_size: int = 8,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        require_between("data.seed", seed or 0, 0, 2**32 - 1)
        self.batch_size = batch_size
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", "0")) if seed is None else seed
        given = {"train": train, "validation": validation, "test": test}
        self.splits: dict[str, Rows] = {
            split: DatasetRows(dataset, collate_fn) for split, dataset in given.items() if dataset is not None
        }
        self._position = {"epoch": 0, "batches": 0, "of": 0}
        self._resumed = {"epoch": 0, "batches": 0}

    @staticmethod
    def wrap(datamodule: LightningDataModule) -> "RowDataModule":
        """Take over the data sets, the collate functions and the batch size of a datamodule's loaders."""
        datamodule.prepare_data()
        hooks = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}
        hooks = {split: hook for split, hook in hooks.items() if is_overridden(hook, datamodule)}
        for stage in ("fit", "test") if "test" in hooks else ("fit",):
            datamodule.setup(stage)
        wrapper = RowDataModule()
        for split, hook in reversed(hooks.items()):  # The training loader's batch size is the one that stays.
            loader = getattr(datamodule, hook)()
            if not isinstance(loader, DataLoader) or loader.batch_size is None:
                raise InputError(
                    f"{type(datamodule).__name__}.{hook} does not return one DataLoader with a batch_size. "
                    "Pass its data set and collate function to RowDataModule instead."
                )
            wrapper.splits[split] = DatasetRows(loader.dataset, loader.collate_fn)
            wrapper.batch_size = loader.batch_size
        return wrapper

    def rows(self, split: str) -> Rows:
        """The rows of a split that has to be there."""
        if split not in self.splits:
            raise InputError(f"data.{split} is not set; give the {split} rows.")
        return self.splits[split]

    def read_queries(self, source: str) -> Rows:
        """Further rows from a file, read as the splits were."""
        raise InputError(
            f"influence.queries is {source!r}, but {type(self).__name__} reads no files. "
            "Give the queries as its validation rows."
        )

    def provenance(self) -> dict[str, Any]:
        """What a result should record about the data that made it."""
        return {"data_fingerprint": self.rows("train").fingerprint}

    def plan(self, epoch: int) -> Plan:
        """For each process, the epoch's training batches as lists of row ids."""
        rows, trainer = self.rows("train"), self.trainer
        return training_plan(
            rows.ids,
            rows.lengths,
            batch_size=self.batch_size,
            processes=trainer.world_size if trainer else 1,
            accumulation=trainer.accumulate_grad_batches if trainer else 1,
            seed=self.seed,
            epoch=epoch,
        )

    def train_dataloader(self) -> DataLoader[Any]:
        epoch = self.trainer.current_epoch if self.trainer else 0
        return plan_loader(self.rows("train"), self._training_batches, self._batches_done, epoch)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        if "validation" not in self.splits and self.trainer is not None:
            if self.trainer.state.fn == TrainerFn.FITTING:
                return []
            # Lightning calls no hook of an empty loop, and scoring by self-influence needs no validation rows.
            return plan_loader(self.rows("train"), lambda _: [[]])
        return self._evaluation_loader("validation")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer is not None and self.trainer.training:
            self._position["batches"] += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        trained = self.splits["train"].fingerprint if "train" in self.splits else None
        return {"seed": self.seed, "data_fingerprint": trained, **self._position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn != TrainerFn.FITTING:
            return
        self.seed = state_dict["seed"]
        if 0 < state_dict["batches"] < state_dict["of"]:
            batches = len(self.plan(state_dict["epoch"])[0])
            if (self.rows("train").fingerprint, batches) != (state_dict["data_fingerprint"], state_dict["of"]):
                raise InputError(
                    "The checkpoint is from the middle of an epoch, and the training rows or their batches have "
                    "changed since. Restore data.train, data.batch_size and trainer.devices, or start a new run "
                    "from the adapter with model.adapter."
                )
            self._resumed = {"epoch": state_dict["epoch"], "batches": state_dict["batches"]}

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    def _training_batches(self, epoch: int) -> list[list[int]]:
        batches = self.plan(epoch)[self._rank]
        self._position["of"] = len(batches)
        return batches

    def _batches_done(self, epoch: int) -> int:
        """Called as an epoch's first batch is fetched."""
        done = self._resumed.pop("batches", 0) if epoch == self._resumed["epoch"] else 0
        self._position.update(epoch=epoch, batches=done)
        return done

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        rows, processes = self.rows(split), self.trainer.world_size if self.trainer else 1
        batches = evaluation_plan(rows.ids, rows.lengths, processes=processes, batch_size=self.batch_size)[self._rank]
        return plan_loader(rows, lambda _: batches)
