"""The ``retrain`` command, which checks by training again that dropping a run's flagged rows helps.

A row is *flagged* if it has a 1 in the column ``flagged`` of the run's ``influence/rows.csv``.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.flags import read_flags
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.saved_run import SavedRun, saved_weights
from lightning_lora.cli.usage import model_usage
from lightning_lora.core.files import back_up_existing, finite_or_none, write_json
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.retraining import removal_check
from lightning_lora.runtime.callbacks import callbacks_of
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.training.monitoring import find_monitor

_FOLDER = "retraining"
_HEADINGS = {"all_rows": "All rows", "without_flagged": "Without flagged", "without_random": "Without random"}


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    parser = model_usage("retrain").run_parser()
    # This parser reads --config only to learn whether it is given. The files are passed on to `run_command`.
    parser.add_argument("--config", action="append", default=[])
    options, other_args = parser.parse_known_args(args)
    folder = Path(options.run).expanduser()
    defaults = {}
    if not options.config:  # The user's own config files replace the run's.
        defaults = SavedRun.open(folder).config
        if saved_weights(folder) is None:
            raise InputError(
                f"{folder} scored a model and did not train it. Add --config with the training run's config.yaml."
            )
    command = Command(
        name="retrain",
        prepare_config=partial(_prepare_config, folder),
        run=partial(_retrain, folder, options.count),
        needed_split="train",
        trains=True,
        saves_config=False,  # A config.yaml could not record which rows each training has left out.
        uses_pretrained_model_as_base=True,
    )
    run_command(command, [*(f"--config={config}" for config in options.config), *other_args], defaults)


def _prepare_config(folder: Path, config: Namespace) -> None:
    if config.ckpt_path is not None:
        raise InputError("--ckpt_path is set, and retrain has to start afresh. Drop it.")
    if config.active_learning is not None or config.federated is not None:
        raise InputError("retrain takes one plain training on all the rows, and this run had rounds.")
    config.trainer.update(Namespace(default_root_dir=str(folder / _FOLDER), logger=True))


def _retrain(folder: Path, count: int | None, session: Session) -> None:
    flags = read_flags(str(folder), count)
    data = session.data
    if not isinstance(data, RowDataModule) or not _has_the_scored_rows(data, flags.manifest):
        raise InputError(
            f"{folder} scored other rows than these, so its ids may point elsewhere. Give its --data options."
        )
    flagged = _usable_ids(flags.ids, data)
    if not flagged:
        raise InputError(f"{folder} flags no row. Put 1 in the column flagged of its rows.csv, or give --count.")
    if "test" not in data.splits and "validation" in data.splits:
        warn(
            "The models are measured on the validation rows. If those rows also chose the flagged ones, the result is "
            "too favourable. Set data.test to other rows."
        )

    latest = session

    def new_run() -> tuple[Trainer, LightningModule]:
        nonlocal latest
        latest = session  # This frees the previous training's model before the next is built.
        latest = session.rebuild()
        _keep_only_training_callbacks(latest.trainer)
        return latest.trainer, latest.model

    results = removal_check(new_run, data, flagged, seed=int(os.environ.get("PL_GLOBAL_SEED", "0")))
    if latest.trainer.is_global_zero:
        path = folder / _FOLDER / "check.json"
        back_up_existing(path)
        header = {"format": "lightning_lora.retraining", "version": 1, "left_out": len(flagged)}
        write_json(path, header | finite_or_none(results))
        print_paragraph(f"Left out {counted(len(flagged), 'row')}, in one training each:\n{_table(results)}")
        print_paragraph(
            f"The three runs are in that order, and the last is {run_folder(latest.trainer)}. The metrics are in {path}"
        )


def _keep_only_training_callbacks(trainer: Trainer) -> None:
    """Remove the callbacks that would write over the run's own checkpoints, or score the rows again."""
    monitor = find_monitor(trainer)
    callbacks = callbacks_of(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, Checkpoint | PeriodicCallback)]
    if monitor is not None:  # This saves nothing, but makes each training end on its best weights, as the run did.
        callbacks.append(ModelCheckpoint(monitor=monitor.metric, mode=monitor.mode, save_top_k=0))


def _has_the_scored_rows(data: RowDataModule, manifest: Mapping[str, Any]) -> bool:
    """Return whether the training rows are those that were scored, even if they are now tokenised in another way."""
    rows = data.rows("train")
    source = manifest.get("source") or {}
    return rows.fingerprint == manifest.get("data_fingerprint") or rows.input_fingerprint == source.get("fingerprint")


def _usable_ids(flagged: list[int], data: RowDataModule) -> list[int]:
    """Return the flagged rows that are among the training rows, and warn of the others."""
    usable = set(data.rows("train").ids)
    unusable = [row for row in flagged if row not in usable]
    if unusable:
        warn(f"None of the three trainings has {counted(len(unusable), 'flagged row')}: row {listing(unusable)}.")
    return [row for row in flagged if row in usable]


def _table(results: Mapping[str, Mapping[str, float]]) -> str:
    lines = [f"{'':<20}" + "".join(f"{heading:>17}" for heading in _HEADINGS.values())]
    for metric in results["all_rows"]:
        lines.append(f"{metric:<20}" + "".join(f"{results[name][metric]:>17.4g}" for name in _HEADINGS))
    return "\n".join(lines)
