"""The ``filter`` command, and reading which rows a run has flagged."""

import glob
import json
import math
import re
import shlex
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.io import Table, read_table, require_unused, write_rows
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.influence.files import FORMAT, VERSION

_TABLES = ("rows.csv", "rows.xlsx", "rows.xls", "rows.ods", "rows.numbers")
# Spreadsheets save TRUE and FALSE in their user's language.
_YES = {"1", "true", "t", "yes", "y", "x", "✓", "✔", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"}
_NO = {"", "0", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"}
# Three zeros may be thousands.
_WHOLE = re.compile(r"([0-9]{1,18})(?:[.,](?:00?|0{4,}))?")


class _Review(NamedTuple):
    """A run's ``rows.csv`` as its user left it. ``listed`` maps a row's id to its position in ``table``."""

    table: Table
    listed: dict[int, int]
    flagged: list[int]
    manifest: dict[str, Any]


def run_filter(args: Sequence[str]) -> None:
    parser = ArgumentParser(
        "lightning-lora filter", description="Write a run's training data again, in its format, without flagged rows."
    )
    parser.add_argument("run", metavar="RUN", help="A run's folder, or its influence/ folder.")
    parser.add_argument("--output", required=True, metavar="PATH", help="A new file, or a folder for several files.")
    parser.add_argument("--only_flagged", action="store_true", help="Write the flagged rows and no others.")
    parser.add_argument("--count", type=int, metavar="N", help="Take the N rows of highest harm for the flagged ones.")
    parser.add_argument("--data", nargs="+", metavar="SOURCE", help="The training data, if it has moved.")
    chosen = parser.parse_args(args)

    output = Path(chosen.output).expanduser()
    require_unused(output)
    review = _review(chosen.run, chosen.count)
    flagged = set(review.flagged)
    if chosen.only_flagged and not flagged:
        raise InputError(f"{review.table.name} flags no row. Put 1 in its column flagged, or give --count.")
    source, data = _training_data(review, chosen.run, chosen.data)
    rows = len(data)
    written = write_rows(
        source, lambda row: (row in flagged) == chosen.only_flagged, output, review.manifest["source"]["text_unit"]
    )

    which = "flagged" if chosen.count is None else "of highest harm"
    if chosen.only_flagged:
        print(f"Wrote {output} with the {counted(written.kept, 'row')} {which}, of {rows:,}.")
    else:
        print(f"Wrote {output} with {written.kept:,} of {counted(rows, 'row')}, without the {len(flagged):,} {which}.")
    if unscored := rows - len(review.listed.keys() | data.totals):
        fate = "left out" if chosen.only_flagged else "kept"
        print(f"Not scored, and so {fate}: {counted(unscored, 'row')}.")
    if written.source != [str(output)]:
        print(f"To read these rows in their order, give --data.train {shlex.quote(json.dumps(written.source))}.")


def flagged_rows(run: str, count: int | None) -> tuple[list[int], dict[str, Any]]:
    """The ascending ids of the rows that a run's ``rows.csv`` flags, and the run's manifest.

    Args:
        run: A run's folder, its ``influence/`` folder, or one of that folder's own.
        count: Take this many rows of highest harm in place of the flagged ones.
    """
    review = _review(run, count)
    return review.flagged, review.manifest


def _review(run: str, count: int | None) -> _Review:
    require_positive("--count", count)
    folder = _results_folder(run)
    manifest = _manifest(folder / "manifest.json")
    path = _file_with_flags(folder, Path(run).name) if count is None else folder / "rows.csv"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*spreadsheet's error", InputWarning)  # One in a flag is refused below.
        table, column = read_table(path, "RUN"), "flagged" if count is None else "harm"
    for needed in ("row", column):
        if needed not in table.columns:
            raise InputError(f"{table.name} has no column {needed!r}, only {listing(table.columns)}. Put it back.")
    listed = _ids(table, _scored_ids(folder))
    cells = _cells(table, column)
    if count is None:
        flagged = [row for row, position in listed.items() if _flag(table, position, cells[position])]
    elif count > len(listed):
        raise InputError(f"--count is {count}, and {table.name} has {counted(len(listed), 'row')}. Give no more.")
    else:
        harm = _numbers(table, cells)
        flagged = sorted(listed, key=lambda row: (-harm[listed[row]], row))[:count]
    return _Review(table, listed, sorted(flagged), manifest)


def _file_with_flags(folder: Path, named: str) -> Path:
    """A spreadsheet may have saved ``rows.csv`` in its own format. Unless one is named, the file saved last counts."""
    copies = [folder / name for name in _TABLES if (folder / name).exists()]
    path = folder / named if named in _TABLES else max(copies, key=lambda copy: copy.stat().st_mtime_ns)
    if path.suffix not in (".csv", ".xlsx"):
        raise InputError(
            f"{path} may have your flags, and its format cannot be read. Save it as rows.csv or rows.xlsx. "
            f"To use the flags of rows.csv as they are, give {folder / 'rows.csv'} as RUN."
        )
    if len(copies) > 1:
        print(f"The flags are those of {path}.")
    return path


def _results_folder(run: str) -> Path:
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(
            f"RUN is {run!r}, which does not exist. Give a run's folder, such as lightning_logs/version_0."
        )
    for folder in (path / "influence", path.parent if path.name in _TABLES else path):
        if (folder / "manifest.json").is_file() and (folder / "rows.csv").is_file():
            return folder
    runs = sorted(found.parents[1] for found in path.glob("*/influence/rows.csv"))
    fix = f"Name one of its runs: {listing(runs)}." if runs else "Give the folder of a run that scored influence."
    raise InputError(f"RUN is {run!r}, which has no rows.csv with a manifest.json, in itself or in influence/. {fix}")


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Score the rows again.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or type(manifest.get("version")) is not int:
        raise InputError(f"{path} is not the manifest of influence results. Give a run's folder as RUN.")
    require_version(str(path), manifest["version"], VERSION)
    return manifest


def _scored_ids(folder: Path) -> set[int] | None:
    """``None`` where only the table and the manifest were copied."""
    try:
        with safe_open(folder / "scores.safetensors", "numpy") as file:
            return set(file.get_tensor("train_rows").tolist())
    except (OSError, SafetensorError):
        return None


def _cells(table: Table, column: str) -> list[str]:
    cells = (record.get(column) for record in table.stored_records())
    return ["" if cell is None else str(cell).strip().removeprefix("'") for cell in cells]


def _where(table: Table, position: int) -> str:
    return f"{table.name}, {table.place(position)},"


def _ids(table: Table, scored: set[int] | None) -> dict[int, int]:
    listed: dict[int, int] = {}
    for position, cell in enumerate(_cells(table, "row")):
        found = _WHOLE.fullmatch(cell)
        if not found or (scored is not None and int(found[1]) not in scored):
            raise _unknown_id(table, position, cell)
        if (first := listed.setdefault(int(found[1]), position)) != position:
            raise InputError(f"{_where(table, position)} repeats the row {cell} of {table.place(first)}. Keep one.")
    if scored is not None and (missing := sorted(scored - listed.keys())):
        message = f"{table.name} lacks {counted(len(missing), 'scored row')}, taken as not scored: {listing(missing)}."
        warnings.warn(message, InputWarning, stacklevel=1)
    return listed


def _unknown_id(table: Table, position: int, cell: str) -> InputError:
    return InputError(
        f"{_where(table, position)} has {cell!r} in the column row, which is not the id of a scored row. "
        "Put the id back, in digits alone, or delete the line."
    )


def _flag(table: Table, position: int, cell: str) -> bool:
    word = re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold())
    if word not in _YES and word not in _NO:
        raise InputError(f"{_where(table, position)} has {cell!r} in the column flagged. Write 1 for yes or 0 for no.")
    return word in _YES


def _numbers(table: Table, cells: list[str]) -> list[float]:
    """With decimal points or decimal commas. Both at once leave open which of them marks thousands."""
    has_points = any("." in cell for cell in cells)
    numbers = []
    for position, cell in enumerate(cells):
        try:
            numbers.append(float((cell if has_points else cell.replace(",", ".")).replace("\N{MINUS SIGN}", "-")))
        except ValueError:
            numbers.append(math.nan)
        if math.isnan(numbers[-1]):
            raise InputError(
                f"{_where(table, position)} has {cell!r} in the column harm. "
                "Write plain numbers, with one kind of decimal mark and no mark for thousands."
            )
    return numbers


def _training_data(review: _Review, run: str, data: list[str] | None) -> tuple[list[str], Table]:
    """Return where the run's training data is now, and its rows."""
    recorded = review.manifest.get("source") or {}
    if not recorded.get("train"):
        raise InputError(
            f"RUN is {run!r}, which trained on rows from Python, tokens or windows, so there is no file to write back. "
            f"Select them in Python, by the column row of {review.table.name}."
        )
    source = data or [_from_start(item, Path(run).expanduser()) for item in recorded["train"]]
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):  # Writing gives them.
            table = read_table(source, "--data" if data else "data.train", recorded["text_unit"])
    except InputError as error:
        if data:
            raise
        raise InputError(f"The run's data cannot be read. If it has moved, name it with --data. {error}") from error
    if table.fingerprint != recorded["fingerprint"]:
        raise InputError(
            f"{table.name} is not the data that the run scored, or has changed since, so the ids may point to other "
            f"rows. With --data, name an unchanged copy of {listing(recorded['train'])}; or score this data."
        )
    for row, position in review.listed.items():
        if row >= len(table):
            raise _unknown_id(review.table, position, str(row))
    return source, table


def _from_start(item: str, run: Path) -> str:
    """A relative path starts where the run did, which is usually here or above its folder."""
    for folder in (Path.cwd(), *run.resolve().parents):
        if (folder / item).exists() or (glob.has_magic(item) and glob.glob(item, root_dir=folder, recursive=True)):  # noqa: PTH207
            return item if folder == Path.cwd() else str(folder / item)
    return item
