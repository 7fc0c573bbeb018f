"""Sources that are Python objects: a ``datasets.Dataset`` or ``DatasetDict``, a DataFrame, a list of dicts."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from lightning_lora.datamodules.io.arrow import BATCH_ROWS, arrow_records
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Part, Reading
from lightning_lora.datamodules.io.records import typed_records
from lightning_lora.datamodules.io.splits import choose_split


def holds_rows(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return any(isinstance(item, Mapping) for item in source)
    return _is(source, "pandas", "DataFrame") or _is(source, "datasets", "Dataset") or _is_dataset_dict(source)


def object_part(source: Any, name: str, split: str, notes: list[str]) -> Part:
    if _is_dataset_dict(source):
        source = source[choose_split(list(source), split, notes, "Give the split itself.")]
    if _is(source, "datasets", "Dataset"):
        return dataset_part(source, name)
    if _is(source, "pandas", "DataFrame"):
        return _typed_part(lambda: _frame_rows(source), name)
    return _typed_part(lambda: source, name)


def dataset_part(dataset: Any, name: str) -> Part:
    digest = hashlib.sha256(json.dumps(dataset.features.to_dict(), default=str).encode())
    for batch in dataset_batches(dataset):
        digest.update(batch.serialize())
    return Part(name, digest.hexdigest(), partial(dataset_records, dataset), dataset)


def dataset_records(dataset: Any, reading: Reading) -> NumberedRecords:
    return arrow_records(dataset_batches(dataset), dataset.features.to_dict(), reading)


def dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    # The Arrow format decodes no images, and sets aside any transform or choice of columns.
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        yield from table.combine_chunks().to_batches()


def _typed_part(rows: Callable[[], Iterable[Any]], name: str) -> Part:
    digest = hashlib.sha256()
    for _, record in typed_records(rows()):
        digest.update(json.dumps(record).encode())
    return Part(name, digest.hexdigest(), lambda _: typed_records(rows()))


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # An index with a name is a column to its user. One without only counts.
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        raise ContentError(f"has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    names = list(frame.columns)
    # Unlike itertuples, the arrays leave a float32 as it is.
    for cells in zip(*(column.array for _, column in frame.items()), strict=True):
        yield dict(zip(names, cells, strict=True))


def _is_dataset_dict(source: Any) -> bool:
    return _is(source, "datasets", "DatasetDict")


def _is(source: Any, library: str, class_name: str) -> bool:
    """Without importing the library: if nothing else has, there is no such object."""
    return isinstance(source, getattr(sys.modules.get(library), class_name, ()))
