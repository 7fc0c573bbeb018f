"""Changing cells of one column in Arrow record batches, whose schema stays as it is."""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lightning_lora.compat import datasets as datasets_compat
from lightning_lora.core.text import listing
from lightning_lora.datamodules.io.edits import cell_text, missing_column_error, plain_number
from lightning_lora.datamodules.io.parts import CellEdits, ContentError
from lightning_lora.datamodules.io.records import column_key


def edited_batches(
    batches: Iterable[pa.RecordBatch], edits: Iterable[CellEdits], features: dict[str, Any]
) -> Iterable[pa.RecordBatch]:
    """Return each batch with its new cells.

    Args:
        batches: All the rows of a file or a data set.
        edits: The new cells of each column, by the position of their row.
        features: The description of the columns that ``datasets.Features.to_dict`` gives. It may be empty.

    Raises:
        ContentError: If the column's type cannot hold a new value. The column is not widened, since it would then
            differ from that of the data set's other files and splits.
    """
    for column_edits in edits:
        batches = _with_edited_column(batches, column_edits, features)
    return batches


def _with_edited_column(
    batches: Iterable[pa.RecordBatch], edits: CellEdits, features: dict[str, Any]
) -> Iterator[pa.RecordBatch]:
    dictionaries: dict[int, dict[Any, int]] = {}
    start = 0
    for batch in batches:
        indices = [index for index, name in enumerate(batch.schema.names) if column_key(name) == edits.column]
        if not indices:
            raise missing_column_error(edits.column)
        rows = [row for row in range(start, start + len(batch)) if row in edits.values]
        columns = batch.columns
        for index in indices:
            field = batch.schema.field(index)
            is_dictionary = _has_dictionary(field.type)
            if not rows and not is_dictionary:
                continue
            values = columns[index].to_pylist()
            for row in rows:
                values[row - start] = _encode_cell(edits.values[row], field, features.get(field.name), row)
            if is_dictionary:
                columns[index] = _dictionary_array(values, columns[index], dictionaries.setdefault(index, {}))
            else:
                columns[index] = pa.array(values, field.type)
        yield pa.RecordBatch.from_arrays(columns, schema=batch.schema)
        start += len(batch)


def _has_dictionary(data_type: pa.DataType) -> bool:
    """Return whether a type is that of categories, or of lists of categories."""
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
    return pa.types.is_dictionary(data_type.value_type if is_list else data_type)


def _dictionary_array(values: list[Any], old: pa.Array, dictionary: dict[Any, int]) -> pa.Array:
    """Encode values in the type of ``old``, and add the entries that ``dictionary`` lacks.

    All batches share that dictionary, since in Arrow's file format a batch may only add to that of the one before.
    """
    if not pa.types.is_dictionary(old.type):
        lists = pa.array(values, old.type)
        items = _dictionary_array(lists.values.to_pylist(), old.values, dictionary)
        return type(old).from_arrays(lists.offsets, items, type=old.type, mask=lists.is_null())
    for value in [*old.dictionary.to_pylist(), *filter(lambda value: value is not None, values)]:
        dictionary.setdefault(value, len(dictionary))
    try:
        indices = pa.array([None if value is None else dictionary[value] for value in values], old.type.index_type)
    except pa.ArrowInvalid as error:
        problem = f"has no room for another category in a column of the type {old.type}. Save that column as text."
        raise ContentError(problem) from error
    entries = pa.array(list(dictionary), old.type.value_type)
    return pa.DictionaryArray.from_arrays(indices, entries, ordered=old.type.ordered)


def _encode_cell(value: Any, field: pa.Field, feature: Any, row: int) -> Any:
    try:
        return _encode(value, field.type, feature)
    except (pa.ArrowException, ValueError, KeyError) as error:
        reason = f"which has the type {field.type}. Give a value of that type, or save the data as JSONL"
        if isinstance(error, _UnknownClassError):
            reason = f"whose classes are {error}. Give one of those"
        problem = f"cannot get the value {value!r} in the column {field.name!r}, {reason}."
        raise ContentError(problem, row=row) from error


class _UnknownClassError(ValueError):
    """A name is not among those of a ``ClassLabel``. The message lists them."""


def _encode(value: Any, data_type: pa.DataType, feature: Any) -> Any:
    """Convert a cell, or an item inside one, to the Python value that Arrow stores in this type."""
    if pa.types.is_dictionary(data_type):
        return _encode(value, data_type.value_type, feature)
    if isinstance(value, str) and pa.types.is_nested(data_type):  # It comes from a file of another format.
        value = json.loads(value)
    match value, feature:
        case None, _:
            return None
        case _, {datasets_compat.FEATURE_TYPE: "ClassLabel", "names": names}:
            if value not in names:
                raise _UnknownClassError(listing(map(repr, names)))
            return names.index(value)
        case _, {datasets_compat.FEATURE_TYPE: "Json"}:
            return json.dumps(value, ensure_ascii=False)
        case list(), _ if hasattr(data_type, "value_type"):
            if len(value) != getattr(data_type, "list_size", len(value)):
                raise ValueError("The list has another length than its type.")
            # `datasets` describes a list either as a feature that wraps that of its items, or as `[feature]`.
            inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature")
            return [_encode(item, data_type.value_type, inner) for item in value]
        case dict(), _ if pa.types.is_map(data_type):
            return [
                (_encode(key, data_type.key_type, None), _encode(item, data_type.item_type, None))
                for key, item in value.items()
            ]
        case dict(), _ if pa.types.is_struct(data_type):
            fields = feature or {}
            return {key: _encode(item, data_type.field(key).type, fields.get(key)) for key, item in value.items()}
    text = cell_text(value)
    if pa.types.is_integer(data_type) and (number := plain_number(text)) is not None and number.is_integer():
        text = format(Decimal(text).to_integral_value(), "f")  # Arrow reads neither 3.0 nor +3 as an integer.
    # Arrow refuses to parse a text that the type cannot hold, such as 2.5 as an integer or 300 as an int8.
    return pa.scalar(text).cast(data_type).as_py()
