"""Keeping every file that a run writes as private as the data that it was made from.

Reports, predictions, token files and weights all reveal the rows. So while a job has a private file open as data,
everything that it writes is closed to the users who cannot read that file.
"""

import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakSet

_open_sources: WeakSet["SourceFiles"] = WeakSet()


class SourceFiles:
    """Registers data files with :func:`restrict`, for as long as this object lives.

    Attributes:
        groups: For each file that other users cannot read, the id of the group that can, or ``None`` if none can.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.groups: set[int | None] = set()
        for path in paths:
            status = path.stat()
            if not status.st_mode & stat.S_IROTH:
                self.groups.add(status.st_gid if status.st_mode & stat.S_IRGRP else None)
        _open_sources.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _open_sources.add(self)


def has_private_sources() -> bool:
    """Return whether any data file that is open cannot be read by every user."""
    return any(sources.groups for sources in _open_sources)


def restrict(path: Path) -> None:
    """Take away access to a file, or to a folder and its contents, from users who cannot read every open data file."""
    groups = {group for sources in _open_sources for group in sources.groups}
    if not groups:
        return
    for inner in (path, *path.rglob("*")):
        status = inner.stat()
        # The file's group keeps its access only if that same group can read every private data file.
        removed = stat.S_IRWXO if groups == {status.st_gid} else stat.S_IRWXO | stat.S_IRWXG
        if status.st_mode & removed:
            inner.chmod(stat.S_IMODE(status.st_mode) & ~removed)
