"""Parquet and Arrow files, and the Arrow batches of a ``datasets.Dataset``."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.io.records import column_key, typed_records
from lightning_lora.datamodules.io.streams import open_bytes

BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20
_MEDIA = {"Image", "Audio", "Video", "Pdf", "Nifti"}


def read_parquet(path: Path, reading: Reading) -> NumberedRecords:
    from pyarrow.parquet import ParquetFile

    with open_bytes(path) as file:
        try:
            parquet = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
            yield from arrow_records(batches, _features(parquet.schema_arrow), reading)
        except (pa.ArrowException, OSError) as error:
            raise ContentError(f"is not a whole Parquet file: {first_line(error)} Copy or write it again.") from error


def read_arrow(path: Path, reading: Reading) -> NumberedRecords:
    with open_bytes(path) as file:
        skip_file_mark(file)
        try:
            stream = pa.ipc.open_stream(file)
            yield from arrow_records(stream, _features(stream.schema), reading)
        except (pa.ArrowException, OSError) as error:
            raise ContentError(f"is not a whole Arrow file: {first_line(error)}. Copy or write it again.") from error


def skip_file_mark(file: BinaryIO) -> bool:
    """Arrow's file format is its stream format between a mark of eight bytes and an index. Whether there was one."""
    if not (marked := file.read(8).startswith(b"ARROW1")):
        file.seek(0)
    return marked


def arrow_records(batches: Iterable[pa.RecordBatch], features: dict[str, Any], reading: Reading) -> NumberedRecords:
    """``features`` describes the columns as ``datasets.Features.to_dict`` does, and may be empty."""
    for name, feature in features.items():
        match feature:
            case {"_type": "ClassLabel", "names": names} | {"feature": {"_type": "ClassLabel", "names": names}}:
                reading.class_names[column_key(name)] = names
    return typed_records(_rows(batches, features))


def _features(schema: pa.Schema) -> dict[str, Any]:
    return json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})


def _rows(batches: Iterable[pa.RecordBatch], features: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        names = batch.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ContentError(f"has two columns named {repeated[0]!r}. Rename one.")
        for start in range(0, len(batch), BATCH_ROWS):
            for values in zip(*map(_values, batch.slice(start, BATCH_ROWS).columns), strict=True):
                yield {name: _meant(value, features.get(name)) for name, value in zip(names, values, strict=True)}


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # Through its text, 0.1 stays 0.1.
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist(maps_as_pydicts="lossy")


def _meant(value: Any, feature: Any) -> Any:
    """What a stored value stands for: a class's name, a struct without its padding, a placeholder for an image."""
    match value, feature:
        case None, _:
            return None
        case _, {"_type": str(kind)} if kind in _MEDIA:
            return {"type": kind.lower()}
        case int(), {"_type": "ClassLabel", "names": names}:
            return names[value] if 0 <= value < len(names) else None
        case str(), {"_type": "Json"}:
            return json.loads(value)
        case list(), {"_type": str(), "feature": inner} | [inner]:
            return [_meant(item, inner) for item in value]
        case list(), _:
            return [_meant(item, None) for item in value]
        case dict(), _:
            fields = feature if isinstance(feature, dict) else {}
            return {key: _meant(item, fields.get(key)) for key, item in value.items() if item is not None}
        case _:
            return value
