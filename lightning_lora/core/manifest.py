"""Reading the JSON manifest that gives a stored result its format and version."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError


def read_manifest(
    path: Path, *, newest_version: int, repair: str, formats: Collection[str] = (), other_format: str = ""
) -> dict[str, Any]:
    """Read a manifest, and check that this version of the package can open what it describes.

    Args:
        path: The JSON file, which has to exist.
        newest_version: The highest format version that the caller can read.
        repair: A sentence that tells the user what to do about a damaged file.
        formats: The accepted values of the manifest's ``format``. If empty, any is accepted.
        other_format: A sentence that tells the user what to give in place of a result of another format.

    Raises:
        InputError: If the file is damaged, of another format, or from a later version.
    """
    with reporting_damage(path, repair):
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if formats and manifest["format"] not in formats:
            raise InputError(
                f"{path} has the format {manifest['format']}, and not {' or '.join(formats)}. {other_format}"
            )
        version = int(manifest["version"])
    require_version(str(path), version, newest_version)
    return manifest


@contextmanager
def reporting_damage(path: Path, repair: str) -> Iterator[None]:
    """Turn a missing or malformed entry, met within the block, into an ``InputError`` that names the file."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. {repair}") from error


def require_version(what: str, found: int, newest: int) -> None:
    """Raise ``InputError`` if something was stored in a later format version than ``newest``."""
    if found > newest:
        raise InputError(
            f"{what} has format version {found}, and this lightning_lora reads versions up to {newest}. "
            "Upgrade lightning_lora."
        )
