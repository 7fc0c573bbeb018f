"""Finding the user's own ``DataLoader``s in a Trainer, and the rows that they draw from."""

import copy
from collections.abc import Sequence, Sized
from itertools import islice
from typing import Any, Literal, cast

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_lora.compat.lightning import is_overridden, loaders_given_to_fit, unwrap_distributed_sampler
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.batching.dataset_rows import DatasetRows, JoinedRows
from lightning_lora.errors import InputError
from lightning_lora.runtime.callbacks import ensure_callback

Split = Literal["train", "validation"]

_HOOKS = {"train": "train_dataloader", "validation": "val_dataloader"}
_MAX_SAMPLED_EPOCHS = 30


class FitArguments(Callback):
    """Remembers what ``Trainer.fit`` was given, which Lightning forgets at the Trainer's next call.

    Attributes:
        loaders: The loaders that were passed for each split, or ``None`` for a split that a hook provides.
        datamodule: The datamodule that was passed, if any.
    """

    def __init__(self) -> None:
        self.loaders: dict[Split, Any] = {}
        self.datamodule: LightningDataModule | None = None


def find_loaders(trainer: Trainer, split: Split) -> list[Any]:
    """Return a split's loaders, which may be none.

    The first of these that exists is taken:

    1. the loaders that ``Trainer.validate`` is using;
    2. the loaders of a datamodule that the last ``fit`` did not have;
    3. the loaders that the Trainer holds;
    4. the loaders that were passed to the last ``fit``;
    5. the result of the datamodule's hook, or else of the module's.
    """
    hook = _HOOKS[split]
    datamodule = getattr(trainer, "datamodule", None)
    last_fit = ensure_callback(trainer, FitArguments)
    if trainer.state.fn == TrainerFn.FITTING:
        last_fit.loaders[split] = loaders_given_to_fit(trainer, split)
        last_fit.datamodule = datamodule

    loaders = trainer.train_dataloader if split == "train" else trainer.val_dataloaders
    is_in_use = split == "validation" and trainer.state.fn == TrainerFn.VALIDATING
    is_new_datamodule = datamodule is not None and datamodule is not last_fit.datamodule
    if is_new_datamodule and not is_in_use and is_overridden(hook, datamodule):
        loaders = _call_loader_hook(trainer, datamodule, hook)
    if loaders is None:
        loaders = last_fit.loaders.get(split)
    for owner in (datamodule, trainer.lightning_module):
        if loaders is None and owner is not None and is_overridden(hook, owner):
            loaders = _call_loader_hook(trainer, owner, hook)
    return [] if loaders is None else _flatten_loaders(loaders)


def _call_loader_hook(trainer: Trainer, owner: Any, hook: str) -> Any:
    """Call a dataloader hook. ``setup("fit")`` is run only if that fails, since it may split the rows anew."""
    if trainer.state.fn == TrainerFn.FITTING:
        return getattr(owner, hook)()
    try:
        loaders = getattr(owner, hook)()
        # Before `setup`, a hook may also succeed, and return None or a loader whose data set is still None.
        if all(getattr(loader, "dataset", loader) is not None for loader in _flatten_loaders(loaders)):
            return loaders
    except (AttributeError, LookupError, TypeError, ValueError, AssertionError):
        pass  # If a missing setup was not the cause, the second call raises it again.
    networks = dict(trainer.lightning_module.named_children())
    owner.setup("fit")
    for name, network in networks.items():  # A module's `setup` may have built a new, untrained network.
        setattr(trainer.lightning_module, name, network)
    return getattr(owner, hook)()


def _flatten_loaders(loaders: Any) -> list[Any]:
    """Return a flat list for one loader, or for any nest of lists and dicts of them, as Lightning accepts."""
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def loader_rows(loaders: Any, name: str, tokenizer: Any = None, ranks: DistributedContext = SINGLE_PROCESS) -> Rows:
    """Return the rows that one ``DataLoader`` or several draw on any of ``ranks``, each row once.

    Args:
        loaders: A loader, or any nest of lists and dicts of them.
        name: What error messages call the loaders.
        tokenizer: Decodes the items' ``input_ids`` for display.
        ranks: The processes whose samplers' rows are combined. All of them must call this function.
    """
    parts = []
    for loader in _flatten_loaders(loaders):
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise InputError(
                f"{name} is not a DataLoader that collates rows into batches, so its rows have no ids. Give the "
                "Trainer datamodule=RowDataModule(train, validation, collate_fn=...)."
            )
        ids = None  # None stands for all the rows of the data set.
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        dataset: Any = loader.dataset
        if hasattr(dataset, "__len__") and not isinstance(loader.dataset, IterableDataset):
            sampled = _sampled_ids(loader.batch_sampler, dataset)
            ids = sorted(set[int]().union(*ranks.all_gather_object(sampled)))
            if not ids:
                raise InputError(f"{name} draws no rows. Give it a data set and a sampler that have some.")
            if len(ids) == len(dataset):
                ids = None
        parts.append(DatasetRows(dataset, loader.collate_fn, ids, batch_size, tokenizer))
    return parts[0] if len(parts) == 1 else JoinedRows(parts)


def _sampled_ids(batch_sampler: Any, dataset: Sized) -> Sequence[int]:
    """Return the indices that a loader's sampler may give to this process."""
    sampler = unwrap_distributed_sampler(getattr(batch_sampler, "sampler", batch_sampler))
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(cast(Sized, sampler.dataset)))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()

    # Any other sampler is run for epoch after epoch, until one epoch yields exactly the rows seen in all earlier ones.
    # A copy is run, since the sampler may have state.
    is_batched = sampler is batch_sampler
    seen: set[int] = set()
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})  # The memo keeps the data set from being copied too.
    max_items = len(sampler) if isinstance(sampler, Sized) else len(dataset)  # The sampler may be endless.
    with isolate_rng(include_cuda=False):
        for epoch in range(_MAX_SAMPLED_EPOCHS):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            sampled = {int(row) for item in islice(sampler, max_items) for row in (item if is_batched else [item])}
            is_settled = sampled == seen
            seen |= sampled
            if is_settled or len(seen) == len(dataset):
                break
    return sorted(seen)
