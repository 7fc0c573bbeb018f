"""The ``filter`` command, which writes a run's training data again without its flagged rows.

A row is *flagged* if it has a 1 in the column ``flagged`` of the run's ``influence/rows.csv``.
"""

import glob
import json
import shlex
import warnings
from argparse import Namespace
from pathlib import Path

from lightning_lora.cli.flags import FlaggedRows, read_flags, unknown_id_error
from lightning_lora.cli.usage import COUNT_HELP, USAGE
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import Table, read_table, require_unused, write_rows
from lightning_lora.errors import InputError, InputWarning


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    options = _parse(args)
    output = Path(options.output).expanduser()
    require_unused(output)
    flags = read_flags(options.run, options.count)
    flagged = set(flags.ids)
    if options.only_flagged and not flagged:
        raise InputError(f"{flags.table.name} flags no row. Put 1 in its column flagged, or give --count.")
    source, data = _find_training_data(flags, options.run, options.data)

    def is_kept(row: int) -> bool:
        return row in flagged if options.only_flagged else row not in flagged

    total = len(data)
    written = write_rows(source, is_kept, output, flags.manifest["source"]["text_unit"])

    which = "flagged" if options.count is None else "of highest harm"
    if options.only_flagged:
        print(f"Wrote {output} with the {counted(written.kept, 'row')} {which}, of {total:,}.")
    else:
        print(f"Wrote {output} with {written.kept:,} of {counted(total, 'row')}, without the {len(flagged):,} {which}.")
    # `data.totals` holds the ids of a spreadsheet's lines that sum up other rows, which are not counted as unscored.
    unscored = total - len(flags.positions.keys() | data.totals)
    if unscored:
        fate = "left out" if options.only_flagged else "kept"
        print(f"Not scored, and so {fate}: {counted(unscored, 'row')}.")
    # `written.source` is the value of data.train that reads the output back.
    if written.source != [str(output)]:
        print(f"To read these rows in their order, give --data.train {shlex.quote(json.dumps(written.source))}.")


def _parse(args: list[str]) -> Namespace:
    parser = USAGE["filter"].parser()
    parser.add_argument("run", metavar="RUN", help="Folder of a run that scored influence, or its influence/ folder.")
    parser.add_argument(
        "--output", required=True, metavar="PATH", help="New file to write, or a folder if the data has several files."
    )
    parser.add_argument("--only_flagged", action="store_true", help="Write the flagged rows and no others.")
    parser.add_argument("--count", type=int, metavar="N", help=COUNT_HELP)
    parser.add_argument("--data", nargs="+", metavar="SOURCE", help="Where the training data is, if it has moved.")
    return parser.parse_args(args)


def _find_training_data(flags: FlaggedRows, run: str, given: list[str] | None) -> tuple[list[str], Table]:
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
    for row, position in flags.positions.items():
        if row >= len(table):
            raise unknown_id_error(flags.table, position, str(row))
    return source, table


def _locate(path: str, run: Path) -> str:
    """Find a path or glob that is relative to where the run was started: usually here, or above the run's folder."""
    for folder in (Path.cwd(), *run.resolve().parents):
        has_matches = glob.has_magic(path) and glob.glob(path, root_dir=folder, recursive=True)  # noqa: PTH207
        if has_matches or (folder / path).exists():
            return path if folder == Path.cwd() else str(folder / path)
    return path
