"""The ``deploy`` command, which writes the folders of a coordinator and its sites from a simulated run's options."""

import shlex
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_lora.callbacks import DifferentialPrivacy, FederatedRounds
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.site_options import parts_of, require_site_options
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.core.files import require_new_folder
from lightning_lora.datamodules.client_files import client_names
from lightning_lora.errors import InputError
from lightning_lora.federated.partition import participant_count
from lightning_lora.flower.folders import write_folders
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.secure import require_summable


def _require_deployable(config: Namespace) -> None:
    require_new_folder(config.output)
    if config.federated is None:
        raise InputError("deploy takes the options of a simulated federated run. Add --config federated.")
    require_site_options(config)


def _deploy(session: Session) -> None:
    module, data, rounds = parts_of(session)
    if type(rounds) is not FederatedRounds:
        raise InputError("Sites cannot run a subclass of FederatedRounds. Subclass its aggregator instead.")
    if (privacy := find_callback(session.trainer, DifferentialPrivacy)) is not None:
        privacy.check(session.trainer, module, data)
    config = session.config
    files = data.client_files()
    sites = config.sites or client_names(files.get("train", []))
    if not sites:
        raise InputError("--sites is not set. Name the sites, as in --sites [paris,oslo,rome].")
    drawn = participant_count(len(sites), rounds.training.sample_rate)
    federation = Federation(
        address=config.address,
        sites=sites,
        min_sites=drawn // 2 + 1 if config.min_sites is None else config.min_sites,
        round_timeout=config.round_timeout,
        secure_aggregation=config.secure_aggregation,
        data_settings=module.data_settings.known(),
    )
    federation.require_enough_drawn(rounds.training.sample_rate)
    if federation.secure_aggregation:
        require_summable(rounds.aggregator, bool(rounds.training.client_ranks))

    options = yaml.safe_load(session.config_text())
    if "validation" in files:  # Those files are the clients' own.
        options["data"]["init_args"]["validation"] = None
    _require_measurable(session.trainer, has_rows=isinstance(options["data"]["init_args"]["validation"], str))
    output = Path(config.output).expanduser()
    write_folders(output, federation, options)
    command = shlex.join(["lightning-lora", "coordinate", str(output / "coordinator")])
    print_paragraph(
        f"Wrote {output}. Give each site its folder from {output / 'sites'}. Every folder's README.md has the steps. "
        f"To start the coordinator:\n\n  {command}"
    )


def _require_measurable(trainer: Trainer, has_rows: bool) -> None:
    """Refuse a callback whose metric the coordinator will lack. ``has_rows`` says whether it has validation rows."""
    for callback in callbacks_of(trainer):
        metric = str(getattr(callback, "monitor", ""))
        if metric.startswith("train/") or (metric.startswith("val/") and not has_rows):
            raise InputError(
                f"{type(callback).__name__} monitors {metric}, and the coordinator has no rows to measure that on. "
                f"Monitor global/{metric.partition('/')[2]}, which the sites measure on their validation rows."
            )


COMMAND = Command(
    name="deploy",
    prepare_config=_require_deployable,
    run=_deploy,
    needed_split="train",
    runs_model=False,
    base_alone="expect",
    writes_run=False,
    uses_pretrained_model_as_base=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
