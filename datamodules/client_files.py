"""A file for each site, of which a process reads only its own share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_lora.datamodules.io.paths import find_paths, natural_sort_key
from lightning_lora.errors import InputError

_NAMINGS: tuple[Callable[[Path], str], ...] = (lambda file: file.name.partition(".")[0], lambda file: file.parent.name)


def assign_client_files(sources: dict[str, Any], processes: int) -> dict[str, list[Path]]:
    """The training files by name, without opening any; and each one's validation file, if there are several."""
    train, validation = (_files(sources.get(split), f"data.{split}") for split in ("train", "validation"))
    if len(train) < processes:
        raise InputError(
            f"federated.partition is files, and data.train is {sources['train']!r:.80}. Give a list or a glob of "
            "files, such as 'sites/*.csv', with one for each client and at least one for each process."
        )
    ordered = sorted(train, key=natural_sort_key)
    if len(validation) < 2:
        return {"train": ordered}
    are_listed = all(isinstance(sources[split], list | tuple) for split in ("train", "validation"))
    are_listed = are_listed and (len(sources["train"]), len(sources["validation"])) == (len(train), len(train))
    for key in _NAMINGS:
        named = {key(file): file for file in validation}
        if len(named) == len(validation) == len(train) and named.keys() == set(map(key, train)):
            return {"train": ordered, "validation": [named[key(file)] for file in ordered]}
    if not are_listed or len(validation) != len(train):
        raise InputError(
            f"It is not clear which of the {len(validation)} validation files is which of the {len(train)} clients'. "
            "Give each one with its training file's name or folder, or two lists in the same order; or one file, "
            "which is the server's."
        )
    return {"train": ordered, "validation": [validation[train.index(file)] for file in ordered]}


def client_names(files: list[Path]) -> list[str]:
    """The files' stems, or else their folders' names, or else their paths: the first that tell them apart."""
    return next(names for key in (*_NAMINGS, str) if len(set(names := list(map(key, files)))) == len(files))


def _files(source: Any, option: str) -> list[Path]:
    """None, unless the source is nothing but files."""
    items = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    found = list(dict.fromkeys(path for item in items for path in find_paths(os.fspath(item), option)))
    return found if all(path.is_file() for path in found) else []
