"""The ``filter`` command, which writes a run's training data again without its flagged rows.

A row is *flagged* if it has a 1 in the column ``flagged`` of the run's ``audit/rows.csv`` or
``influence/rows.csv``.
"""

from argparse import Namespace
from pathlib import Path

from lightning_lora.cli.usage import COUNT_HELP
from lightning_lora.cli.writing_back import train_option, writing_parser
from lightning_lora.core.text import counted
from lightning_lora.datamodules.io import require_unused, write_rows
from lightning_lora.errors import InputError
from lightning_lora.results.flags import FlaggedRows, read_flags
from lightning_lora.results.training_data import find_training_data


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    options = _parse(args)
    output = Path(options.output).expanduser()
    require_unused(output)
    flags = read_flags(options.run, options.count)
    flagged = set(flags.ids)
    if options.only_flagged and not flagged:
        raise InputError(f"{flags.table.name} flags no row. Put 1 in its column flagged, or give --count.")
    source, data = find_training_data(flags, options.run, options.data)

    def is_kept(row: int) -> bool:
        return row in flagged if options.only_flagged else row not in flagged

    total = len(data)
    written = write_rows(source, is_kept, output, flags.manifest["source"]["text_unit"])

    which = "flagged" if options.count is None else f"of highest {flags.ranked_by}"
    if options.only_flagged:
        print(f"Wrote {output} with the {counted(written.kept, 'row')} {which}, of {total:,}.")
    else:
        print(f"Wrote {output} with {written.kept:,} of {counted(total, 'row')}, without the {len(flagged):,} {which}.")
        _point_to_repair(flags)
    # `data.totals` holds the ids of a spreadsheet's lines that sum up other rows, which are not counted as unscored.
    unscored = total - len(_scored_rows(flags).union(data.totals))
    if unscored:
        fate = "left out" if options.only_flagged else "kept"
        print(f"Not scored, and so {fate}: {counted(unscored, 'row')}.")
    # `written.source` is the value of data.train that reads the output back.
    if written.source != [str(output)]:
        print(f"To read these rows in their order, give {train_option(written.source)}.")


def _parse(args: list[str]) -> Namespace:
    parser = writing_parser("filter")
    parser.add_argument("--only_flagged", action="store_true", help="Write the flagged rows and no others.")
    parser.add_argument("--count", type=int, metavar="N", help=COUNT_HELP)
    return parser.parse_args(args)


def _scored_rows(flags: FlaggedRows) -> set[int]:
    if flags.audit is None or "suspicion" not in flags.table.columns:
        return set(flags.table.positions)
    # An audit's table also lists the rows that it has skipped.
    return {row for row, suspicion in flags.table.cells("suspicion").items() if suspicion}.union(flags.ids)


def _point_to_repair(flags: FlaggedRows) -> None:
    """Say so if some of the dropped rows have a suggested label, which this command does not use."""
    if flags.audit is None or "suggested_label" not in flags.table.columns:
        return
    labels = flags.table.cells("suggested_label")
    if count := sum(bool(labels.get(row)) for row in flags.ids):
        print(f"{flags.table.name} suggests a label for {count:,} of those. To relabel them instead, use repair.")
