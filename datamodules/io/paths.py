"""Finding the files and folders that a path or a pattern names."""

import glob
import os
import re
from pathlib import Path

from lightning_lora import configs
from lightning_lora.core.text import suggestion
from lightning_lora.datamodules.io.formats import refusal
from lightning_lora.errors import InputError

_SCHEME = "package:"


def expand(source: str) -> Path:
    """``package:NAME`` is a file that ships with the presets."""
    if source.startswith(_SCHEME):
        return configs.FOLDER / source.removeprefix(_SCHEME)
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)


def locate(source: str, option: str) -> list[Path]:
    """What ``source`` names, or else what it matches as a pattern."""
    if not source.strip():
        raise InputError(f"{option} is empty. Give a file, a folder, a glob or a hub name.")
    if "://" in source:
        raise InputError(f"{option} is {source!r}, and URLs are not read. Download it, or give a hub name: owner/name.")
    path = expand(source)
    if path.exists():
        found = [path]
    elif glob.has_magic(source):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
        # `**` matches a folder and also what is in it.
        parents = {parent for match in matches for parent in match.parents}
        found = sorted(set(matches) - parents, key=natural_order)
        if not found:
            raise InputError(f"{option} is {source!r}, which matches no file. Check the pattern and the folder.")
    else:
        neighbours = (entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else ()
        raise InputError(
            f"{option} is {source!r}, which does not exist. Give a file, a folder, a glob, or a hub name such as "
            f"hf:owner/name.{suggestion(path.name, neighbours)}"
        )
    for match in found:
        subject = f"{option} is {source!r}" + ("" if match == path else f", which matches {match}")
        if match.is_file() and (reason := refusal(match)):
            raise InputError(f"{subject}, and {reason}")
        if not match.is_file() and not match.is_dir():
            raise InputError(f"{subject}, which is not a regular file. Write its content to one.")
    return found


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """Sorts ``part-2`` before ``part-10``."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.as_posix()
