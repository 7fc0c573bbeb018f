"""Writing and reading the pool in a run's ``selection/`` folder.

The *pool* is the set of all training rows, together with the ids that each round of active learning has chosen.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lora.core.files import atomic_path, write_json
from lightning_lora.core.manifest import read_manifest, reporting_damage
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids, Pool

VERSION = 1
FOLDER = "selection"

_FORMAT = "lightning_lora.pool"
_MANIFEST = "manifest.json"
_REPAIR = "Copy it again."

RecordReader = Callable[[int], Mapping[str, Any]]
"""Takes a row's id, and returns the row as the user gave it."""


def save_pool(folder: Path, pool: Pool, read_record: RecordReader, metadata: Mapping[str, Any]) -> None:
    """Write the labelled and unlabelled rows, and then the manifest, which alone defines the pool."""
    labeled = pool.labeled
    _write_records(folder / "labeled.json", labeled, read_record)
    _write_records(folder / "unlabeled.json", pool.unlabeled, read_record)
    with atomic_path(folder / "labeled_idx.npy") as temporary, temporary.open("wb") as file:
        np.save(file, labeled, allow_pickle=False)
    # The pool's ids are saved compactly, as all numbers below `span` except the `excluded` ones.
    span = int(pool.rows[-1]) + 1
    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "pool_fingerprint": pool.fingerprint,
        **metadata,
        "round": len(pool.rounds),
        "labeled": len(labeled),
        "unlabeled": len(pool.rows) - len(labeled),
        "span": span,
        "excluded": np.setdiff1d(np.arange(span), pool.rows).tolist(),
        "chosen": [ids.tolist() for ids in pool.rounds],
    }
    write_json(folder / _MANIFEST, manifest)


def pool_folder(path: str | os.PathLike[str]) -> Path:
    """Return the ``selection/`` folder, given that folder itself or the run that holds it."""
    folder = Path(path).expanduser()
    return folder / FOLDER if (folder / FOLDER).is_dir() else folder


def read_pool_manifest(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the manifest of the pool in a run's folder or its ``selection/``."""
    file = pool_folder(path) / _MANIFEST
    if not file.is_file():
        raise InputError(f"{os.fspath(path)!r} has no saved pool. Give a run that has {FOLDER}/{_MANIFEST}.")
    other_format = f"Give a run's {FOLDER}/."
    return read_manifest(file, newest_version=VERSION, repair=_REPAIR, formats=[_FORMAT], other_format=other_format)


def read_pool(path: str | os.PathLike[str]) -> Pool:
    """Read which rows an active-learning run chose, from the run's folder or its ``selection/``.

    Returns:
        A pool with the row ids ``labeled`` and ``unlabeled``, and with ``rounds``, the ids that each round added.
    """
    manifest = read_pool_manifest(path)
    file = pool_folder(path) / _MANIFEST
    with reporting_damage(file, _REPAIR):
        rows = np.setdiff1d(np.arange(manifest["span"]), manifest["excluded"])
        pool = Pool(rows, manifest["pool_fingerprint"])
        for chosen in manifest["chosen"]:
            pool.add(chosen, str(file))
    return pool


def _write_records(path: Path, ids: Ids, read_record: RecordReader) -> None:
    """Write what ``json.dump`` would write with an indent of 4, but one record at a time to bound the memory."""
    encode = json.JSONEncoder(indent=4, ensure_ascii=False).encode
    # `backslashreplace` turns half a surrogate pair, which an unused column may hold, into its JSON escape again.
    with atomic_path(path) as part, part.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write("[")
        for index, row in enumerate(ids.tolist()):
            file.write(",\n    " if index else "\n    ")
            file.write(encode(read_record(row)).replace("\n", "\n    "))
        file.write("\n]\n" if len(ids) else "]\n")
