"""Using and writing the cache's entries while other jobs do the same."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lightning_lora.cache import entries
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError

_held_until_exit: dict[Path, "Lease"] = {}


class Origin(NamedTuple):
    """What an entry was made from. An entry is superseded once its ``source`` has been read with other ``content``.

    Attributes:
        source: A digest of the files' names, or an empty text for rows that come from Python.
        content: A digest of the files' content.
    """

    source: str
    content: str


class Lease:
    """A claim that protects the entry at ``path`` from removal for as long as this object lives, and records its use.

    Take the lease first, and only then check whether the entry exists.
    """

    def __init__(self, path: Path, origin: Origin) -> None:
        self.path = path
        self.origin = origin
        entries.close_to_others()  # The cache holds the user's rows, which other users must not read.
        # A cache that cannot be written can still be read, and `lock_for_writing` reports a missing entry.
        with suppress(OSError):
            entries.make_folder(path.parent)
            descriptor = entries.lock(path.with_suffix(entries.LEASE_SUFFIX), exclusive=False)
            if descriptor is not None:
                weakref.finalize(self, _release, path, descriptor, os.getpid())
                # The fields have fixed widths, so that one job can overwrite another's record.
                os.write(descriptor, f"{time.time_ns():20},{origin.source:16},{origin.content:16}".encode())

    def __reduce__(self) -> tuple[Any, ...]:
        self.hold_until_exit()  # The copy may be loaded after this object has gone.
        return Lease, (self.path, self.origin)

    def hold_until_exit(self) -> None:
        """Keep the entry protected until the process ends, even if the caller drops this object."""
        _held_until_exit[self.path] = self

    def keep(self) -> None:
        """Leave an entry that was written as temporary in the cache for later jobs."""
        with suppress(OSError):
            self.path.with_suffix(entries.TEMPORARY_SUFFIX).unlink()


@contextmanager
def lock_for_writing(path: Path, is_temporary: bool = False) -> Iterator[None]:
    """Let one process at a time write the entry at ``path``. An ``OSError`` in the block is reported as the cache's.

    Args:
        path: The entry's main file or folder, on which the caller holds a lease.
        is_temporary: Remove the entry when the last lease on it ends, unless a lease's ``keep`` is called.
    """
    entries.size_limit()  # An invalid limit is refused before the work starts.
    try:
        entries.make_folder(path.parent)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if is_temporary:
                path.with_suffix(entries.TEMPORARY_SUFFIX).touch(0o600)
            yield
            entries.make_private([path, path.with_suffix(".json")])
    except OSError as error:
        raise InputError(
            f"The cache in {entries.cache_folder()} cannot be written: {first_line(error)}. Make room with "
            f"`lightning-lora cache clear`, or set the environment variable {entries.VARIABLE} to a folder of your own."
        ) from error
    if not is_temporary:
        entries.trim()


def _release(path: Path, descriptor: int, process: int) -> None:
    """End a lease, and remove its entry if that is temporary or was never written, and has no other lease."""
    if os.getpid() != process:  # A forked worker shares its parent's lock, and must leave it alone.
        return
    with suppress(OSError):
        entries.unlock(descriptor)
        was_written = path.exists()
        if path.with_suffix(entries.TEMPORARY_SUFFIX).exists() or not was_written:
            entries.remove(path)
