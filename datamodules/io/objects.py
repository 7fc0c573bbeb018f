"""Sources that are Python objects: a ``datasets.Dataset`` or ``DatasetDict``, a DataFrame, or a list of dicts.

A *source* is the value of an option such as ``data.train``. A *part* holds a digest of the object's rows, and a
function that reads them.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lightning_lora.datamodules.io.hf_datasets import dataset_part
from lightning_lora.datamodules.io.parts import ContentError, Part
from lightning_lora.datamodules.io.records import records_from_mappings
from lightning_lora.datamodules.io.splits import choose_split

_TABLE_CLASSES = (("pandas", "DataFrame"), ("datasets", "Dataset"), ("datasets", "DatasetDict"))


def is_in_memory(source: Any) -> bool:
    """Return whether a source is an object that holds rows, and not a path or a list of paths."""
    if isinstance(source, list | tuple):
        return any(isinstance(item, Mapping) for item in source)
    return any(_is_instance(source, library, class_name) for library, class_name in _TABLE_CLASSES)


def object_part(source: Any, name: str, split: str, warnings: list[str]) -> Part:
    """Return the part for an object that holds rows. ``split`` chooses among those of a ``DatasetDict``."""
    if _is_instance(source, "datasets", "DatasetDict"):
        source = source[choose_split(list(source), split, warnings, "Give the split itself.")]
    if _is_instance(source, "datasets", "Dataset"):
        return dataset_part(source, name)
    if _is_instance(source, "pandas", "DataFrame"):
        return _mappings_part(lambda: _dataframe_rows(source), name)
    return _mappings_part(lambda: source, name)


def _mappings_part(get_rows: Callable[[], Iterable[Any]], name: str) -> Part:
    digest = hashlib.sha256()
    for _, record in records_from_mappings(get_rows()):
        digest.update(json.dumps(record).encode())
    return Part(name, digest.hexdigest(), lambda _: records_from_mappings(get_rows()))


def _dataframe_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # An index that has a name is read as a column. An index without one only numbers the rows.
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    if frame.columns.has_duplicates:
        raise ContentError(f"has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    names = list(frame.columns)
    # Unlike itertuples, the arrays leave a float32 as it is.
    for cells in zip(*(column.array for _, column in frame.items()), strict=True):
        yield dict(zip(names, cells, strict=True))


def _is_instance(source: Any, library: str, class_name: str) -> bool:
    """Test for a class without importing its library. If nothing has imported it, there is no such object."""
    return isinstance(source, getattr(sys.modules.get(library), class_name, ()))
