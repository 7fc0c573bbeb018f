"""The format of a run's ``audit/`` folder, and a reader for its manifest.

This module imports neither torch nor Lightning, so that commands which only read a result start quickly. The folder
is written by :mod:`lightning_lora.audit.writer`.
"""

from pathlib import Path
from typing import Any

from lightning_lora.core.manifest import read_manifest

FORMAT = "lightning_lora.audit"
VERSION = 1

FOLDER = "audit"
MANIFEST_FILE = "manifest.json"
ROWS_FILE = "rows.csv"
LEAKS_FILE = "leaks.csv"
REPORT_FILE = "report.html"

VALIDATION_FRACTION = "0.1"
"""What a printed ``retrain`` command gives as ``data.validation``, if the run has no rows to measure models on."""


def read_audit_manifest(folder: Path) -> dict[str, Any]:
    """Read the manifest of the audit in ``folder``.

    Raises:
        InputError: If the manifest is damaged, describes something else, or was written by a later version.
    """
    return read_manifest(
        folder / MANIFEST_FILE,
        newest_version=VERSION,
        repair="Audit the rows again.",
        formats=[FORMAT],
        other_format="It is not the manifest of an audit. Give the folder of a run that audited its rows.",
    )
