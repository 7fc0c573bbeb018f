"""Reading and filtering Parquet and Arrow files, and other sources of Arrow record batches."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from lightning_lora.compat import datasets as datasets_compat
from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io.arrow_edits import edited_batches
from lightning_lora.datamodules.io.parts import ContentError, FileFormat, FilterJob, NumberedRecords, ReadContext
from lightning_lora.datamodules.io.records import column_key, records_from_mappings
from lightning_lora.datamodules.io.streams import open_bytes

BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 1 << 25
_MEDIA_FEATURES = {"Image", "Audio", "Video", "Pdf", "Nifti"}
# A keep mask has one byte for each row, which is 1 if the row stays. This matches consecutive rows that stay.
_KEPT_RUN = re.compile(rb"\x01+")
# pyarrow's writer has other names for these two codecs than a file's metadata has.
_WRITER_CODEC_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


def read_parquet(path: Path, context: ReadContext) -> NumberedRecords:
    """Yield a record for each row of a Parquet file."""
    from pyarrow.parquet import ParquetFile

    with open_bytes(path) as file:
        try:
            parquet = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            batches = _parquet_batches(parquet)
            yield from arrow_records(batches, _features(parquet.schema_arrow), context)
        except (pa.ArrowException, OSError) as error:
            raise ContentError(f"is not a whole Parquet file: {first_line(error)} Copy or write it again.") from error


def filter_parquet(job: FilterJob) -> None:
    """Write the kept rows of a Parquet file with the same schema, compression and metadata."""
    from pyarrow.parquet import ParquetFile, ParquetWriter

    with open_bytes(job.source) as file:
        parquet = ParquetFile(file, pre_buffer=False)
        first_group = parquet.metadata.row_group(0)
        columns = [first_group.column(index) for index in range(first_group.num_columns)]
        with ParquetWriter(
            job.output,
            parquet.schema_arrow,
            compression=_WRITER_CODEC_NAMES.get(columns[0].compression, columns[0].compression),
            # These two keep the older encodings of timestamps and of lists, if the file has them.
            use_deprecated_int96_timestamps=any(column.physical_type == "INT96" for column in columns),
            use_compliant_nested_type=not any(column.path_in_schema.endswith(".list.item") for column in columns),
        ) as writer:
            batches = _parquet_batches(parquet)
            edited = edited_batches(batches, job.edits, _features(parquet.schema_arrow))
            for table in kept_row_groups(edited, job.keep_mask):
                writer.write_table(table)
            # The footer may hold more than the schema's metadata. The writer adds the key ARROW:schema itself.
            footer = parquet.metadata.metadata or {}
            writer.add_key_value_metadata({key: footer[key] for key in footer if key != b"ARROW:schema"})


def read_arrow(path: Path, context: ReadContext) -> NumberedRecords:
    """Yield a record for each row of a file in Arrow's file format or stream format."""
    with open_bytes(path) as file:
        _skip_file_magic(file)
        try:
            stream = pa.ipc.open_stream(file)
            yield from arrow_records(stream, _features(stream.schema), context)
        except (pa.ArrowException, OSError) as error:
            raise ContentError(f"is not a whole Arrow file: {first_line(error)}. Copy or write it again.") from error


def filter_arrow(job: FilterJob) -> None:
    """Write the kept rows of an Arrow file with the same schema, in the same one of Arrow's two formats."""
    with open_bytes(job.source) as file:
        new_writer = pa.ipc.new_file if _skip_file_magic(file) else pa.ipc.new_stream
        stream = pa.ipc.open_stream(file)
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        with new_writer(job.output, stream.schema, options=options) as writer:
            for batch in _kept_batches(edited_batches(stream, job.edits, _features(stream.schema)), job.keep_mask):
                writer.write_batch(batch)


def arrow_records(batches: Iterable[pa.RecordBatch], features: dict[str, Any], context: ReadContext) -> NumberedRecords:
    """Return an iterator over the records of Arrow batches.

    Args:
        batches: The rows.
        features: The description of the columns that ``datasets.Features.to_dict`` gives. It may be empty.
        context: Receives the class names of each ``ClassLabel`` column.
    """
    for name, feature in features.items():
        match feature:
            case {datasets_compat.FEATURE_TYPE: "ClassLabel", "names": names} | {
                "feature": {datasets_compat.FEATURE_TYPE: "ClassLabel", "names": names}
            }:
                context.class_names[column_key(name)] = names
    return records_from_mappings(_decoded_rows(batches, features))


def kept_row_groups(batches: Iterable[pa.RecordBatch], keep_mask: bytes) -> Iterator[pa.Table]:
    """Yield the kept rows in tables of about 32 MB, each of which becomes one row group of a Parquet file."""
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in _kept_batches(batches, keep_mask):
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group = []
            size = 0
    if group:
        yield pa.Table.from_batches(group)


def _kept_batches(batches: Iterable[pa.RecordBatch], keep_mask: bytes) -> Iterator[pa.RecordBatch]:
    """Yield each batch without the rows whose byte in ``keep_mask`` is 0.

    The rows are selected by slicing, because Arrow's ``filter`` lacks some types, such as the string views that Polars
    writes.
    """
    start = 0
    for batch in batches:
        runs = _KEPT_RUN.finditer(keep_mask[start : start + len(batch)])
        if slices := [batch[run.start() : run.end()] for run in runs]:
            yield pa.concat_batches(slices)
        start += len(batch)


def _skip_file_magic(file: BinaryIO) -> bool:
    """Move past the eight bytes that Arrow's file format puts before its stream, and return whether they were there."""
    has_magic = file.read(8).startswith(b"ARROW1")
    if not has_magic:
        file.seek(0)
    return has_magic


def _features(schema: pa.Schema) -> dict[str, Any]:
    """Return the column descriptions that the ``datasets`` library stored in a schema, if it did."""
    return json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})


def _decoded_rows(batches: Iterable[pa.RecordBatch], features: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        names = batch.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ContentError(f"has two columns named {repeated[0]!r}. Rename one.")
        for start in range(0, len(batch), BATCH_ROWS):
            columns = map(_python_values, batch.slice(start, BATCH_ROWS).columns)
            for values in zip(*columns, strict=True):
                yield {name: _decode(value, features.get(name)) for name, value in zip(names, values, strict=True)}


def _python_values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # Converting through text keeps 0.1 from becoming 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist(maps_as_pydicts="lossy")


def _decode(value: Any, feature: Any) -> Any:
    """Replace a class index by its name and an image by a placeholder, and drop the null fields that pad a struct."""
    match value, feature:
        case None, _:
            return None
        case _, {datasets_compat.FEATURE_TYPE: str(feature_type)} if feature_type in _MEDIA_FEATURES:
            return {"type": feature_type.lower()}
        case int(), {datasets_compat.FEATURE_TYPE: "ClassLabel", "names": names}:
            return names[value] if 0 <= value < len(names) else None
        case str(), {datasets_compat.FEATURE_TYPE: "Json"}:
            return json.loads(value)
        # `datasets` describes a list either as a feature that wraps that of its items, or as `[feature]`.
        case list(), {datasets_compat.FEATURE_TYPE: str(), "feature": inner} | [inner]:
            return [_decode(item, inner) for item in value]
        case list(), _:
            return [_decode(item, None) for item in value]
        case dict(), _:
            fields = feature if isinstance(feature, dict) else {}
            return {key: _decode(item, fields.get(key)) for key, item in value.items() if item is not None}
        case _:
            return value


PARQUET = FileFormat(read_parquet, [filter_parquet])
ARROW = FileFormat(read_arrow, [filter_arrow])


def _parquet_batches(parquet: Any) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's batches. None spans two row groups, which older pyarrow cannot do for every type."""
    for group in range(parquet.num_row_groups):
        yield from parquet.iter_batches(BATCH_ROWS, row_groups=[group], use_threads=False)
