"""Finding the cache's entries, keeping them private, and removing them."""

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
LEASE, TEMPORARY = ".lease", ".temporary"
"""The suffixes of an entry's lease file, and of the file that marks an entry to be removed when its jobs end."""

_DEFAULT_GIGABYTES = 10
_KINDS = ("rows", "tokens", "labels", "pieces")
_OWN_NAME = re.compile(r"\.?([0-9a-f]{16})(?:\.(?:arrow|json|lock|lease|temporary))?(?:\.\d+\.(?:part|old))?")


@dataclass(frozen=True)
class Entry:
    """The files that share one key.

    Attributes:
        path: The entry's folder and key, with no suffix.
        files: Its files, with any that a killed job left unfinished.
        size: The bytes in them all.
        used: When a job last asked for it, in nanoseconds since the epoch.
        source: A digest of the place that its rows were read from. It is empty if there is no such place.
        content: A digest of what that place held at the time.
        is_temporary: Whether it is of no use once its jobs have ended.
    """

    path: Path
    files: list[Path]
    size: int
    used: int
    source: str
    content: str
    is_temporary: bool


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_lora"
    return Path(os.environ.get(VARIABLE) or usual).expanduser().absolute()


def size_limit() -> int:
    """Return the number of bytes beyond which the least recently used entries are removed."""
    given = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return round(float(given) * 1e9)
    raise InputError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of gigabytes, such as 10 or 0.5.")


def find_entries() -> list[Entry]:
    """List the entries, the least recently used first. Files with other names than ours are not among them."""
    entries = []
    for folder in _entry_folders():
        for key, files in _files_by_key(folder).items():
            with suppress(OSError):  # Another process may be writing or removing the entry.
                entries.append(_describe(folder / key, files))
    return sorted(entries, key=lambda entry: entry.used)


def trim() -> None:
    """Remove what no job will ask for again, and then the least recently used entries beyond the size limit."""
    entries, limit = find_entries(), size_limit()
    latest = {entry.source: entry.content for entry in entries}
    total = sum(entry.size for entry in entries)

    def is_obsolete(entry: Entry) -> bool:
        return entry.is_temporary or (bool(entry.source) and entry.content != latest[entry.source])

    for entry in sorted(entries, key=is_obsolete, reverse=True):
        with suppress(OSError):
            if (is_obsolete(entry) or total > limit) and remove(entry.path, entry.files):
                total -= entry.size


def remove(path: Path, files: Iterable[Path] = ()) -> bool:
    """Remove the entry at ``path``, and these ``files`` of it, unless a job has a lease. Return whether it is gone."""
    lease = path.with_suffix(LEASE)
    descriptor = lock(lease, exclusive=True)
    if descriptor is None:
        return False
    try:
        # The lease file goes last, because a job that finds none would start to use the other files.
        usual = [path.with_suffix(suffix) for suffix in ("", ".arrow", ".json", ".lock", TEMPORARY, LEASE)]
        for file in (*(file for file in files if file not in usual), *usual):
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            elif file != lease or sys.platform != "win32":
                file.unlink(missing_ok=True)
    finally:
        unlock(descriptor)
    return True


def lock(path: Path, exclusive: bool) -> int | None:
    """Open and lock a lease file. An exclusive lock is not waited for, and ``None`` says that the file is in use.

    The system releases the lock when its process dies. Windows needs none, since it does not delete an open file.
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
    """Make one of the cache's folders, for its owner alone."""
    root = cache_folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    for place in reversed([folder, *folder.parents]):
        if root in place.parents:
            place.mkdir(0o700, exist_ok=True)


def close_to_others() -> None:
    """Take all access from other users, wherever a folder of the cache still gives them some."""
    root = cache_folder()
    for folder in (root / "rows", *_entry_folders()):
        with suppress(OSError):
            if folder.stat().st_mode & 0o077:
                make_private(file for files in _files_by_key(folder).values() for file in files)
                folder.chmod(0o700)
    with suppress(OSError):
        # The variable may name a folder that has other uses too, such as /tmp.
        if root.stat().st_mode & 0o077 and all(child.name in _KINDS for child in root.iterdir()):
            root.chmod(0o700)


def make_private(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o700)
            make_private(path.iterdir())
        elif path.is_file() and not path.is_symlink():
            path.chmod(0o600)


def _entry_folders() -> list[Path]:
    rows, *others = (cache_folder() / kind for kind in _KINDS)
    return [folder for folder in (*rows.glob("v[0-9]*"), *others) if folder.is_dir()]


def _files_by_key(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for name in os.listdir(folder):  # noqa: PTH208 (most names need no Path)
        if found := _OWN_NAME.fullmatch(name):
            files[found[1]].append(folder / name)
    return files


def _describe(path: Path, files: list[Path]) -> Entry:
    inner = [inside for file in files if file.suffix in ("", ".part") and file.is_dir() for inside in file.iterdir()]
    statuses = [file.lstat() for file in (*files, *inner)]
    used, source, content = max(status.st_mtime_ns for status in statuses), "", ""
    with suppress(OSError, ValueError):
        time, source, content = path.with_suffix(LEASE).read_text("ascii").split(",")
        used = int(time)
    suffixes = {file.suffix for file in files}
    is_temporary = TEMPORARY in suffixes or suffixes.isdisjoint(("", ".arrow", ".json"))
    return Entry(path, files, sum(status.st_size for status in statuses), used, source.strip(), content, is_temporary)
