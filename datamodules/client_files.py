"""Assigning a data file to each federated client, so that a process reads only the files of its own clients.

A *client* is one participant in federated learning, which trains on its own rows. One process may run several clients.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_lora.datamodules.io.paths import find_paths, natural_sort_key
from lightning_lora.datamodules.io.sources import source_items
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.errors import InputError

_NAMING_RULES: tuple[Callable[[Path], str], ...] = (
    lambda file: file.name.partition(".")[0],
    lambda file: file.parent.name,
)
"""The ways in which a file may name its client: by its stem, as ``paris.csv`` does, or as ``paris/train.csv`` does."""


def find_client_files(
    sources: Mapping[str, Any], max_rows: int | None, trainer: Trainer | None
) -> dict[str, list[Path]]:
    """Return the clients' files for each split, as :func:`assign_client_files` assigns them.

    The result is empty unless one of the Trainer's callbacks asks for one client for each training file.
    """
    if trainer is None or "train" not in sources or not data_requirements(trainer).one_client_per_file:
        return {}
    if max_rows is not None:
        raise InputError("data.max_rows is set, and would cut the last clients' files. Unset it.")
    return assign_client_files(sources, trainer.world_size)


def assign_client_files(sources: Mapping[str, Any], processes: int) -> dict[str, list[Path]]:
    """Return the clients' files for each split that has one for every client, without opening any.

    The training files are sorted by name. If there are several validation files, each goes to the client whose
    training file has the same stem or folder name, or else the same position in a list.
    """
    train = _local_files(sources.get("train"), "data.train")
    validation = _local_files(sources.get("validation"), "data.validation")
    if len(train) < processes:
        raise InputError(
            f"federated.partition is files, and data.train is {sources['train']!r:.80}. Give a list or a glob of "
            "files, such as 'sites/*.csv', with one for each client and at least one for each process."
        )
    ordered = sorted(train, key=natural_sort_key)
    if len(validation) < 2:
        return {"train": ordered}

    if len(validation) == len(train):
        for name_of in _NAMING_RULES:
            validation_by_name = {name_of(file): file for file in validation}
            if len(validation_by_name) == len(train) and validation_by_name.keys() == set(map(name_of, train)):
                return {"train": ordered, "validation": [validation_by_name[name_of(file)] for file in ordered]}
        given = (sources["train"], sources["validation"])
        if all(isinstance(source, list | tuple) and len(source) == len(train) for source in given):
            return {"train": ordered, "validation": [validation[train.index(file)] for file in ordered]}
    raise InputError(
        f"It is not clear which of the {len(validation)} validation files is which of the {len(train)} clients'. "
        "Give each one with its training file's name or folder, or two lists in the same order; or one file, "
        "which is the server's."
    )


def client_names(files: list[Path]) -> list[str]:
    """Return a different name for each client: its file's stem, or else its folder's name, or else the whole path.

    Example:
        >>> client_names([Path("paris/train.csv"), Path("oslo/train.csv")])
        ['paris', 'oslo']
    """
    for name_of in _NAMING_RULES:
        names = list(map(name_of, files))
        if len(set(names)) == len(files):
            return names
    return list(map(str, files))


def _local_files(source: Any, option: str) -> list[Path]:
    """Return the files that a source names, or an empty list if any part of the source is not a local file."""
    items = source_items(source)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    paths = list(dict.fromkeys(path for item in items for path in find_paths(os.fspath(item), option)))
    return paths if all(path.is_file() for path in paths) else []
