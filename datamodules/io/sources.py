"""From what an option holds to its table."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from lightning_lora.core.permissions import SourceFiles
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.text import first_line, listing
from lightning_lora.core.validation import require_choice
from lightning_lora.datamodules.io.folders import folder_parts
from lightning_lora.datamodules.io.formats import file_part
from lightning_lora.datamodules.io.hub import HubName
from lightning_lora.datamodules.io.objects import holds_rows, object_part
from lightning_lora.datamodules.io.parts import ContentError, Part, TextUnit
from lightning_lora.datamodules.io.paths import expand, locate
from lightning_lora.datamodules.io.splits import SPLIT_OF_OPTION
from lightning_lora.datamodules.io.store import stored
from lightning_lora.datamodules.io.table import Table
from lightning_lora.errors import InputError, InputWarning


def check(source: Any, option: str) -> None:
    """Refuse a source that is missing or of a kind that is not read, without reading it or using the network."""
    _pieces(source, option)


def read(source: Any, option: str, text_unit: TextUnit = "line", progress: Progress = silent) -> Table:
    """The rows of ``source``. They are parsed the first time, and found in the cache after that.

    Args:
        source: A file, a folder, a glob or a hub name, or a list of those; or a ``datasets.Dataset`` or
            ``DatasetDict``, a DataFrame, or a list of dicts.
        option: The option that holds ``source``. It is named in messages, and picks among a source's splits.
        text_unit: What makes a row of plain text.
        progress: Shows the parsing.
    """
    require_choice("data.text_unit", text_unit, get_args(TextUnit))
    parts = [part for _, parts in find_parts(source, option) for part in parts]
    return read_parts(parts, source, option, text_unit, progress)


def find_parts(source: Any, option: str) -> list[tuple[Any, list[Part]]]:
    """Each path, hub name or object that ``source`` stands for, with the parts that are read of it."""
    return [(piece, _parts(piece, option, SPLIT_OF_OPTION[option])) for piece in _pieces(source, option)]


def read_parts(parts: list[Part], source: Any, option: str, text_unit: TextUnit, progress: Progress = silent) -> Table:
    places = _places(source)
    whereabouts = ascii(list(map(os.path.realpath, places))) if places else ""
    lease, manifest = stored(parts, whereabouts, SPLIT_OF_OPTION[option], text_unit, progress)

    names = [part.name for part in parts]
    name = os.fspath(source) if len(parts) > 1 and isinstance(source, str | os.PathLike) else listing(names, 2)
    if not manifest.rows:
        subject = option if name == option else f"{option} is {name!r}, which"
        raise InputError(f"{subject} has no rows. Give at least one.")
    for part, notes in zip(parts, manifest.notes, strict=True):
        _warn(part.name, notes)
    holders = [part.holder for part in parts if isinstance(part.holder, Path)]
    files = [file for holder in holders for file in (holder, *holder.glob("*.arrow"))]
    return Table(name, names, lease, manifest, SourceFiles([*files, *filter(Path.is_dir, places)]))


def _places(source: Any) -> list[Path]:
    """Return the paths and patterns as they were given. Rows from Python have none."""
    items = source if isinstance(source, list | tuple) else [source]
    return [] if holds_rows(source) else [expand(os.fspath(item)) for item in items]


def _pieces(source: Any, option: str) -> list[Any]:
    """The paths and hub names that ``source`` lists or matches, or the object that holds its rows."""
    if holds_rows(source):
        return [source]
    items = source if isinstance(source, list | tuple) else [source]
    if not items:
        raise InputError(f"{option} is an empty list. Give at least one file or row.")
    pieces: list[Path | HubName] = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InputError(
                f"{option} has a value of type {type(item).__name__}. Give a file, a folder, a glob, a hub name or "
                "a list of those; or a datasets.Dataset, a DataFrame or a list of dicts."
            )
        with _naming(os.fspath(item)):
            hub_name = HubName.parse(item) if isinstance(item, str) else None
            pieces += [hub_name] if hub_name else locate(os.fspath(item), option)
    return pieces


def _parts(piece: Any, option: str, split: str) -> list[Part]:
    notes: list[str] = []
    name = str(piece) if isinstance(piece, Path | HubName) else option
    with _naming(name):
        if isinstance(piece, Path):
            parts = folder_parts(piece, split, notes) if piece.is_dir() else [file_part(piece)]
        elif isinstance(piece, HubName):
            parts = [piece.part(split, notes)]
        else:
            parts = [object_part(piece, name, split, notes)]
    _warn(name, notes)
    return parts


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ContentError as error:
        raise InputError(error.message(name)) from error
    except OSError as error:
        raise InputError(f"{name} could not be read: {first_line(error)}") from error


def _warn(name: str, notes: list[str]) -> None:
    for note in notes:
        warnings.warn(f"{name}: {note}.", InputWarning, stacklevel=1)
