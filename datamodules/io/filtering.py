"""Writing a source back in its own format, with only some of its rows, and with new values in some cells.

A *source* is the value of ``data.train``, and its *parts* are its files or data sets. A *keep mask* has one byte for
each row of a part, which is 1 if the row stays.

Each file is copied by a writer of its format. The copy is then read again and compared with the rows that were to be
written, and only after that does the output get its name.
"""

import glob
import gzip
import os
import re
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, count, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

from lightning_lora.core.permissions import restrict
from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.io.edits import cells_of_row, holds_value, plain_number
from lightning_lora.datamodules.io.formats import FORMAT_OF_SUFFIX, detect_format, file_part, format_suffix
from lightning_lora.datamodules.io.hf_datasets import filter_dataset_to_parquet, filter_saved_dataset, is_saved_dataset
from lightning_lora.datamodules.io.objects import is_in_memory
from lightning_lora.datamodules.io.parts import CellEdits, ContentError, FilterJob, Part, ReadContext, Record, TextUnit
from lightning_lora.datamodules.io.paths import folder_parts
from lightning_lora.datamodules.io.sources import find_parts, read_parts, source_items
from lightning_lora.datamodules.io.streams import is_gzip, open_bytes
from lightning_lora.datamodules.io.table import Table
from lightning_lora.errors import InputError, warn

_OPTION = "data.train"
_GZIP_SUFFIXES = (".gz", ".gzip")


@dataclass(frozen=True)
class FilterResult:
    """What ``write_rows`` wrote.

    Attributes:
        kept: The number of rows in the output.
        source: The value of ``data.train`` that gives the kept rows in their order. It is the output itself, or a list
            of its files if reading the folder would choose or order them differently.
    """

    kept: int
    source: list[str]


@dataclass(frozen=True)
class _Destination:
    """Where one part is written.

    Attributes:
        part: The part.
        name: The path below the output. It is empty if the output is this part's file.
        other_splits_in: The folder that holds the other splits, if the part is one split of a ``save_to_disk`` folder.
    """

    part: Part
    name: Path
    other_splits_in: Path | None = None


@dataclass(frozen=True)
class _Changes:
    """What to change in one part: its keep mask, and the new cells of rows that stay, by their position in the part."""

    keep_mask: bytes
    edits: Sequence[CellEdits]


def require_unused(output: Path) -> None:
    """Raise ``InputError`` if anything exists at the output path."""
    if os.path.lexists(output):
        raise InputError(f"--output is {str(output)!r}, which exists. Name a new file or folder.")


def write_rows(
    source: Any,
    keep: Callable[[int], bool],
    output: Path,
    text_unit: TextUnit = "line",
    edits: Sequence[CellEdits] = (),
) -> FilterResult:
    """Write ``source`` to ``output``, in its own format, with only some of its rows and with some cells changed.

    Args:
        source: A file, a folder, a glob or a hub name, or a list of those. Several files become a folder.
        keep: Returns whether the row with an id stays. The ids are those that ``read_table`` gives for ``data.train``.
        output: A path that does not exist. Afterwards it is either complete or still absent.
        text_unit: How much of a plain text file makes one row.
        edits: New values for cells, with one item for each column. Those of rows that do not stay are ignored.
    """
    require_unused(output)
    if is_in_memory(source):
        raise InputError(f"{_OPTION} is a Python object, which has no file to write back. Select its rows in Python.")
    destinations = _find_destinations(source, output)
    table = read_parts([destination.part for destination in destinations], source, _OPTION, text_unit)
    totals = set(table.totals)  # The ids of a spreadsheet's rows that sum up other rows. These are always left out.
    keep_masks = [bytes(bool(keep(row)) and row not in totals for row in rows) for rows in table.part_rows()]
    kept = sum(map(sum, keep_masks))
    if not kept:
        raise InputError(f"None of the {counted(len(table), 'row')} of {table.name} would be left. Keep at least one.")
    by_column = [_split_edits(column_edits, table, keep_masks) for column_edits in edits]
    edits_of_parts = [[each[part] for each in by_column if each[part].values] for part in range(len(keep_masks))]

    warnings = []
    written_names = []
    emptied_parts = []
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Inside a temporary folder the new file can have its final name, which tells a reader its format.
        with TemporaryDirectory(suffix=".part", prefix=f".{output.name}.", dir=output.parent) as folder:
            temporary = Path(folder, output.name)
            for destination, keep_mask, part_edits in zip(destinations, keep_masks, edits_of_parts, strict=True):
                if any(keep_mask):
                    warnings += _write_destination(destination, _Changes(keep_mask, part_edits), temporary, text_unit)
                    written_names.append(destination.name)
                else:
                    emptied_parts.append(destination.part.name)
            names_to_read = _names_to_read(temporary, written_names)
            restrict(temporary)
            require_unused(output)
            temporary.rename(output)
    except OSError as error:
        raise InputError(f"--output is {str(output)!r}, which could not be written: {first_line(error)}") from error

    if emptied_parts:
        warnings.append(f"Left out {counted(len(emptied_parts), 'file')} with no rows left: {listing(emptied_parts)}.")
    if totals:
        warnings.append(f"Left out {counted(len(totals), 'total')}, which would no longer add up.")
    for warning in warnings:
        warn(warning)
    return FilterResult(kept, [str(output / name) for name in names_to_read])


def _split_edits(edits: CellEdits, table: Table, keep_masks: list[bytes]) -> list[CellEdits]:
    """Return, for each part, the edits that change a row that stays, by the row's position in the part."""
    if edits.values and edits.column not in table.columns:
        raise InputError(f"{table.name} has no column {edits.column!r}. Name one of {listing(table.columns)}.")
    exact_table = table.with_exact_numbers(edits.column)
    starts = [rows.start for rows in table.part_rows()]
    values_of_parts: list[dict[int, Any]] = [{} for _ in starts]
    for row, value in sorted(edits.values.items()):
        if not 0 <= row < len(table):
            raise InputError(f"{table.name} has no row {row} to change. Its row ids are 0 to {len(table) - 1}.")
        part = bisect_right(starts, row) - 1
        position = int(row) - starts[part]
        # A workbook's cell that displays 3 may store 3.4, and then the number 3 is a change.
        old = (table if plain_number(value) is None else exact_table).record(row).get(edits.column)
        if keep_masks[part][position] and old != value:
            values_of_parts[part][position] = value
    return [CellEdits(edits.column, values) for values in values_of_parts]


def _find_destinations(source: Any, output: Path) -> list[_Destination]:
    """Decide where each part goes. Several files keep their paths relative to their common folder."""
    # An item is one path or hub name of the source. A part's container is the file, folder or data set that holds it.
    items = find_parts(source, _OPTION)
    paths = [_absolute(item) for item, _ in items if isinstance(item, Path)]
    for path in paths:
        if output.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--output is {str(output)!r}, inside the source {path}. Name a path outside it.")
    parts = [(item, part) for item, item_parts in items for part in item_parts]
    if len(parts) == 1:
        item, part = parts[0]
        if _is_written_as_one_file(source, item, part, output):
            _require_same_suffix(part, output)
            return [_Destination(part, Path())]
    if format_suffix(output) in FORMAT_OF_SUFFIX:
        raise InputError(
            f"--output is {str(output)!r}, and this source is written as a folder. "
            f"Name one, such as {without_suffix(output)}."
        )

    folders = [path if path.is_dir() else path.parent for path in paths]
    root = Path(os.path.commonpath(folders)) if folders else Path()
    destinations = []
    taken: set[Path] = set()
    for item, part in parts:
        if isinstance(part.container, Path):
            name = _absolute(part.container).relative_to(root)
            is_one_split = part.container.is_dir() and part.container != item
        else:
            name = Path(re.sub(r"[/:]+", "_", part.name) + ".parquet")
            is_one_split = False
        name = _unused_name(name, taken)
        taken.add(name)
        destinations.append(_Destination(part, name, item if is_one_split else None))
    return destinations


def _is_written_as_one_file(source: Any, item: Any, part: Part, output: Path) -> bool:
    """Return whether the only part becomes a file. For a folder, a glob or the hub, the output name decides."""
    if isinstance(part.container, Path) and part.container.is_dir():
        return False
    given = os.fspath(source_items(source)[0])
    is_named_directly = item == part.container and (Path(given) == item or not glob.has_magic(given))
    return is_named_directly or format_suffix(output) in FORMAT_OF_SUFFIX


def _require_same_suffix(part: Part, output: Path) -> None:
    is_local = isinstance(part.container, Path)
    suffix = format_suffix(part.container) if is_local else ".parquet"
    if format_suffix(output) != suffix:
        how = "in its own format" if is_local else "as Parquet"
        raise InputError(
            f"--output is {str(output)!r}, and {part.name} is written {how}. Name it {without_suffix(output)}{suffix}."
        )


def without_suffix(path: Path) -> Path:
    """Remove a suffix such as ``.csv`` or ``.csv.gz``. A name that has nothing else becomes ``filtered``."""
    return path.with_name(re.sub(r"(\.[a-z]\w*)?(\.gz|\.gzip)?$", "", path.name, count=1, flags=re.I) or "filtered")


def _unused_name(name: Path, taken: set[Path]) -> Path:
    """Number a name that is taken. A file that is listed twice may keep different rows each time."""
    if name not in taken:
        return name
    stem, dot, suffixes = name.name.partition(".")
    numbered = (name.parent / f"{stem}_{number}{dot}{suffixes}" for number in count(2))
    return next(other for other in numbered if other not in taken)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a symbolic link keeps its own name)


def _write_destination(destination: _Destination, changes: _Changes, output: Path, text_unit: TextUnit) -> list[str]:
    """Write one part and any other splits that go with it, and return the warnings about it."""
    part = destination.part
    path = output / destination.name
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        warnings = _write_verified(part, changes, path, text_unit)
    except ContentError as error:
        raise InputError(error.message(part.name)) from error
    if destination.other_splits_in is not None:
        for entry in destination.other_splits_in.iterdir():
            if entry.name == "dataset_dict.json":
                shutil.copyfile(entry, path.parent / entry.name)
            elif is_saved_dataset(entry) and entry != part.container:
                shutil.copytree(entry, path.parent / entry.name, dirs_exist_ok=True)
    return [f"{part.name}: {warning}." for warning in warnings]


def _write_verified(part: Part, changes: _Changes, path: Path, text_unit: TextUnit) -> list[str]:
    """Try the part's writers until the output reads back as the kept rows, and return that writer's warnings."""
    problems = []
    for warnings in _try_each_writer(part, changes, path, text_unit):
        problem = _find_difference(part, changes, path, text_unit)
        if problem is None:
            return warnings
        problems.append(problem)
    if changes.edits:
        columns = listing(repr(edits.column) for edits in changes.edits)
        raise ContentError(
            f"cannot be written with these rows and their new values of {columns}: {problems[0]} "
            "Nothing was written. Save the data as JSONL, and use that file."
        )
    raise ContentError(
        f"cannot be written with only these rows: {problems[0]} Nothing was written. Keep or drop one more row, "
        "or save the data as JSONL and score that."
    )


def _try_each_writer(part: Part, changes: _Changes, path: Path, text_unit: TextUnit) -> Iterator[list[str]]:
    """Write ``path`` with each of the part's writers in turn, and yield that writer's warnings."""
    source = part.container
    keep_mask = changes.keep_mask
    edits = changes.edits
    if not isinstance(source, Path):
        with _create_file(path, _has_gzip_suffix(path)) as output:
            filter_dataset_to_parquet(source, keep_mask, edits, output)
        yield ["it is a data set of the hub, so these rows of its training split were written as Parquet"]
    elif source.is_dir():
        filter_saved_dataset(source, keep_mask, edits, path)
        yield []
    else:
        # The output is compressed as the source is, unless its name adds or drops the suffix.
        changes_suffix = _has_gzip_suffix(path) != _has_gzip_suffix(source)
        is_compressed = _has_gzip_suffix(path) if changes_suffix else is_gzip(source)
        is_unchanged = all(keep_mask) and not edits
        writers = [_copy_whole] if is_unchanged else detect_format(source, text_unit).writers
        for writer in writers:
            with _create_file(path, is_compressed) as output:
                job = FilterJob(source, output, keep_mask, edits, ReadContext("train", text_unit))
                writer(job)
            yield job.warnings


def _copy_whole(job: FilterJob) -> None:
    with open_bytes(job.source) as file:
        shutil.copyfileobj(file, job.output)


def _find_difference(part: Part, changes: _Changes, path: Path, text_unit: TextUnit) -> str | None:
    """Return a sentence on how the file at ``path`` differs from the kept rows, or ``None`` if it has just those."""
    # Reading the part again also shows whether its file has changed since its rows were counted.
    expected = compress(enumerate(part.records(ReadContext("train", text_unit))), changes.keep_mask)
    try:
        written = folder_parts(path, "train", [])[0] if path.is_dir() else file_part(path)
        actual = written.records(ReadContext("train", text_unit))
        for row, (old, new) in enumerate(zip_longest(expected, actual)):
            match old, new:
                # The line numbers are not compared, since the lines have moved.
                case (position, (_, old_record)), (_, new_record):
                    if _is_as_asked(new_record, old_record, position, changes.edits):
                        continue
            return f"read back, the new file would differ from them at its row {row}."
    except ContentError as error:
        return f"read back, {error.message('it')}"
    return None


def _is_as_asked(new: Record, old: Record, position: int, edits: Sequence[CellEdits]) -> bool:
    """Return whether ``new`` is the record ``old``, with any cells that ``edits`` has for its position."""
    for column, value in cells_of_row(edits, position).items():
        if not holds_value(new.get(column), value):
            return False
        old = old | {column: new.get(column)}
    # A row that was too short to have the edited column has got blank cells before it.
    return new == old or (bool(edits) and _filled_cells(new) == _filled_cells(old))


def _filled_cells(record: Record) -> Record:
    return {key: cell for key, cell in record.items() if cell not in (None, "")}


def _has_gzip_suffix(path: Path) -> bool:
    return path.suffix.lower() in _GZIP_SUFFIXES


@contextmanager
def _create_file(path: Path, is_compressed: bool) -> Iterator[BinaryIO]:
    with gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) if is_compressed else path.open("wb") as file:
        yield cast(BinaryIO, file)


def _names_to_read(output: Path, names: list[Path]) -> list[Path]:
    """Return the paths, relative to ``output``, that have to be read to get the kept rows in their order.

    If reading the whole folder gives just the files ``names`` in that order, the result is the one empty path.
    """
    try:
        found = [part.container for part in folder_parts(output, "train", [])] if output.is_dir() else []
    except ContentError:
        return names
    return [Path()] if found == [output / name for name in names] else names
