"""Finding the cache's entries, keeping them private, and removing them.

An *entry* is a set of files whose names start with the same key of 16 hexadecimal digits. A job holds a *lease* on an
entry by locking the entry's ``.lease`` file, which protects the entry from removal.
"""

import math
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_lora.errors import InputError

VARIABLE = "LIGHTNING_LORA_CACHE"
LIMIT_VARIABLE = "LIGHTNING_LORA_CACHE_GB"
LEASE_SUFFIX = ".lease"
"""The suffix of the file that jobs lock while they use an entry."""
TEMPORARY_SUFFIX = ".temporary"
"""The suffix of the file that marks an entry to be removed when its jobs end."""

_DEFAULT_GIGABYTES = 10
_ACCESS_OF_OTHERS = 0o077  # These are the permission bits of everyone but the owner.
_DATA_SUFFIXES = ("", ".arrow", ".json")
_FOLDER_NAMES = ("rows", "tokens", "labels", "pieces")
# This matches <key> or <key>.<suffix>, and the .<name>.<process id>.part or .old that an atomic write leaves if killed.
_ENTRY_FILE_NAME = re.compile(
    r"\.?(?P<key>[0-9a-f]{16})(?:\.(?:arrow|json|lock|lease|temporary))?(?:\.\d+\.(?:part|old))?"
)


@dataclass(frozen=True)
class Entry:
    """The files that share one key.

    Attributes:
        path: The entry's folder and key, with no suffix.
        files: The entry's files, including any that a killed job left unfinished.
        size: The total size of the files, in bytes.
        used: When a job last asked for the entry, in nanoseconds since the epoch.
        source: A digest of the paths that its rows were read from. It is empty for rows from Python.
        content: A digest of what those paths held at the time.
        is_temporary: Whether the entry is of no use once its jobs have ended.
    """

    path: Path
    files: list[Path]
    size: int
    used: int
    source: str
    content: str
    is_temporary: bool


def cache_folder() -> Path:
    """Return the cache's folder: ``$LIGHTNING_LORA_CACHE``, or else ``lightning_lora`` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_lora"
    return Path(os.environ.get(VARIABLE) or default).expanduser().absolute()


def size_limit() -> int:
    """Return the number of bytes beyond which the least recently used entries are removed."""
    given = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return round(float(given) * 1e9)
    raise InputError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of gigabytes, such as 10 or 0.5.")


def find_entries() -> list[Entry]:
    """List the entries, the least recently used first. Files whose names are not the cache's own are ignored."""
    entries = []
    for folder in _entry_folders():
        for key, files in _files_by_key(folder).items():
            with suppress(OSError):  # Another process may be writing or removing the entry.
                entries.append(_describe_entry(folder / key, files))
    return sorted(entries, key=lambda entry: entry.used)


def trim() -> None:
    """Remove the entries that no job will ask for again, and then the least recently used beyond the size limit."""
    entries = find_entries()
    limit = size_limit()
    # The entries are in order of use, so each source ends up with the content that was read most recently.
    latest_content = {entry.source: entry.content for entry in entries}
    total = sum(entry.size for entry in entries)

    def is_obsolete(entry: Entry) -> bool:
        is_superseded = bool(entry.source) and entry.content != latest_content[entry.source]
        return entry.is_temporary or is_superseded

    for entry in sorted(entries, key=is_obsolete, reverse=True):
        with suppress(OSError):
            if (is_obsolete(entry) or total > limit) and remove(entry.path, entry.files):
                total -= entry.size


def remove(path: Path, files: Iterable[Path] = ()) -> bool:
    """Remove the entry at ``path`` with any further ``files``, unless a job has a lease. Return whether it is gone."""
    lease = path.with_suffix(LEASE_SUFFIX)
    descriptor = lock(lease, exclusive=True)
    if descriptor is None:
        return False
    try:
        # The lease file goes last, because a job that finds none would start to use the other files.
        standard_files = [path.with_suffix(suffix) for suffix in (*_DATA_SUFFIXES, ".lock", TEMPORARY_SUFFIX)]
        other_files = [file for file in files if file not in (*standard_files, lease)]
        for file in (*other_files, *standard_files, lease):
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            elif file != lease or sys.platform != "win32":  # Windows cannot delete the lease file, which is open.
                file.unlink(missing_ok=True)
    finally:
        unlock(descriptor)
    return True


def lock(path: Path, exclusive: bool) -> int | None:
    """Open and lock a lease file, and return its descriptor.

    An exclusive lock is not waited for: the result is ``None`` if the file is in use. The system releases the lock
    when its process dies. Windows needs no lock, since it does not delete an open file.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if sys.platform == "win32":
            return descriptor
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        except FileNotFoundError:
            pass  # The entry was removed while this process waited, so it needs a new lease file.
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        os.close(descriptor)


def unlock(descriptor: int) -> None:
    """Release a lock, also for any forked workers that have inherited its descriptor."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create one of the cache's folders, and its parents within the cache, for their owner alone."""
    root = cache_folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    for place in reversed([folder, *folder.parents]):
        if root in place.parents:
            place.mkdir(0o700, exist_ok=True)


def close_to_others() -> None:
    """Remove other users' access from every folder of the cache that still gives them any."""
    root = cache_folder()
    for folder in (root / "rows", *_entry_folders()):
        with suppress(OSError):
            if folder.stat().st_mode & _ACCESS_OF_OTHERS:
                make_private(file for files in _files_by_key(folder).values() for file in files)
                folder.chmod(0o700)
    with suppress(OSError):
        # The variable may name a folder that has other uses too, such as /tmp.
        if root.stat().st_mode & _ACCESS_OF_OTHERS and all(child.name in _FOLDER_NAMES for child in root.iterdir()):
            root.chmod(0o700)


def make_private(paths: Iterable[Path]) -> None:
    """Restrict files, and folders with all that is in them, to their owner. Symbolic links are not followed."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o700)
            make_private(path.iterdir())
        elif path.is_file() and not path.is_symlink():
            path.chmod(0o600)


def _entry_folders() -> list[Path]:
    """Return the folders that hold entries. ``rows`` has a subfolder for each format version, such as ``v1``."""
    rows, *others = (cache_folder() / name for name in _FOLDER_NAMES)
    return [folder for folder in (*rows.glob("v[0-9]*"), *others) if folder.is_dir()]


def _files_by_key(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for name in os.listdir(folder):  # noqa: PTH208 (most names need no Path)
        if match := _ENTRY_FILE_NAME.fullmatch(name):
            files[match["key"]].append(folder / name)
    return files


def _describe_entry(path: Path, files: list[Path]) -> Entry:
    inner = [inside for file in files if file.suffix in ("", ".part") and file.is_dir() for inside in file.iterdir()]
    statuses = [file.lstat() for file in (*files, *inner)]
    used = max(status.st_mtime_ns for status in statuses)
    source = ""
    content = ""
    with suppress(OSError, ValueError):
        # The last job to take a lease wrote these three fields into the lease file, padded with spaces.
        time, source, content = path.with_suffix(LEASE_SUFFIX).read_text("ascii").split(",")
        used = int(time)
    suffixes = {file.suffix for file in files}
    # An entry without data files is only what a job left behind, so it counts as temporary too.
    is_temporary = TEMPORARY_SUFFIX in suffixes or suffixes.isdisjoint(_DATA_SUFFIXES)
    size = sum(status.st_size for status in statuses)
    return Entry(path, files, size, used, source.strip(), content, is_temporary)
