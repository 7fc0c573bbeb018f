"""The ``join`` command, which runs one site of a federation that ``deploy`` has written."""

import json
import subprocess
import sys
from pathlib import Path

import yaml
from jsonargparse import Namespace

from lightning_lora.callbacks import DifferentialPrivacy
from lightning_lora.cli import site_job
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.site_options import folder_and_options, parts_of, require_site_options, with_config_of
from lightning_lora.errors import InputError
from lightning_lora.flower.client import make_client_app
from lightning_lora.flower.supernode import serve_site
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.payloads import Request
from lightning_lora.sites.site import Site


def _prepare_config(config: Namespace) -> None:
    require_site_options(config)
    config.trainer.logger = False


def open_site(folder: Path, options: list[str]) -> Site:
    """Check a site's options and rows, without loading any weights, and return the site."""
    Federation.read(folder, is_site=True)
    sessions: list[Session] = []
    command = Command(
        name="join",
        prepare_config=_prepare_config,
        run=sessions.append,
        needed_split="train",
        trains=True,
        saves_config=False,
        uses_pretrained_model_as_base=True,
    )
    run_command(command, with_config_of(folder, options))
    (session,) = sessions
    _, data, _ = parts_of(session)
    is_private = find_callback(session.trainer, DifferentialPrivacy) is not None
    if is_private and "validation" in data.splits:
        raise InputError(
            "data.validation is set, and its metrics would leave a private site without noise. Set it to null."
        )
    has_several_processes = session.trainer.world_size > 1

    def run_job(request: Request, job: Path) -> None:
        arguments = [request, str(job), str(folder), *options]
        if not has_several_processes:
            site_job.main(arguments)
        # DDP starts its other processes by repeating the first one's command, so a job needs a command of its own.
        elif subprocess.run([sys.executable, "-P", "-m", site_job.__name__, *arguments], check=False).returncode:
            raise InputError("The site's training processes have failed, as the lines above say.")

    # The Trainer's options are left out, so that a site can come back on other devices without training again.
    config = yaml.safe_load(session.config_text()) | {"trainer": None}
    return Site(folder, run_job, json.dumps([config, data.rows("train").fingerprint]), is_private)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    folder, options = folder_and_options("join", args)
    site = open_site(folder, options)
    address = site.federation.address
    print_paragraph(f"Site {site.federation.site} is connecting to the coordinator at {address}.")
    app = make_client_app(lambda _context: site)
    serve_site(folder, address, app, lambda: site.has_finished or site.refusal is not None)
    if site.refusal is not None:
        raise site.refusal
