"""Rows from other people's data sets and loaders, whose indices are the ids."""

import copy
import dataclasses
import json
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, groupby, islice
from typing import Any, Literal, Self, TypeGuard, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.errors import InputError

Collate = Callable[[list[Any]], Any]
Split = Literal["train", "validation"]

_HOOKS = {"train": "train_dataloader", "validation": "val_dataloader"}
_MOST_DRAWS = 30
_SAMPLED_ROWS = 64


def has_indexed_rows(dataset: object) -> TypeGuard[Sequence[Any]]:
    """Return whether this is a map-style data set with at least one row."""
    return not isinstance(dataset, IterableDataset) and isinstance(dataset, Sized) and len(dataset) > 0


class DatasetRows(Rows):
    """A map-style data set. Its batches are what its collate function makes of its items.

    Attributes:
        batch_size: That of the loader that it came from, if it did.
        tokenizer: The one that was given, else the collate function's, if it has one.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sequence[Any],
        collate_fn: Collate | None,
        ids: Sequence[int] | None = None,
        batch_size: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        if not has_indexed_rows(dataset):
            raise InputError(
                f"Cannot take rows from this {type(dataset).__name__}; give a map-style data set with rows."
            )
        self._dataset, self._collate, self.span = dataset, collate_fn or default_collate, len(dataset)
        self.tokenizer: Any = getattr(collate_fn, "tokenizer", None) if tokenizer is None else tokenizer
        self.ids, self.lengths, self.batch_size = ids or range(len(dataset)), None, batch_size
        chosen = [torch.tensor(ids)] if ids else []
        self.fingerprint = fingerprint(type(dataset).__name__, str(len(dataset)), *chosen)

    @cached_property
    def checksum(self) -> str:
        digest = self.fingerprint
        with _fixed_draws():
            for row in self.ids:
                digest = fingerprint(digest, *_content(self._dataset[row]))
        return digest

    @cached_property
    def content_sample(self) -> str | None:
        places = np.unique(np.linspace(0, len(self.ids) - 1, _SAMPLED_ROWS).round().astype(int))
        rows = [self.ids[place] for place in places.tolist()]

        def digest() -> str:
            with _fixed_draws():
                return fingerprint(*(fingerprint(*_content(_fields_of(self._dataset[row]))) for row in rows))

        # A data set that augments its items with a generator of its own never serves the same ones again.
        return first if (first := digest()) == digest() else None

    def subset(self, ids: Sequence[int]) -> Self:
        part = super().subset(ids)
        vars(part).pop("content_sample", None)
        return part

    def batch(self, ids: Sequence[int]) -> Any:
        # There is no telling how to blank a foreign batch, so an idle one repeats a row, as DistributedSampler does.
        return self._collate([self._dataset[row] for row in ids or self.ids[:1]])

    def describe(self, row: int) -> RowText:
        """An item's strings; or else its ``input_ids``, decoded."""
        item = self._dataset[row]
        if isinstance(item, tuple | list):
            item = {f"item_{index}": value for index, value in enumerate(item[:8])}
        entries = item if isinstance(item, Mapping) else {"text": item}
        fields = {str(name): value for name, value in entries.items() if isinstance(value, str)}
        if not fields and hasattr(self.tokenizer, "decode") and "input_ids" in entries:
            fields = {"text": self.tokenizer.decode(entries["input_ids"], skip_special_tokens=True)}
        return RowText(fields=fields)

    def record(self, row: int) -> dict[str, Any]:
        with suppress(TypeError, ValueError):
            return {**json.loads(json.dumps(self._dataset[row], allow_nan=False))}
        return super().record(row)


@contextmanager
def _fixed_draws() -> Iterator[None]:
    """Seed the global generators within the block, since items may be changed at random as they are served."""
    with isolate_rng(include_cuda=False):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield


def _fields_of(item: Any) -> Any:
    """Return the attributes of an item that is an object of the user's own class, and any other item as it is."""
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    is_known = isinstance(item, torch.Tensor | Mapping | list | tuple) or hasattr(item, "tobytes")
    return item if is_known else getattr(item, "__dict__", item)


def _content(item: Any) -> Iterator[str | torch.Tensor]:
    """Of an object of an unknown kind, only the kind."""
    if isinstance(item, torch.Tensor):
        yield item.to_dense()
    elif isinstance(item, Mapping):
        yield from _content(list(item.items()))
    elif isinstance(item, np.ndarray) and item.dtype == object:
        yield from _content(item.tolist())
    elif isinstance(item, list | tuple) and not all(isinstance(part, int | float) for part in item):
        yield from (content for part in item for content in _content(part))
    elif hasattr(item, "tobytes"):
        yield item.tobytes().hex()
    else:
        yield ascii(item if isinstance(item, str | bytes | int | float | list | tuple) else type(item).__name__)


class JoinedRows(Rows):
    """The rows of several loaders. Each one's ids go on from the end of the data set before, and none share a batch."""

    def __init__(self, parts: Sequence[DatasetRows]) -> None:
        self._parts, self._starts = parts, list(accumulate((part.span for part in parts[:-1]), initial=0))
        self.ids = [start + row for start, part in zip(self._starts, parts, strict=True) for row in part.ids]
        self.lengths, self.fingerprint = None, fingerprint(*(part.fingerprint for part in parts))
        self.batch_size = min((part.batch_size for part in parts if part.batch_size), default=None)

    def loader_index(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def by_loader(self, ids: Sequence[int]) -> list[list[int]]:
        return [list(run) for _, run in groupby(ids, self.loader_index)]

    def batch(self, ids: Sequence[int]) -> Any:
        index = self.loader_index(ids[0]) if ids else 0
        return self._parts[index].batch([row - self._starts[index] for row in ids])

    def describe(self, row: int) -> RowText:
        index = self.loader_index(row)
        return self._parts[index].describe(row - self._starts[index])


def find_loaders(trainer: Trainer, split: Split) -> list[Any]:
    """Those in use, or a new datamodule's; else those that ``fit`` was given, the datamodule's, or the module's."""
    found = trainer.train_dataloader if split == "train" else trainer.val_dataloaders
    module, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
    # Lightning forgets the arguments of `fit` at the next call, and has no public name for them before they are due.
    loop = trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop
    given = vars(trainer).setdefault("_lightning_lora_loaders", {})
    if trainer.state.fn == TrainerFn.FITTING and (source := getattr(loop, "_data_source", None)) is not None:
        given[split], given["datamodule"] = None if source.is_module() else source.instance, datamodule
    is_in_use = split == "validation" and trainer.state.fn == TrainerFn.VALIDATING
    is_new = datamodule is not None and datamodule is not given.get("datamodule")
    if is_new and not is_in_use and is_overridden(_HOOKS[split], datamodule):
        found = _from_hook(trainer, datamodule, _HOOKS[split])
    if found is None:
        found = given.get(split)
    for owner in (datamodule, module):
        if found is None and owner is not None and is_overridden(_HOOKS[split], owner):
            found = _from_hook(trainer, owner, _HOOKS[split])
    return [] if found is None else _each_loader(found)


def _from_hook(trainer: Trainer, owner: Any, hook: str) -> Any:
    """``setup("fit")`` is the last resort: a second one may split the rows anew."""
    if trainer.state.fn == TrainerFn.FITTING:
        return getattr(owner, hook)()
    try:
        found = getattr(owner, hook)()
        if all(getattr(loader, "dataset", loader) is not None for loader in _each_loader(found)):
            return found
    except (AttributeError, LookupError, TypeError, ValueError, AssertionError):
        pass  # If a missing setup was not the cause, the second call raises it again.
    networks = dict(trainer.lightning_module.named_children())
    owner.setup("fit")
    for name, network in networks.items():  # A module may build its network there too.
        setattr(trainer.lightning_module, name, network)
    return getattr(owner, hook)()


def _each_loader(loaders: Any) -> list[Any]:
    """Lightning takes one loader, or any nest of lists and dictionaries of them."""
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def loader_rows(loaders: Any, name: str, tokenizer: Any = None, ranks: DistributedContext = SINGLE_PROCESS) -> Rows:
    """The rows that one ``DataLoader`` or several draw from on any of ``ranks``, each once."""
    parts = []
    for loader in _each_loader(loaders):
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise InputError(
                f"{name} is not a DataLoader that collates rows into batches, so its rows have no ids. Give the "
                "Trainer datamodule=RowDataModule(train, validation, collate_fn=...)."
            )
        ids, batch_size = None, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        dataset: Any = loader.dataset
        if hasattr(dataset, "__len__") and not isinstance(loader.dataset, IterableDataset):
            drawn = _drawn(loader.batch_sampler, dataset)
            if not (ids := sorted(set[int]().union(*ranks.all_gather_object(drawn)))):
                raise InputError(f"{name} draws no rows. Give it a data set and a sampler that have some.")
            ids = None if len(ids) == len(dataset) else ids
        parts.append(DatasetRows(dataset, loader.collate_fn, ids, batch_size, tokenizer))
    return parts[0] if len(parts) == 1 else JoinedRows(parts)


def _drawn(batch_sampler: Any, dataset: Sized) -> Sequence[int]:
    """The ids that this rank may be served."""
    sampler = getattr(batch_sampler, "sampler", batch_sampler)
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):  # Lightning's, around the user's own.
        sampler = sampler.dataset._sampler
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(cast(Sized, sampler.dataset)))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()

    # Any other is asked for epochs until one has all rows so far. A copy is, since it may have a state of its own.
    is_batched, found = sampler is batch_sampler, set[int]()
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    most = len(sampler) if isinstance(sampler, Sized) else len(dataset)  # It may have no end.
    with isolate_rng(include_cuda=False):
        for epoch in range(_MOST_DRAWS):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            drawn = {int(row) for item in islice(sampler, most) for row in (item if is_batched else [item])}
            is_settled, found = drawn == found, found | drawn
            if is_settled or len(found) == len(dataset):
                break
    return sorted(found)
