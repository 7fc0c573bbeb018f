"""Writing results so that each file is either complete or absent, and never overwrites an earlier result."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from lightning_lora.core.permissions import has_private_sources, restrict
from lightning_lora.errors import InputError

# These match each place where a spreadsheet may start a cell that would be a formula: one that begins with - = + or @,
# or with the full-width form of one.
_CELL_START = r"(?:^|(?<=[;|\t\r\n]))"
_FORMULA = r'(?=(?:"|[^\S\t\r\n])*+[-=+@\uff0d\uff1d\uff0b\uff20])'
_FORMULA_START = re.compile(_CELL_START + _FORMULA)
_ADDED_APOSTROPHE = re.compile(f"{_CELL_START}'{_FORMULA}")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?%?|-inf")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or a folder, and rename it to ``path`` if the block succeeds.

    The result gets no wider read permissions than the data files that the process has open.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.{os.getpid()}.part")
    old = path.with_name(f".{path.name}.{os.getpid()}.old")
    new = part
    try:
        if has_private_sources():  # A private folder hides the result until it has its own permissions.
            remove_path(part)
            part.mkdir(0o700)
            new = part / path.name
        yield new
        restrict(new)
        if path.is_dir():  # A rename cannot replace a folder that has content.
            path.rename(old)
        new.replace(path)
        remove_path(old)
    except Exception as error:
        # A failure of the system that names no file, such as a full disk, is raised again with the name of `path`.
        code = _os_error_code(error)
        if code is None or getattr(error, "filename", None):
            raise
        raise OSError(code, os.strerror(code), str(path)) from error
    finally:
        remove_path(part)


def _os_error_code(error: Exception) -> int | None:
    """Find the system's error number. safetensors, tokenizers and torch report a full disk in errors of their own."""
    if match := re.search(r"\(os error (\d+)\)", str(error)):
        return int(match[1])
    for cause in (error, error.__context__):
        if isinstance(cause, OSError) and cause.errno:
            return cause.errno
    return None


def remove_path(path: Path) -> None:
    """Delete a file, or a folder with its contents, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def numbered_folder(parent: Path) -> Path:
    """Create and return the next free ``version_<n>`` in ``parent``. Two callers at once get different folders."""
    endings = (path.name.removeprefix("version_") for path in parent.glob("version_*"))
    number = max((int(ending) for ending in endings if ending.isdecimal()), default=-1) + 1
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = parent / f"version_{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder


def back_up_existing(path: Path) -> None:
    """Make room for a new result by renaming an earlier one, if any, to ``<name>_earlier_<n>``."""
    if path.exists():
        names = (path.with_name(f"{path.stem}_earlier_{n}{path.suffix}") for n in count(1))
        path.rename(next(name for name in names if not name.exists()))


def require_new_folder(folder: str | os.PathLike[str]) -> None:
    """Raise ``InputError`` unless ``folder`` is absent or empty."""
    path = Path(folder).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"Cannot write to {folder}, which is in use. Name a new folder.")


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, with its line endings as they are."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write an indented JSON file atomically. ``content`` must hold no NaN or infinity."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with ``None``, in a number or throughout nested dictionaries.

    Example:
        >>> finite_or_none({"loss": float("nan"), "scores": {"a": 1.0}})
        {'loss': None, 'scores': {'a': 1.0}}
    """
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """Write a CSV file with a column for every key that any of the lines has."""
    names = list(dict.fromkeys(name for line in lines for name in line))
    write_csv_rows(path, [names, *(map(line.get, names) for line in lines)])


def write_csv_rows(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows of cells, the header first, as a CSV file that is safe to open in a spreadsheet.

    The file starts with a byte-order mark, without which Excel does not read it as UTF-8.
    """
    with (
        atomic_path(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        for row in rows:
            writer.writerow(cell if cell is None else spreadsheet_text(str(cell)) for cell in row)


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before every part of ``text`` that a spreadsheet could run as a formula.

    A spreadsheet that expects another separator than the comma does not see the quotes around a cell. It starts a new
    cell after each of its own separators and after each line break, so those places count as well as the start.

    Example:
        >>> spreadsheet_text("a;=1+1")
        "a;'=1+1"
    """
    return text if _NEGATIVE_NUMBER.fullmatch(text) else _FORMULA_START.sub("'", text)


def original_text(cell: str) -> str:
    """Take away the apostrophes that :func:`spreadsheet_text` adds.

    Example:
        >>> original_text("'tis;'=1+1")
        "'tis;=1+1"
    """
    return _ADDED_APOSTROPHE.sub("", cell)
