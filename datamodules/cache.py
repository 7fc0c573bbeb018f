"""Where rows and their tokens wait on disk between runs. Everything in it can be made again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from lightning_lora.errors import InputError, first_line

VARIABLE = "LIGHTNING_LORA_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_lora"
    return Path(os.environ.get(VARIABLE) or usual).expanduser().absolute()


@contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Let one process at a time make ``entry``. An ``OSError`` in the block is put down to the cache."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            yield
    except OSError as error:
        raise InputError(
            f"The cache in {cache_folder()} cannot be written: {first_line(error)}. "
            f"Set the environment variable {VARIABLE} to a folder that is writable and has room."
        ) from error
