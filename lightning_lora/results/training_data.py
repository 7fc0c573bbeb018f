"""Finding the files that a run trained on, and checking that they are unchanged."""

import glob
import warnings
from pathlib import Path

from lightning_lora.core.text import listing
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.results.flags import FlaggedRows


def find_training_data(
    flags: FlaggedRows, run: str, given: list[str] | None, option: str = "--data"
) -> tuple[list[str], Table]:
    """Return where the run's training data is now, and its rows. Raise ``InputError`` if they have changed."""
    recorded = flags.manifest.get("source") or {}
    if not recorded.get("train"):
        raise InputError(
            f"RUN is {run!r}, which trained on rows from Python, tokens or windows, so there is no file to write back. "
            f"Repair their DataFrame in Python, with lightning_lora.load_run({run!r}).repaired(frame)."
        )
    source = given or [_locate(path, Path(run).expanduser()) for path in recorded["train"]]
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):  # Writing the rows repeats these.
            table = read_table(source, "--data" if given else "data.train", recorded["text_unit"])
    except InputError as error:
        if given:
            raise
        raise InputError(f"The run's data cannot be read. If it has moved, name it with {option}. {error}") from error
    if table.fingerprint != recorded["fingerprint"]:
        raise InputError(
            f"{table.name} is not the data that the run scored, or has changed since, so the ids may point to other "
            f"rows. With {option}, name an unchanged copy of {listing(recorded['train'])}; or score this data."
        )
    flags.table.require_ids_below(len(table))
    return source, table


def _locate(path: str, run: Path) -> str:
    """Find a path or glob that is relative to where the run was started: usually here, or above the run's folder."""
    for folder in (Path.cwd(), *run.resolve().parents):
        has_matches = glob.has_magic(path) and glob.glob(path, root_dir=folder, recursive=True)  # noqa: PTH207
        if has_matches or (folder / path).exists():
            return path if folder == Path.cwd() else str(folder / path)
    return path
