"""The files of ``selection/``: the pool and its manifest."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lora.core.files import atomic_path, write_json
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Ids, Pool

VERSION = 1
FOLDER = "selection"

_FORMAT = "lightning_lora.pool"

Point = dict[str, float]
"""A round's ``round``, its number of ``labels``, and its metrics."""


def save_pool(folder: Path, pool: Pool, record: Callable[[int], Mapping[str, Any]], notes: Mapping[str, Any]) -> None:
    """The manifest comes last, and alone says what the pool is."""
    labeled = pool.labeled
    for name, ids in (("labeled", labeled), ("unlabeled", pool.unlabeled)):
        _write_records(folder / f"{name}.json", ids, record)
    with atomic_path(folder / "labeled_idx.npy") as temporary, temporary.open("wb") as file:
        np.save(file, labeled, allow_pickle=False)
    span = int(pool.rows[-1]) + 1
    manifest = {"format": _FORMAT, "version": VERSION, "pool_fingerprint": pool.fingerprint, **notes}
    manifest |= {"round": len(pool.rounds), "labeled": len(labeled), "unlabeled": len(pool.rows) - len(labeled)}
    manifest |= {"span": span, "excluded": np.setdiff1d(np.arange(span), pool.rows).tolist()}
    write_json(folder / "manifest.json", manifest | {"chosen": [ids.tolist() for ids in pool.rounds]})


def pool_folder(path: str | os.PathLike[str]) -> Path:
    """``selection/``, from itself or from its run."""
    place = Path(path).expanduser()
    return place / FOLDER if (place / FOLDER).is_dir() else place


def read_pool(path: str | os.PathLike[str]) -> Pool:
    """From a run's folder or its ``selection/``. The pool has ``labeled``, ``unlabeled`` and ``rounds``, as ids."""
    if not (file := pool_folder(path) / "manifest.json").is_file():
        raise InputError(f"{os.fspath(path)!r} has no saved pool. Give a run that has {FOLDER}/manifest.json.")
    try:
        manifest = json.loads(file.read_text(encoding="utf-8"))
        if manifest["format"] != _FORMAT:
            raise InputError(f"{file} is of {manifest['format']}, and no pool. Give a run's {FOLDER}/.")
        require_version(str(file), manifest["version"], VERSION)
        pool = Pool(np.setdiff1d(np.arange(manifest["span"]), manifest["excluded"]), manifest["pool_fingerprint"])
        for chosen in manifest["chosen"]:
            pool.add(chosen, str(file))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}. Copy it again.") from error
    return pool


def pool_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the manifest of a pool that :func:`read_pool` has opened."""
    return json.loads((pool_folder(path) / "manifest.json").read_text(encoding="utf-8"))


def _write_records(path: Path, ids: Ids, record: Callable[[int], Mapping[str, Any]]) -> None:
    """What ``json.dump`` would write with an indent of 4, a record at a time."""
    encode = json.JSONEncoder(indent=4, ensure_ascii=False).encode
    # Half a surrogate pair, in a column that is not used, becomes its JSON escape again.
    with atomic_path(path) as part, part.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for index, row in enumerate(ids.tolist()):
            file.write(("," if index else "[") + f"\n{encode(record(row))}".replace("\n", "\n    "))
        file.write("\n]\n" if len(ids) else "[]\n")
