"""A file for each site, of which a process reads only its own share."""

import os
from pathlib import Path
from typing import Any

from lightning_lora.datamodules.readers.paths import locate, natural_order
from lightning_lora.errors import InputError


def site_files(source: Any, option: str) -> list[Path]:
    """What a source names, without opening anything, in an order that does not depend on how it names them."""
    items = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    found = {path for item in items for path in locate(os.fspath(item), option)}
    return sorted(found, key=natural_order) if all(path.is_file() for path in found) else []


def sites_of(sources: dict[str, Any], processes: int) -> dict[str, list[Path]]:
    """The training files; and the validation files, if there is one for each of those."""
    train = site_files(sources.get("train"), "data.train")
    if len(train) < max(2, processes):
        raise InputError(
            f"federated.partition is files, and data.train names {len(train)}. Give a list or a glob of files, such as "
            f"'sites/*.csv', with one for each client and at least {max(2, processes)}."
        )
    validation = site_files(sources.get("validation"), "data.validation")
    return {"train": train} | ({"validation": validation} if len(validation) == len(train) else {})


def site_names(files: list[Path]) -> list[str]:
    """The files' stems, or else their folders' names, or else their paths: the first that tell them apart."""
    for names in ([file.name.partition(".")[0] for file in files], [file.parent.name for file in files]):
        if len(set(names)) == len(files):
            return names
    return list(map(str, files))
