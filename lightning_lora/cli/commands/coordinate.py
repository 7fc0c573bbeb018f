"""The ``coordinate`` command, which runs the server of a federation that ``deploy`` has written."""

from functools import partial
from pathlib import Path
from typing import cast

from jsonargparse import Namespace

from lightning_lora.callbacks.federated.outputs import FOLDER, LAST_CHECKPOINT
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.site_options import folder_and_options, parts_of, with_config_of
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.datamodules.io.paths import natural_sort_key
from lightning_lora.errors import InputError
from lightning_lora.flower.network import Connection, GridNetwork
from lightning_lora.flower.superlink import running_superlink
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.sites.coordinator import CoordinatedRounds
from lightning_lora.sites.federation import Federation


def coordinate(folder: Path, options: list[str], connection: Connection) -> None:
    """Run the rounds that are left. The ``connection`` is opened once the options have been checked."""
    federation = Federation.read(folder, is_site=False)

    def take_settings(session: Session) -> None:
        module, _, rounds = parts_of(session)
        module.data_settings = DataSettings.of(federation.data_settings)
        federation.require_enough_drawn(rounds.training.sample_rate)

    def fit(session: Session) -> None:
        with connection as (grid, context):
            rounds = cast(CoordinatedRounds, parts_of(session)[2])
            rounds.connect(federation, GridNetwork(grid, context, folder))
            session.trainer.fit(**session.loop_arguments())
        print_paragraph(f"The run's files are in {run_folder(session.trainer)}")

    command = Command(
        name="coordinate",
        prepare_config=partial(_prepare_config, folder),
        prepare_session=take_settings,
        run=fit,
        trains=True,
        saves_config=False,
        uses_pretrained_model_as_base=True,
    )
    if (checkpoint := _last_round(folder)) is not None:
        options = ["--ckpt_path", str(checkpoint), *options]
    run_command(command, with_config_of(folder, options))


def _prepare_config(folder: Path, config: Namespace) -> None:
    for option in ("data.init_args.train", "privacy", "trainer.default_root_dir"):
        if config.get(option) is not None:
            raise InputError(
                f"{option.replace('.init_args', '')} is set, and the coordinator trains on no rows and writes into "
                f"{folder}. Unset it."
            )
    if config.federated is not None:
        config.federated.class_path = f"{CoordinatedRounds.__module__}.{CoordinatedRounds.__qualname__}"
    config.trainer.update(Namespace(default_root_dir=str(folder), devices=1, enable_progress_bar=False))
    config.trainer.update(Namespace(accumulate_grad_batches=1, log_every_n_steps=1))  # A round is one idle step.


def _last_round(folder: Path) -> Path | None:
    """Return the checkpoint of the last round that has finished. Each start of the coordinator has a numbered run."""
    checkpoints = folder.glob(f"lightning_logs/version_*[0-9]/{FOLDER}/{LAST_CHECKPOINT}")
    return max(checkpoints, key=natural_sort_key, default=None)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    folder, options = folder_and_options("coordinate", args)
    coordinate(folder, options, running_superlink(folder))
