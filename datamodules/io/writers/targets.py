"""Deciding where each part of a source goes."""

import glob
import os
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from lightning_lora.datamodules.io.formats import READERS, format_suffix
from lightning_lora.datamodules.io.parts import Part
from lightning_lora.errors import InputError


@dataclass(frozen=True)
class Target:
    """Where a part goes.

    Attributes:
        name: Its path below the output. Empty if it is the output.
        siblings_in: The folder of the other splits, if the part is one of those that ``save_to_disk`` wrote.
    """

    part: Part
    name: Path
    siblings_in: Path | None = None


def find_targets(source: Any, found: list[tuple[Any, list[Part]]], output: Path) -> list[Target]:
    """``found`` is what ``find_parts`` gives for ``source``."""
    paths = [_absolute(piece) for piece, _ in found if isinstance(piece, Path)]
    for path in paths:
        if output.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--output is {str(output)!r}, inside the source {path}. Name a path outside it.")
    parts = [part for _, each in found for part in each]
    if len(parts) == 1 and _is_one_file(source, found[0][0], parts[0], output):
        _require_same_suffix(parts[0], output)
        return [Target(parts[0], Path())]
    if format_suffix(output) in READERS:
        raise InputError(
            f"--output is {str(output)!r}, and this source is written as a folder. "
            f"Name one, such as {_without_suffix(output)}."
        )

    homes = [path if path.is_dir() else path.parent for path in paths]
    root = Path(os.path.commonpath(homes)) if homes else Path()
    targets, taken = [], set[Path]()
    for piece, each in found:
        for part in each:
            is_local = isinstance(part.holder, Path)
            name = _absolute(part.holder).relative_to(root) if is_local else _hub_file(part)
            is_split = is_local and part.holder.is_dir() and part.holder != piece
            targets.append(Target(part, _unused(name, taken), piece if is_split else None))
    return targets


def _is_one_file(source: Any, piece: Any, part: Part, output: Path) -> bool:
    """Where the only file was found in a folder, by a pattern or on the hub, the output's name decides."""
    if isinstance(part.holder, Path) and part.holder.is_dir():
        return False
    given = os.fspath(source[0] if isinstance(source, list | tuple) else source)
    is_named = piece == part.holder and (Path(given) == piece or not glob.has_magic(given))
    return is_named or format_suffix(output) in READERS


def _require_same_suffix(part: Part, output: Path) -> None:
    is_local = isinstance(part.holder, Path)
    suffix, how = (format_suffix(part.holder), "in its own format") if is_local else (".parquet", "as Parquet")
    if format_suffix(output) != suffix:
        raise InputError(
            f"--output is {str(output)!r}, and {part.name} is written {how}. Name it {_without_suffix(output)}{suffix}."
        )


def _without_suffix(path: Path) -> Path:
    return path.with_name(re.sub(r"(\.[a-z]\w*)?(\.gz|\.gzip)?$", "", path.name, count=1, flags=re.I) or "filtered")


def _hub_file(part: Part) -> Path:
    return Path(re.sub(r"[/:]+", "_", part.name) + ".parquet")


def _unused(name: Path, taken: set[Path]) -> Path:
    """A file that is listed twice has other rows to keep each time."""
    stem, dot, suffixes = name.name.partition(".")
    if name in taken:
        names = (name.parent / f"{stem}_{n}{dot}{suffixes}" for n in count(2))
        name = next(other for other in names if other not in taken)
    taken.add(name)
    return name


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)
