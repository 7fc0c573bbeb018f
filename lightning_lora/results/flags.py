"""Reading which rows a run has flagged, with the changes that the user has made to its tables.

An audit, or influence scoring, *flags* suspect rows by putting a 1 in the column ``flagged`` of its ``rows.csv``. A run
that did both has two such columns, which start out equal. A change in either of them counts.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lora.audit import files as audit_files
from lightning_lora.core.manifest import read_manifest, reporting_damage
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError, warn
from lightning_lora.influence.files import read_result_manifest, read_scored_ids
from lightning_lora.results.row_table import TABLE_NAMES, RowTable, edited_table

_INFLUENCE_FOLDER = "influence"


class Audit(NamedTuple):
    """What an audit found, before the user changed anything.

    Attributes:
        flagged: Maps each flagged row to its suggested label, or to ``None`` if it has none.
        duplicate_of: For a row that repeats or nearly repeats the input of others, the id of the first of them.
        redundant: The rows that repeat an earlier row with its answer, or that leak into validation or test rows.
    """

    flagged: dict[int, str | None]
    duplicate_of: dict[int, int]
    redundant: frozenset[int]


class FlaggedRows(NamedTuple):
    """The flags of a run.

    Attributes:
        ids: The ids of the flagged rows, in ascending order.
        table: The audit's table, or else that of the influence scores.
        audit: What the audit itself found, if ``table`` is an audit's.
        ranked_by: The column by whose highest values the rows were chosen, if they are not the table's own flags.
    """

    ids: list[int]
    table: RowTable
    audit: Audit | None = None
    ranked_by: str | None = None

    @property
    def manifest(self) -> dict[str, Any]:
        """The manifest that goes with the table."""
        return self.table.manifest


class ResultFolders(NamedTuple):
    """The folders of results that the argument ``RUN`` stands for. At least one of the two is there.

    Attributes:
        run: The folder that holds them.
        named: The one of them that ``RUN`` names or is inside of, if any.
    """

    run: Path
    audit: Path | None
    influence: Path | None
    named: Path | None


def read_flags(run: str, count: int | None = None) -> FlaggedRows:
    """Read the column ``flagged`` of a run's tables.

    Args:
        run: A run's folder, its ``audit/`` or ``influence/`` folder, a folder of results inside that, or a table.
        count: If set, the flags are ignored, and this many rows with the highest harm count as flagged. Without
            influence scores, or if ``run`` names the audit, they are those with the highest suspicion.
    """
    require_positive("--count", count)
    given = Path(run).expanduser()
    folders = find_results(run)
    if count is not None:
        return _highest_rows(folders, count)

    influence = None
    if folders.influence is not None:
        influence = influence_table(edited_table(folders.influence, given))
        if folders.audit is None:
            return FlaggedRows(sorted(influence.flagged()), influence)
    assert folders.audit is not None
    table, audit = _audit_table(edited_table(folders.audit, given))
    flagged = table.flagged()
    if influence is None:
        return FlaggedRows(sorted(flagged), table, audit)

    copied = audit.flagged.keys() & influence.scored_ids
    if len(copied) == influence.manifest.get("flagged"):
        # Both columns started out equal, so a row that either one has changed is changed in the same way.
        changed = influence.flagged() ^ copied
        if changed:
            print(f"Following your changes to the flags of {counted(len(changed), 'row')} in {influence.name}.")
        flagged = (flagged - changed) | (changed - copied)
    elif folders.named == folders.influence:
        return FlaggedRows(sorted(influence.flagged()), influence)
    elif folders.named is None:
        warn(
            f"The flags are those of {table.name}. {influence.name} flags rows by another rule, and is not used. "
            f"To use it instead, give {folders.influence} as RUN."
        )
    return FlaggedRows(sorted(flagged), table, audit)


def find_results(run: str) -> ResultFolders:
    """Return the folders of results that ``RUN`` stands for, or raise ``InputError`` if there are none."""
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(
            f"RUN is {run!r}, which does not exist. Give a run's folder, such as lightning_logs/version_0."
        )
    audit, influence = _results_in(path)
    if audit or influence:
        return ResultFolders(path, audit, influence, named=None)
    named = path.parent if path.name in TABLE_NAMES else path
    if not _has_results(named):
        runs = sorted({table.parents[1] for table in path.glob("*/*/rows.csv") if _has_results(table.parent)})
        fix = f"Name one of its runs: {listing(runs)}." if runs else "Give the folder of a run that audited its rows."
        raise InputError(
            f"RUN is {run!r}, which has no rows.csv with a manifest.json, in itself, in audit/ or in influence/. {fix}"
        )
    parent = named.parent if named.name not in ("", "..") else named / ".."
    audit, influence = _results_in(parent)
    if audit is not None and audit.samefile(named):
        return ResultFolders(parent, named, influence, named)
    if influence is not None and influence.samefile(named):
        return ResultFolders(parent, audit, named, named)
    # The folder stands alone, as a copy or the result of a further estimator does. Only its manifest says what it is.
    manifest = read_manifest(named / "manifest.json", newest_version=sys.maxsize, repair="Score the rows again.")
    if manifest.get("format") == audit_files.FORMAT:
        return ResultFolders(parent, named, None, named)
    return ResultFolders(parent, None, named, named)


def _results_in(run: Path) -> list[Path | None]:
    """Return a run's folders of the audit and of the influence scores, with ``None`` for one that it lacks."""
    folders = (run / audit_files.FOLDER, run / _INFLUENCE_FOLDER)
    return [folder if _has_results(folder) else None for folder in folders]


def _has_results(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and (folder / "rows.csv").is_file()


def _highest_rows(folders: ResultFolders, count: int) -> FlaggedRows:
    if folders.audit is not None and (folders.influence is None or folders.named == folders.audit):
        table, audit = _audit_table(folders.audit / audit_files.ROWS_FILE)
        return FlaggedRows(sorted(table.highest("suspicion", count, may_be_blank=True)), table, audit, "suspicion")
    assert folders.influence is not None
    table = influence_table(folders.influence / "rows.csv")
    ids = sorted(table.highest("harm", count))
    if folders.audit is None:
        return FlaggedRows(ids, table, ranked_by="harm")
    return FlaggedRows(ids, *_audit_table(folders.audit / audit_files.ROWS_FILE), ranked_by="harm")


def influence_table(path: Path) -> RowTable:
    """Return the table of rows of an influence result."""
    return RowTable(path, read_result_manifest(path.parent), read_scored_ids(path.parent))


def _audit_table(path: Path) -> tuple[RowTable, Audit]:
    manifest = audit_files.read_audit_manifest(path.parent)
    with reporting_damage(path.parent / audit_files.MANIFEST_FILE, "Audit the rows again."):
        ids = range(manifest["rows"])
        audit = Audit(
            flagged={int(row): label for row, label in dict(manifest["flagged_rows"]).items()},
            duplicate_of={int(row): int(first) for row, first in dict(manifest["duplicate_of"]).items()},
            redundant=frozenset(map(int, manifest["redundant_rows"])),
        )
    return RowTable(path, manifest, ids), audit
