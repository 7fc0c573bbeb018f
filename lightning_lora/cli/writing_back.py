"""What ``filter`` and ``repair`` share, as the commands that write a run's training data again."""

import glob
import json
import shlex
import warnings
from argparse import ArgumentParser
from pathlib import Path

from lightning_lora.cli.flags import FlaggedRows
from lightning_lora.cli.usage import USAGE
from lightning_lora.core.text import listing
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.errors import InputError, InputWarning


def writing_parser(command: str) -> ArgumentParser:
    """Return a command's parser, with the options that name the run, its data and the output."""
    parser = USAGE[command].parser()
    parser.add_argument(
        "run",
        metavar="RUN",
        help="Folder of a run that audited or scored its rows, or its audit/ or influence/ folder.",
    )
    parser.add_argument(
        "--output", required=True, metavar="PATH", help="New file to write, or a folder if the data has several files."
    )
    parser.add_argument("--data", nargs="+", metavar="SOURCE", help="Where the training data is, if it has moved.")
    return parser


def train_option(source: list[str]) -> str:
    """Return the option ``--data.train`` with the value that reads ``source``, as a shell takes it."""
    return shlex.join(["--data.train", source[0] if len(source) == 1 else json.dumps(source)])


def find_training_data(flags: FlaggedRows, run: str, given: list[str] | None) -> tuple[list[str], Table]:
    """Return where the run's training data is now, and its rows. Raise ``InputError`` if they have changed."""
    recorded = flags.manifest.get("source") or {}
    if not recorded.get("train"):
        raise InputError(
            f"RUN is {run!r}, which trained on rows from Python, tokens or windows, so there is no file to write back. "
            f"Select them in Python, by the column row of {flags.table.name}."
        )
    source = given or [_locate(path, Path(run).expanduser()) for path in recorded["train"]]
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):  # Writing the rows repeats these.
            table = read_table(source, "--data" if given else "data.train", recorded["text_unit"])
    except InputError as error:
        if given:
            raise
        raise InputError(f"The run's data cannot be read. If it has moved, name it with --data. {error}") from error
    if table.fingerprint != recorded["fingerprint"]:
        raise InputError(
            f"{table.name} is not the data that the run scored, or has changed since, so the ids may point to other "
            f"rows. With --data, name an unchanged copy of {listing(recorded['train'])}; or score this data."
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
