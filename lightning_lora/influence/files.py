"""The format of a run's ``influence/`` folder, and readers for it.

This module imports neither torch nor Lightning, so that commands which only read a result start quickly. The folder
is written by :mod:`lightning_lora.influence.writer`.
"""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lightning_lora.core.manifest import read_manifest

FORMAT = "lightning_lora.influence"
VERSION = 1

MANIFEST_FILE = "manifest.json"
SCORES_FILE = "scores.safetensors"
REPORT_FILE = "report.html"


def read_result_manifest(folder: Path) -> dict[str, Any]:
    """Read the manifest of the influence result in ``folder``.

    Raises:
        InputError: If the manifest is damaged, describes something else, or was written by a later version.
    """
    return read_manifest(
        folder / MANIFEST_FILE,
        newest_version=VERSION,
        repair="Score the rows again.",
        formats=[FORMAT],
        other_format="It is not the manifest of influence results. Give the folder of a run that scored influence.",
    )


def read_scored_ids(folder: Path) -> set[int] | None:
    """Return the ids of the training rows that the result in ``folder`` has scores for.

    Return ``None`` if the file of scores cannot be read, as when only the table and the manifest were copied.
    """
    try:
        with safe_open(folder / SCORES_FILE, "numpy") as file:
            return set(file.get_tensor("train_rows").tolist())
    except (OSError, SafetensorError):
        return None
