"""The ``retrain`` command, which checks by training again that the repair of a run's rows helps.

The *repair* is the set of changes that the command ``repair`` would make. An *unwanted answer* is one whose causes the
run's influence scores looked for.
"""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.callbacks.influence.queries import QuerySource
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.retraining_summary import summary_json, summary_text
from lightning_lora.cli.saved_run import SavedRun, saved_weights
from lightning_lora.cli.usage import model_usage
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.core.files import back_up_existing, original_text, write_json
from lightning_lora.core.manifest import reporting_damage
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.io import read_table
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, warn
from lightning_lora.results.flags import FlaggedRows, ResultFolders, find_results, read_flags
from lightning_lora.results.repairs import Change, RunLabels, plan_repairs
from lightning_lora.retraining.checks import repair_check, require_evaluation_rows
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import CONFIG_FILE, run_folder
from lightning_lora.training.monitoring import find_monitor

_FOLDER = "retraining"


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    parser = model_usage("retrain").run_parser()
    # This parser reads --config only to learn whether it is given. The files are passed on to `run_command`.
    parser.add_argument("--config", action="append", default=[])
    options, other_args = parser.parse_known_args(args)
    require_positive("--seeds", options.seeds)
    folders = find_results(options.run)
    flags = read_flags(options.run, options.count)
    defaults = {} if options.config else _training_run(folders).config  # The user's config files replace the run's.
    command = Command(
        name="retrain",
        prepare_config=partial(_prepare_config, folders.run),
        run=partial(_retrain, options, folders, flags),
        needed_split="train",
        trains=True,
        saves_config=False,  # A config.yaml could not record which rows each training has changed.
        uses_pretrained_model_as_base=True,
    )
    run_command(command, [*(f"--config={config}" for config in options.config), *other_args], defaults)


def _training_run(folders: ResultFolders) -> SavedRun:
    run = SavedRun.open(folders.run).training_run(has_scored=folders.influence is not None)
    if run is None:
        raise InputError(
            f"{folders.run} scored a model and did not train it. Add --config with the training run's config.yaml."
        )
    return run


def _saved_options(folder: Path, group: str) -> dict[str, Any]:
    """Return a group of a run's options, which is empty if the run did not use it or was started from Python."""
    config = SavedRun.open(folder).config if (folder / CONFIG_FILE).is_file() else {}
    return (config.get(group) or {}).get("init_args") or {}


def _prepare_config(folder: Path, config: Namespace) -> None:
    if config.ckpt_path is not None:
        raise InputError("--ckpt_path is set, and retrain has to start afresh. Drop it.")
    if config.active_learning is not None or config.federated is not None:
        raise InputError("retrain takes one plain training on all the rows, and this run had rounds.")
    adapter = config.get("model.init_args.adapter")
    if adapter and saved_weights(folder) is None and adapter == _saved_options(folder, "model").get("adapter"):
        raise InputError(
            f"model.adapter is {adapter!r}, which {folder} scored, and which has learnt the flagged rows already. "
            "Give the config.yaml of the run that trained it as --config."
        )
    config.trainer.update(Namespace(default_root_dir=str(folder / _FOLDER), logger=True))


def _retrain(options: argparse.Namespace, folders: ResultFolders, flags: FlaggedRows, session: Session) -> None:
    data = session.data
    if not isinstance(data, RowDataModule) or not _has_the_scored_rows(data, flags.manifest):
        raise InputError(
            f"{folders.run} scored other rows than these, so its ids may point elsewhere. Give its --data options."
        )
    require_evaluation_rows(data)
    train = data.rows("train")
    run_labels = RunLabels(flags, train.table if isinstance(train, TokenizedRows) else None)
    changes = _changes_to_training_rows(plan_repairs(flags, run_labels, options.review, options.deduplicate), data)
    if not changes:
        raise InputError(
            f"{folders.run} has no training row to repair. Put 1 in the column flagged of {flags.table.name}, or "
            "give --count."
        )
    labels = {row: label for row, (label, _) in changes.items() if label is not None}
    dropped = changes.keys() - labels.keys()
    queries = _query_source(folders)
    unwanted = None if queries is None else _unwanted_answers(queries, folders, data)
    _warn_of_biased_validation(data, were_queries=queries is not None and queries.is_validation)

    latest = session
    runs = []

    def new_run() -> tuple[Trainer, LightningModule]:
        nonlocal latest
        if latest.trainer.global_step:
            runs.append(str(run_folder(latest.trainer)))
        latest = session  # This frees the previous training's model before the next is built.
        latest = session.rebuild()
        _keep_only_training_callbacks(latest.trainer)
        return latest.trainer, latest.model

    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    check = repair_check(new_run, data, dropped, labels, seeds=options.seeds, seed=seed, unwanted=unwanted)
    runs.append(str(run_folder(latest.trainer)))
    if latest.trainer.is_global_zero:
        path = folders.run / _FOLDER / "check.json"
        back_up_existing(path)
        write_json(path, summary_json(check, len(dropped), len(labels), runs))
        print_paragraph(summary_text(check, len(dropped), len(labels)))
        print_paragraph(f"Each seed's metrics, and the folders of the {len(runs)} runs, are in {path}")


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
    if rows.fingerprint == manifest.get("data_fingerprint"):
        return True
    return rows.input_fingerprint in (manifest.get("fingerprint"), (manifest.get("source") or {}).get("fingerprint"))


def _changes_to_training_rows(changes: dict[int, Change], data: RowDataModule) -> dict[int, Change]:
    """Return the changes to rows that are trained on, and warn of the others."""
    trained = set(data.rows("train").ids)
    if others := [row for row in changes if row not in trained]:
        warn(
            f"The comparison leaves out the repair of {counted(len(others), 'row')} held out for validation or "
            f"otherwise not trained on: row {listing(others)}."
        )
    return {row: change for row, change in changes.items() if row in trained}


def _warn_of_biased_validation(data: RowDataModule, were_queries: bool) -> None:
    if "test" in data.splits:
        return
    train = data.rows("train")
    if isinstance(train, TokenizedRows) and train.held_out:
        warn(
            "The models are measured on rows that were split off the training file. Those share its faults, and so "
            "may favour a model that has learnt them. Set data.test to rows that you trust."
        )
    elif were_queries:
        warn(
            "The models are measured on the validation rows. Those rows also helped to choose the flagged ones, so the "
            "result is too favourable. Set data.test to other rows."
        )


def _query_source(folders: ResultFolders) -> QuerySource | None:
    """Return where the queries of the run's influence scores came from, if it has such scores."""
    if folders.influence is None:
        return None
    options = _saved_options(folders.run, "influence")
    typed = {name: options[name] for name in ("prompt", "response", "correction") if options.get(name)}
    return QuerySource(options.get("queries"), typed, options.get("query_kind", "trusted"))


def _unwanted_answers(source: QuerySource, folders: ResultFolders, data: RowDataModule) -> Rows | None:
    """Return the run's queries that are not trusted, with the answers that were scored, if there are any."""
    if source.is_validation or folders.influence is None:
        return None
    path = folders.influence / "queries.csv"
    with reporting_damage(path, "Score the rows again."):
        scored = {int(query["row"]): query for query in read_table(path, "RUN").records() if query["kind"] != "trusted"}
    queries = source.read_table(data) if scored else None
    if queries is None:
        return None
    # A query that came without an answer was scored on the one that the run's model gave.
    answers = {row: original_text(scored[row].get("answer") or "") for row in queries.unanswered.ids if row in scored}
    unwanted = queries.completed(answers).subset(list(scored))
    if len(unwanted) != len(scored):
        raise InputError(f"{queries.table.name} lacks some of the queries that {path} lists. Restore the file.")
    return unwanted
