"""Reading and filtering data sets of the ``datasets`` library: in memory, saved in a folder, or on the hub.

A *part* is one file, folder or object among those that an option such as ``data.train`` names. A ``keep_mask`` has a
byte for each row, which is 0 if the row is to be left out.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa

from lightning_lora.compat.datasets import DATA_FILES
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.text import first_line, suggestion
from lightning_lora.datamodules.io.arrow import BATCH_ROWS, arrow_records, kept_row_groups
from lightning_lora.datamodules.io.arrow_edits import edited_batches
from lightning_lora.datamodules.io.parts import CellEdits, ContentError, NumberedRecords, Part, ReadContext, file_digest
from lightning_lora.datamodules.io.splits import choose_split, recognize_split

_HUB_NAME = re.compile(
    r"(?P<scheme>hf:)?(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?"
    r"(?::(?P<config>[^:/]*)(?::(?P<split>.+))?)?",
    re.ASCII,
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2}\w*$")
_COMMON_FOLDER_NAMES = {"data", "dataset", "datasets"}


@dataclass(frozen=True)
class HubName:
    """A data set on the Hugging Face hub, which the user writes as ``owner/name[@revision][:config[:split]]``."""

    repository: str
    config: str | None
    split: str | None
    revision: str | None = None

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """Parse a hub name. Return ``None`` for anything that may be a mistyped path, unless it starts with ``hf:``."""
        match = _HUB_NAME.fullmatch(source)
        if not match or (not match["scheme"] and _may_be_path(match["owner"], match["name"])):
            return None
        return cls(f"{match['owner']}/{match['name']}", match["config"] or None, match["split"], match["revision"])

    def __str__(self) -> str:
        revision = "" if self.revision is None else f"@{self.revision}"
        return f"{self.repository}{revision}:{self.config or ''}:{self.split or ''}".rstrip(":")

    def load(self, default_split: str, warnings: list[str]) -> Part:
        """Download the data set, and return the split that the name gives, or else ``default_split``."""
        # Since version 4, datasets runs no code from a repository.
        import datasets

        try:
            loaded = datasets.load_dataset(self.repository, self.config, split=self.split, revision=self.revision)
        except Exception as error:  # The hub, the network and every format's builder have errors of their own.
            raise ContentError(
                f"is not a file here, and could not be loaded from the hub: {' '.join(str(error).split())[:400]} "
                f"(A config and a split are named as in {self.repository}:CONFIG:SPLIT.)"
            ) from error
        if self.split is None:
            fix = f"Name one, as in {self.repository}:{self.config or ''}:SPLIT."
            loaded = loaded[choose_split(list(loaded), default_split, warnings, fix)]
        return dataset_part(loaded, str(self))


def dataset_part(dataset: Any, name: str) -> Part:
    """Return the ``Part`` that describes a ``datasets.Dataset``. Its digest takes one pass over the rows."""
    digest = hashlib.sha256(json.dumps(dataset.features.to_dict(), default=str).encode())
    for batch in _dataset_batches(dataset):
        digest.update(batch.serialize())
    return Part(name, digest.hexdigest(), partial(_read_dataset, dataset), dataset)


def filter_dataset_to_parquet(dataset: Any, keep_mask: bytes, edits: Sequence[CellEdits], output: BinaryIO) -> None:
    """Write the kept rows of a ``datasets.Dataset`` as Parquet, with the features that name its class labels."""
    from pyarrow.parquet import ParquetWriter

    schema = dataset.features.arrow_schema
    with ParquetWriter(output, schema) as writer:
        batches = edited_batches(_dataset_batches(dataset), edits, dataset.features.to_dict())
        for table in kept_row_groups(batches, keep_mask):
            writer.write_table(table.cast(schema))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether ``Dataset.save_to_disk`` wrote this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_dataset_part(folder: Path) -> Part:
    """Return the part for a folder that ``Dataset.save_to_disk`` wrote."""
    try:
        shards = [shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())[DATA_FILES]]
    except (ValueError, KeyError, TypeError) as error:
        raise ContentError(f"has a damaged state.json: {first_line(error)}. Save it again.") from error
    digest = " ".join(file_digest(folder / name) for name in ("dataset_info.json", *shards))
    return Part(str(folder), digest, partial(_read_saved_dataset, folder), folder)


def filter_saved_dataset(folder: Path, keep_mask: bytes, edits: Sequence[CellEdits], output: Path) -> None:
    """Save the kept rows of a ``save_to_disk`` folder as another such folder."""
    from datasets import Dataset

    dataset = Dataset.load_from_disk(str(folder.absolute()))
    if edits:
        # The other columns stay on disk, as they would not with `Dataset.map`.
        batches = edited_batches(dataset.data.to_batches(BATCH_ROWS), edits, dataset.features.to_dict())
        # `datasets` caches what it computes from a data set under this value, so it must change with the cells.
        new_fingerprint = fingerprint(saved_dataset_part(folder).digest, repr(edits))
        table = pa.Table.from_batches(batches)
        edited = Dataset(table, dataset.info, dataset.split, fingerprint=new_fingerprint)
        dataset = edited.with_format(**_format_arguments(dataset.format))
    kept_rows = [row for row, is_kept in enumerate(keep_mask) if is_kept]
    dataset.select(kept_rows, keep_in_memory=True).save_to_disk(str(output.absolute()))


def _format_arguments(data_format: dict[str, Any]) -> dict[str, Any]:
    """Turn the value of ``Dataset.format`` into the arguments of ``Dataset.with_format``."""
    return {key: data_format[key] for key in ("type", "columns", "output_all_columns")} | data_format["format_kwargs"]


def _read_saved_dataset(folder: Path, context: ReadContext) -> NumberedRecords:
    from datasets import Dataset

    try:
        dataset = Dataset.load_from_disk(str(folder.absolute()))
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise ContentError(f"is damaged or empty: {first_line(error)}. Save it again.") from error
    return _read_dataset(dataset, context)


def _read_dataset(dataset: Any, context: ReadContext) -> NumberedRecords:
    return arrow_records(_dataset_batches(dataset), dataset.features.to_dict(), context)


def _dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    # The Arrow format decodes no images, and ignores any transform or choice of columns.
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        yield from table.combine_chunks().to_batches()


def _may_be_path(folder: str, name: str) -> bool:
    """Return whether ``folder/name`` looks like a local path, perhaps with a typing error in the folder."""
    if _FILE_SUFFIX.search(name) or recognize_split(name) or folder in _COMMON_FOLDER_NAMES or Path(folder).exists():
        return True
    folders_with_name = (entry.name for entry in Path().iterdir() if _contains(entry, name))
    return bool(suggestion(folder, folders_with_name))


def _contains(folder: Path, name: str) -> bool:
    try:
        return (folder / name).exists()
    except PermissionError:
        return False
