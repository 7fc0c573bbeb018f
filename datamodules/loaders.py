"""Rows from other people's data sets and loaders, whose indices are the ids."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import torch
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

from lightning_lora.errors import InputError
from lightning_lora.files import fingerprint
from lightning_lora.rows import Rows, RowText

Collate = Callable[[list[Any]], Any]


class DatasetRows(Rows):
    """A map-style data set. Its batches are what its collate function makes of its items.

    Attributes:
        batch_size: That of the loader that it came from, if it did.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sequence[Any],
        collate_fn: Collate | None,
        ids: Sequence[int] | None = None,
        batch_size: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or len(dataset) == 0:
            raise InputError(
                f"Cannot take rows from this {type(dataset).__name__}; give a map-style data set with rows."
            )
        self._dataset, self._collate, self._tokenizer = dataset, collate_fn or default_collate, tokenizer
        self.ids, self.lengths, self.batch_size = ids or range(len(dataset)), None, batch_size
        chosen = [torch.tensor(ids)] if ids else []
        self.fingerprint = fingerprint(type(dataset).__name__, str(len(dataset)), *chosen)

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
        if not fields and self._tokenizer is not None and "input_ids" in entries:
            fields = {"text": self._tokenizer.decode(entries["input_ids"], skip_special_tokens=True)}
        return RowText(fields=fields)


def loader_rows(loader: Any, name: str, tokenizer: Any = None) -> DatasetRows:
    """The rows that a ``DataLoader`` draws from, each once."""
    if isinstance(loader, list | tuple) and len(loader) == 1:
        (loader,) = loader
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        raise InputError(
            f"{name} is not one DataLoader that collates rows into batches, so its rows have no ids. Give the "
            "Trainer datamodule=RowDataModule(train, validation, collate_fn=...)."
        )
    ids, batch_size = None, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(loader.dataset, IterableDataset):
        with isolate_rng(include_cuda=False):
            ids = _drawn(loader.batch_sampler)
    return DatasetRows(loader.dataset, loader.collate_fn, ids, batch_size, tokenizer)


def _drawn(batch_sampler: Any) -> list[int] | None:
    """The ids that all ranks draw from, or ``None`` for the whole data set."""
    sampler = getattr(batch_sampler, "sampler", None)
    if sampler is None:
        return sorted({int(row) for batch in batch_sampler for row in batch})
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):  # Lightning's, around the user's own.
        sampler = [sampler.dataset[index] for index in range(len(sampler.dataset))]
    elif isinstance(sampler, SequentialSampler | RandomSampler | WeightedRandomSampler | DistributedSampler):
        return None
    return sorted(set(map(int, sampler)))
