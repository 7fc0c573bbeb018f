"""From a source and a choice of its rows to a new file or folder."""

import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_lora.core.permissions import restrict
from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.io.folders import folder_parts, is_saved
from lightning_lora.datamodules.io.objects import holds_rows
from lightning_lora.datamodules.io.parts import ContentError, TextUnit
from lightning_lora.datamodules.io.sources import find_parts, read_parts
from lightning_lora.datamodules.io.writers.formats import write_part
from lightning_lora.datamodules.io.writers.targets import Target, find_targets
from lightning_lora.errors import InputError, InputWarning

_OPTION = "data.train"


@dataclass(frozen=True)
class Written:
    """What ``write_rows`` did.

    Attributes:
        source: The value of ``data.train`` that gives the kept rows in their order. It is the output, unless reading
            that folder would pick or order its files otherwise.
    """

    kept: int
    source: list[str]


def require_unused(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"--output is {str(output)!r}, which exists. Name a new file or folder.")


def write_rows(source: Any, keep: Callable[[int], bool], output: Path, text_unit: TextUnit = "line") -> Written:
    """Write ``source`` to ``output``, in its own format, with only some of its rows.

    Args:
        source: A file, a folder, a glob or a hub name, or a list of those. Several files become a folder.
        keep: Whether the row of an id stays. The ids are those of ``readers.read(source, "data.train", text_unit)``.
        output: A path that does not exist. It is whole or absent afterwards.
        text_unit: What makes a row of plain text.
    """
    require_unused(output)
    if holds_rows(source):
        raise InputError(f"{_OPTION} is a Python object, which has no file to write back. Select its rows in Python.")
    targets = find_targets(source, find_parts(source, _OPTION), output)
    table = read_parts([target.part for target in targets], source, _OPTION, text_unit)
    totals = set(table.totals)
    choices = [bytes(bool(keep(row)) and row not in totals for row in rows) for rows in table.part_rows()]
    if not (kept := sum(map(sum, choices))):
        raise InputError(f"None of the {counted(len(table), 'row')} of {table.name} would be left. Keep at least one.")

    filled = [(target, wanted) for target, wanted in zip(targets, choices, strict=True) if any(wanted)]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # In a folder, the new file has its own name already, which tells a reader its format.
        with TemporaryDirectory(".part", f".{output.name}.", output.parent) as folder:
            new = Path(folder, output.name)
            notes = [note for target, wanted in filled for note in _write(target, wanted, new, text_unit)]
            names = _names_to_read(new, [target.name for target, _ in filled])
            restrict(new)
            require_unused(output)
            new.rename(output)
    except OSError as error:
        raise InputError(f"--output is {str(output)!r}, which could not be written: {first_line(error)}") from error

    if empty := [target.part.name for target, wanted in zip(targets, choices, strict=True) if not any(wanted)]:
        notes.append(f"Left out {counted(len(empty), 'file')} of which no row stays: {listing(empty)}.")
    if totals:
        notes.append(f"Left out {counted(len(totals), 'total')}, which would no longer add up.")
    for note in notes:
        warnings.warn(note, InputWarning, stacklevel=2)
    return Written(kept, [str(output / name) for name in names])


def _write(target: Target, wanted: bytes, output: Path, text_unit: TextUnit) -> list[str]:
    part, path = target.part, output / target.name
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        notes = write_part(part, wanted, path, text_unit)
    except ContentError as error:
        raise InputError(error.message(part.name)) from error
    for entry in target.siblings_in.iterdir() if target.siblings_in else ():
        if entry.name == "dataset_dict.json":
            shutil.copyfile(entry, path.parent / entry.name)
        elif is_saved(entry) and entry != part.holder:
            shutil.copytree(entry, path.parent / entry.name, dirs_exist_ok=True)
    return [f"{part.name}: {note}." for note in notes]


def _names_to_read(output: Path, names: list[Path]) -> list[Path]:
    try:
        found = [part.holder for part in folder_parts(output, "train", [])] if output.is_dir() else []
    except ContentError:
        return names
    return [Path()] if found == [output / name for name in names] else names
