"""Parquet and Arrow files, and data sets of the ``datasets`` library."""

import re
from collections.abc import Iterable, Iterator
from itertools import compress, count
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from lightning_lora.datamodules.io.arrow import BATCH_ROWS, skip_file_mark
from lightning_lora.datamodules.io.objects import dataset_batches
from lightning_lora.datamodules.io.streams import open_bytes
from lightning_lora.datamodules.io.writers.cuts import Cut

_GROUP_BYTES = 1 << 25
_RUN = re.compile(rb"\x01+")
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


def cut_parquet(cut: Cut) -> None:
    from pyarrow.parquet import ParquetFile, ParquetWriter

    with open_bytes(cut.source) as file:
        parquet = ParquetFile(file, pre_buffer=False)
        schema, group = parquet.schema_arrow, parquet.metadata.row_group(0)
        columns = [group.column(index) for index in range(group.num_columns)]
        with ParquetWriter(
            cut.output,
            schema,
            compression=_CODECS.get(columns[0].compression, columns[0].compression),
            use_deprecated_int96_timestamps=any(column.physical_type == "INT96" for column in columns),
            use_compliant_nested_type=not any(column.path_in_schema.endswith(".list.item") for column in columns),
        ) as writer:
            for table in _grouped(_kept(parquet.iter_batches(BATCH_ROWS, use_threads=False), cut.wanted)):
                writer.write_table(table)
            # A footer may hold more than the schema's metadata.
            footer = parquet.metadata.metadata or {}
            writer.add_key_value_metadata({key: footer[key] for key in footer if key != b"ARROW:schema"})


def cut_arrow(cut: Cut) -> None:
    with open_bytes(cut.source) as file:
        new = pa.ipc.new_file if skip_file_mark(file) else pa.ipc.new_stream
        stream = pa.ipc.open_stream(file)
        with new(cut.output, stream.schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)) as writer:
            for batch in _kept(stream, cut.wanted):
                writer.write_batch(batch)


def write_dataset(dataset: Any, wanted: bytes, output: BinaryIO) -> None:
    """As Parquet, with the features that give class labels their names."""
    from pyarrow.parquet import ParquetWriter

    schema = dataset.features.arrow_schema
    with ParquetWriter(output, schema) as writer:
        for table in _grouped(_kept(dataset_batches(dataset), wanted)):
            writer.write_table(table.cast(schema))


def cut_saved(folder: Path, wanted: bytes, output: Path) -> None:
    from datasets import Dataset

    dataset = Dataset.load_from_disk(str(folder.absolute()))
    dataset.select(list(compress(count(), wanted)), keep_in_memory=True).save_to_disk(str(output.absolute()))


def _kept(batches: Iterable[pa.RecordBatch], wanted: bytes) -> Iterator[pa.RecordBatch]:
    """By slices, because ``filter`` lacks some types, such as the string views that Polars writes."""
    start = 0
    for batch in batches:
        runs = _RUN.finditer(wanted[start : start + len(batch)])
        if slices := [batch[run.start() : run.end()] for run in runs]:
            yield pa.concat_batches(slices)
        start += len(batch)


def _grouped(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)
