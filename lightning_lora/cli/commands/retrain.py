"""The ``retrain`` command."""

import math
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_lora.cli.commands.filter import flagged_rows
from lightning_lora.core.files import back_up_existing, write_json
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.retraining import NewRun, removal_check
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import run_folder

FOLDER = "retraining"

_HEADINGS = {"all_rows": "All rows", "without_flagged": "Without flagged", "without_random": "Without random"}


def run_retrain(new_run: NewRun, data: LightningDataModule | None, run: str, count: int | None, seed: int) -> None:
    flagged, manifest = flagged_rows(run, count)
    if not isinstance(data, RowDataModule) or not _has_the_scored_rows(data, manifest):
        raise InputError(
            f"{run} scored other rows than these, so its ids may point elsewhere. Give its --data options."
        )
    usable = set(data.rows("train").ids)
    if unusable := [row for row in flagged if row not in usable]:
        message = f"None of the three trainings has {counted(len(unusable), 'flagged row')}: row {listing(unusable)}."
        warnings.warn(message, InputWarning, stacklevel=1)
        flagged = [row for row in flagged if row in usable]
    if not flagged:
        raise InputError(f"{run} flags no row. Put 1 in the column flagged of its rows.csv, or give --count.")
    if "test" not in data.splits and "validation" in data.splits:
        message = "The models are measured on the validation rows. If those chose the flagged rows, they flatter them."
        warnings.warn(f"{message} Set data.test to other rows.", InputWarning, stacklevel=1)
    trainers: list[Trainer] = []

    def noted_run() -> tuple[Trainer, LightningModule]:
        del trainers[:]  # Each holds its model.
        trainer, module = new_run()
        trainers.append(trainer)
        return trainer, module

    results = removal_check(noted_run, data, flagged, seed=seed)
    if not trainers[0].is_global_zero:
        return
    path = Path(run) / FOLDER / "check.json"
    finite = {
        name: {metric: value if math.isfinite(value) else None for metric, value in metrics.items()}
        for name, metrics in results.items()
    }
    back_up_existing(path)
    write_json(path, {"format": "lightning_lora.retraining", "version": 1, "left_out": len(flagged), **finite})
    lines = [f"{'':<20}" + "".join(f"{heading:>17}" for heading in _HEADINGS.values())]
    for metric in results["all_rows"]:
        lines.append(f"{metric:<20}" + "".join(f"{results[name][metric]:>17.4g}" for name in _HEADINGS))
    print_paragraph("\n".join([f"Left out {counted(len(flagged), 'row')}, in one training each:", *lines]))
    print_paragraph(
        f"The three runs are, in that order, those up to {run_folder(trainers[0])}. The figures are in {path}"
    )


def _has_the_scored_rows(data: RowDataModule, manifest: dict[str, Any]) -> bool:
    """Ids count the rows of the input, so they also hold where the same input is tokenised in another way."""
    rows, source = data.rows("train"), manifest.get("source") or {}
    return rows.fingerprint == manifest.get("data_fingerprint") or rows.input_fingerprint == source.get("fingerprint")
