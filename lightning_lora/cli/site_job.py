"""Carrying out one request at a site, with objects that are built anew from the site's options.

The arguments are the request, the job's folder, the site's folder, and the site's own options.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jsonargparse import Namespace

from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.messages import plain_errors, plain_warnings
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.site_options import parts_of, with_config_of
from lightning_lora.errors import InputWarning
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.jobs import Job
from lightning_lora.sites.payloads import Payload, Request
from lightning_lora.sites.site import REPLY_FILE, REQUEST_FILE


def main(args: list[str]) -> None:
    """Read the request in the job's folder, and write the reply there."""
    request = Request(args[0])
    job_folder, site_folder = map(Path, args[1:3])
    payload = Payload.decode((job_folder / REQUEST_FILE).read_bytes())

    def prepare_config(config: Namespace) -> None:
        trainer = config.trainer
        trainer.update(Namespace(default_root_dir=str(job_folder), logger=False, enable_checkpointing=False))
        trainer.update(Namespace(max_epochs=1, max_steps=-1, num_sanity_val_steps=0))
        if request is Request.TRAIN:
            trainer.limit_val_batches = 0
        else:
            trainer.update(Namespace(strategy="auto", devices=1, num_nodes=1, enable_progress_bar=False))

    def load_rows(session: Session) -> None:
        module, data, _ = parts_of(session)
        data.trainer = session.trainer
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            data.load_for(module)

    def run(session: Session) -> None:
        federation = Federation.read(site_folder, is_site=True)
        reply = Job(session.trainer, *parts_of(session), federation, site_folder, payload).run(request)
        if session.trainer.is_global_zero:
            (job_folder / REPLY_FILE).write_bytes(reply.encode())

    command = Command(
        name="join",
        prepare_config=prepare_config,
        prepare_session=load_rows,
        run=run,
        needed_split="train",
        trains=True,
        saves_config=False,
        uses_pretrained_model_as_base=True,
    )
    with _without_notes():
        run_command(command, with_config_of(site_folder, args[3:]))


@contextmanager
def _without_notes() -> Iterator[None]:
    """Hide the notes on the rows and the devices, which the site has shown once when it started."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    with plain_errors(), plain_warnings():
        main(sys.argv[1:])
