"""Turning the value of an option such as ``data.train`` into a ``Table``.

That value is a *source*. It has one or more *items*, each a path, a hub name or a Python object. The *parts* of an item
are the files or data sets that it stands for, such as the files in a folder.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from lightning_lora.core.permissions import SourceFiles
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.text import first_line, listing
from lightning_lora.core.validation import require_choice
from lightning_lora.datamodules.io.formats import file_part
from lightning_lora.datamodules.io.hf_datasets import HubName
from lightning_lora.datamodules.io.objects import is_in_memory, object_part
from lightning_lora.datamodules.io.parts import ContentError, Part, TextUnit
from lightning_lora.datamodules.io.paths import expand_path, find_paths, folder_parts
from lightning_lora.datamodules.io.splits import SPLIT_OF_OPTION
from lightning_lora.datamodules.io.store import store_rows
from lightning_lora.datamodules.io.table import Table
from lightning_lora.errors import InputError, warn


def check_source(source: Any, option: str) -> None:
    """Raise ``InputError`` if a source is missing or of an unsupported type, without reading or downloading it."""
    _resolve_source(source, option)


def read_table(source: Any, option: str, text_unit: TextUnit = "line", progress: Progress = silent) -> Table:
    """Return the rows of a source. They are parsed the first time, and found in the cache after that.

    Args:
        source: A file, a folder, a glob or a hub name, or a list of those; or a ``datasets.Dataset`` or
            ``DatasetDict``, a DataFrame, or a list of dicts.
        option: The option that holds ``source``. Messages name it, and it chooses among a source's splits.
        text_unit: How much of a plain text file makes one row.
        progress: Shows the progress of parsing.
    """
    require_choice("data.text_unit", text_unit, get_args(TextUnit))
    parts = [part for _, item_parts in find_parts(source, option) for part in item_parts]
    return read_parts(parts, source, option, text_unit, progress)


def source_items(source: Any) -> Sequence[Any]:
    """Return the items of a source that is a list, or else a list with the source as its only item."""
    return source if isinstance(source, list | tuple) else [source]


def find_parts(source: Any, option: str) -> list[tuple[Any, list[Part]]]:
    """Return each path, hub name or object that a source stands for, with the parts that are to be read from it."""
    return [(item, _item_parts(item, option)) for item in _resolve_source(source, option)]


def read_parts(parts: list[Part], source: Any, option: str, text_unit: TextUnit, progress: Progress = silent) -> Table:
    """Return one table with the rows of all the ``parts`` of a source, and issue their readers' warnings."""
    part_names = [part.name for part in parts]
    is_folder_or_glob = len(parts) > 1 and isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_folder_or_glob else listing(part_names, 2)
    given_paths = [] if is_in_memory(source) else [expand_path(os.fspath(item)) for item in source_items(source)]
    # The cache uses this text to recognise the same paths again, so that an edited file replaces its earlier entry.
    location = ascii(list(map(os.path.realpath, given_paths))) if given_paths else ""

    stored = store_rows(parts, name, location, SPLIT_OF_OPTION[option], text_unit, progress)
    if not stored.metadata.rows:
        subject = option if name == option else f"{option} is {name!r}, which"
        raise InputError(f"{subject} has no rows. Give at least one.")
    for part, warnings in zip(parts, stored.metadata.warnings, strict=True):
        _issue_warnings(part.name, warnings)

    # What a run writes is kept as private as these files and folders. A saved Hugging Face data set is a folder, whose
    # rows are in its Arrow files.
    local_paths = [part.container for part in parts if isinstance(part.container, Path)]
    files = [file for path in local_paths for file in (path, *path.glob("*.arrow"))]
    return Table(name, part_names, stored, SourceFiles([*files, *filter(Path.is_dir, given_paths)]))


def _resolve_source(source: Any, option: str) -> list[Any]:
    """Return the paths and hub names that a source lists or matches, or else the object that holds its rows."""
    if is_in_memory(source):
        return [source]
    if not source_items(source):
        raise InputError(f"{option} is an empty list. Give at least one file or row.")
    resolved: list[Path | HubName] = []
    for item in source_items(source):
        if not isinstance(item, str | os.PathLike):
            raise InputError(
                f"{option} has a value of type {type(item).__name__}. Give a file, a folder, a glob, a hub name or "
                "a list of those; or a datasets.Dataset, a DataFrame or a list of dicts."
            )
        with _naming_errors(os.fspath(item)):
            hub_name = HubName.parse(item) if isinstance(item, str) else None
            resolved += [hub_name] if hub_name else find_paths(os.fspath(item), option)
    return resolved


def _item_parts(item: Any, option: str) -> list[Part]:
    split = SPLIT_OF_OPTION[option]
    name = str(item) if isinstance(item, Path | HubName) else option
    warnings: list[str] = []
    with _naming_errors(name):
        if isinstance(item, Path):
            parts = folder_parts(item, split, warnings) if item.is_dir() else [file_part(item)]
        elif isinstance(item, HubName):
            parts = [item.load(split, warnings)]
        else:
            parts = [object_part(item, name, split, warnings)]
    _issue_warnings(name, warnings)
    return parts


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Turn an error from reading into an ``InputError`` that starts with ``name``."""
    try:
        yield
    except ContentError as error:
        raise InputError(error.message(name)) from error
    except OSError as error:
        raise InputError(f"{name} could not be read: {first_line(error)}") from error


def _issue_warnings(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        warn(f"{name}: {warning}.", on_every_rank=True)  # In a federated run, each process may read other files.
