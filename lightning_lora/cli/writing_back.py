"""What ``filter`` and ``repair`` share, as the commands that write a run's training data again."""

import json
import shlex
from argparse import ArgumentParser

from lightning_lora.cli.usage import USAGE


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
