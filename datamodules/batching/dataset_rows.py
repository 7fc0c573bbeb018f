"""The rows of the user's own PyTorch data sets, whose indices serve as row ids."""

import dataclasses
import json
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    Dataset,
    IterableDataset,
    default_collate,
)

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.datamodules.batching.items import StoredTexts, batch_labels, item_label, item_texts
from lightning_lora.errors import InputError

Collate = Callable[[list[Any]], Any]


_SAMPLED_ROWS = 64


def has_indexed_rows(dataset: object) -> TypeGuard[Sequence[Any]]:
    """Return whether this is a map-style data set with at least one row."""
    return not isinstance(dataset, IterableDataset) and isinstance(dataset, Sized) and len(dataset) > 0


class DatasetRows(Rows):
    """The items of a map-style data set, or those with the given ``ids``. Its collate function makes the batches.

    Attributes:
        batch_size: The batch size of the ``DataLoader`` that the data set came from, if it came from one.
        tokenizer: The tokenizer that was given, else that of the collate function, else ``None``.
        class_names: The name of each number that is a label, as far as the model has names.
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
        self._dataset = dataset
        self._collate = collate_fn or default_collate
        self.span = len(dataset)  # Every id is below this, even if only some of the items are used.
        self.tokenizer: Any = getattr(collate_fn, "tokenizer", None) if tokenizer is None else tokenizer
        self.ids = ids or range(len(dataset))
        self.lengths = None
        self.batch_size = batch_size
        self.class_names: Mapping[float, str] = {}
        chosen = [torch.tensor(ids)] if ids else []
        self.fingerprint = fingerprint(type(dataset).__name__, str(len(dataset)), *chosen)

    @cached_property
    def checksum(self) -> str:
        """A digest of every item. ``fingerprint`` covers only the data set's class and length, and the ids."""
        digest = self.fingerprint
        with _fixed_seeds():
            for row in self.ids:
                digest = fingerprint(digest, *_digest_parts(self._dataset[row]))
        return digest

    @cached_property
    def content_sample(self) -> str | None:
        """A digest of some evenly spaced items, or ``None`` if they differ from one reading to the next."""
        positions = np.unique(np.linspace(0, len(self.ids) - 1, _SAMPLED_ROWS).round().astype(int))
        rows = [self.ids[position] for position in positions.tolist()]

        def digest() -> str:
            with _fixed_seeds():
                return fingerprint(*(fingerprint(*_digest_parts(_attributes(self._dataset[row]))) for row in rows))

        # A data set that augments its items with a generator of its own never serves the same ones again.
        first = digest()
        return first if first == digest() else None

    def subset(self, ids: Sequence[int]) -> Self:
        part = super().subset(ids)
        vars(part).pop("content_sample", None)  # The cached value describes all the rows.
        return part

    def batch(self, ids: Sequence[int]) -> Any:
        # A process whose rows have run out gets no ids. An unknown kind of batch cannot be made empty, so it repeats
        # a row, as DistributedSampler does.
        return self._collate([self._dataset[row] for row in ids or self.ids[:1]])

    def describe(self, row: int) -> RowText:
        """Return the strings in an item, or else its ``input_ids``, decoded, together with its label."""
        item = self._dataset[row]
        fields = self._stored_texts.of_row(row) | item_texts(item)
        has_tokens = isinstance(item, Mapping) and "input_ids" in item and hasattr(self.tokenizer, "decode")
        if has_tokens and fields.keys() <= {"label"}:
            fields = {"text": self.tokenizer.decode(item["input_ids"], skip_special_tokens=True), **fields}
        if "label" not in fields and (label := item_label(item)) is not None and self._batches_keep_labels:
            fields["label"] = self.class_names.get(label, f"{label:.7g}")
        return RowText(fields=fields)

    @cached_property
    def _stored_texts(self) -> StoredTexts:
        return StoredTexts(self._dataset)

    @cached_property
    def _batches_keep_labels(self) -> bool:
        """Whether the collate function passes an item's label on as it is, judging by the first row."""
        with _fixed_seeds():
            item = self._dataset[self.ids[0]]
            label = item_label(item)
            labels = batch_labels(self._collate([item]))
        if label is None or labels is None or labels.shape != (1,):
            return False
        return bool(np.isclose(labels.item(), label))

    def record(self, row: int) -> dict[str, Any]:
        """Return the item itself if it is a mapping that JSON can hold, and otherwise its id and its texts."""
        with suppress(TypeError, ValueError):
            return {**json.loads(json.dumps(self._dataset[row], allow_nan=False))}
        return super().record(row)


@contextmanager
def _fixed_seeds() -> Iterator[None]:
    """Seed the global generators within the block, since items may be changed at random as they are served."""
    with isolate_rng(include_cuda=False):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield


def _attributes(item: Any) -> Any:
    """Return the attributes of an item that is an object of the user's own class, and any other item as it is."""
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    is_known = isinstance(item, torch.Tensor | Mapping | list | tuple) or hasattr(item, "tobytes")
    return item if is_known else getattr(item, "__dict__", item)


def _digest_parts(item: Any) -> Iterator[str | torch.Tensor]:
    """Yield the content of an item in forms that can be hashed. An object of an unknown class yields its class name."""
    if isinstance(item, torch.Tensor):
        yield item.to_dense()
    elif isinstance(item, Mapping):
        yield from _digest_parts(list(item.items()))
    elif isinstance(item, np.ndarray) and item.dtype == object:
        yield from _digest_parts(item.tolist())
    elif isinstance(item, list | tuple) and not all(isinstance(part, int | float) for part in item):
        yield from (content for part in item for content in _digest_parts(part))
    elif hasattr(item, "tobytes"):
        yield item.tobytes().hex()
    else:
        yield ascii(item if isinstance(item, str | bytes | int | float | list | tuple) else type(item).__name__)


class JoinedRows(Rows):
    """The rows of several loaders, numbered as if their data sets were concatenated.

    All the rows of one batch must come from the same loader.
    """

    def __init__(self, parts: Sequence[DatasetRows]) -> None:
        self.parts = parts
        self._starts = list(accumulate((part.span for part in parts[:-1]), initial=0))
        self.ids = [start + row for start, part in zip(self._starts, parts, strict=True) for row in part.ids]
        self.lengths = None
        self.fingerprint = fingerprint(*(part.fingerprint for part in parts))
        self.batch_size = min((part.batch_size for part in parts if part.batch_size), default=None)

    def loader_index(self, row: int) -> int:
        """Return the position of the loader that a row belongs to."""
        return bisect_right(self._starts, row) - 1

    def by_loader(self, ids: Sequence[int]) -> list[list[int]]:
        """Split ids into runs that each belong to one loader."""
        return [list(run) for _, run in groupby(ids, self.loader_index)]

    def batch(self, ids: Sequence[int]) -> Any:
        index = self.loader_index(ids[0]) if ids else 0
        return self.parts[index].batch([row - self._starts[index] for row in ids])

    def describe(self, row: int) -> RowText:
        index = self.loader_index(row)
        return self.parts[index].describe(row - self._starts[index])
