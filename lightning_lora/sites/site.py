"""A site: what it answers the coordinator, and what it keeps in its folder between requests."""

import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from lightning_lora.core.files import atomic_path, remove_path
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.privacy.ledger_files import LEDGER_FILE, read_ledgers
from lightning_lora.runtime.console import print_safely
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.payloads import Payload, Request, UnusableError

REQUEST_FILE = "request.safetensors"
REPLY_FILE = "reply.safetensors"
_LAST_REPLY = "last_update.safetensors"

JobRunner = Callable[[Request, Path], None]
"""Carries out the request whose ``REQUEST_FILE`` is in a folder, and writes ``REPLY_FILE`` there."""


class Site:
    """Answers requests. If that raises an error, the reply has to come from :func:`report_failure`.

    Args:
        folder: The site's folder.
        run_job: Does the work of a request, with the site's own options.
        identity: A text that changes when the site's rows do, or the options that shape its update.
        is_private: Whether the site trains privately. That must not change between its rounds.

    Attributes:
        federation: The site's copy of the federation's rules.
        has_finished: Whether the final model has arrived.
        refusal: The error with which the site has to stop, if its model is not the coordinator's.
    """

    def __init__(self, folder: Path, run_job: JobRunner, identity: str, is_private: bool) -> None:
        self.federation = Federation.read(folder, is_site=True)
        self.has_finished = False
        self.refusal: InputError | None = None
        self._folder = folder
        self._run_job = run_job
        self._identity = identity
        self._require_same_privacy(is_private)

    def answer(self, request: Request, data: bytes) -> Payload:
        """Return the reply to a request's payload."""
        with FileLock(self._folder / ".lock"):  # Two programs at once could each spend the whole privacy budget.
            reply = self._train(data) if request is Request.TRAIN else self._run(request, data)
        if aspects := reply.values.get("differences"):
            self.refusal = InputError(
                f"The coordinator has refused this site, which differs from it in its {listing(aspects, 10)}. Use the "
                f"options and the base model that {self._folder / 'config.yaml'} names."
            )
        elif request is Request.DESCRIBE:
            print_safely("The coordinator has accepted this site.")
        elif request is Request.FINISH:
            self.has_finished = True
            print_safely(f"The rounds are over. This site's adapter is in {self._folder / 'adapter'}")
        return reply

    def _require_same_privacy(self, is_private: bool) -> None:
        """Raise ``InputError`` if the site's earlier updates were private and these would not be, or the reverse."""
        ledger = self._folder / LEDGER_FILE
        if ledger.exists() and not is_private:
            raise InputError(
                f"This site has trained privately, as {ledger} shows, and would now send updates without noise. Give "
                "the same options of privacy as before, such as --config private."
            )
        if ledger.exists() and (owners := list(read_ledgers(ledger))) != [self.federation.site]:
            raise InputError(f"{ledger} is the ledger of {listing(owners)}, and this site is {self.federation.site}.")
        if is_private and not ledger.exists() and (self._folder / _LAST_REPLY).exists():
            raise InputError(
                f"This site has sent updates that no {LEDGER_FILE} accounts for, so no budget would cover its rows. "
                "Restore that file if it is lost. Otherwise go on without privacy, or start a new federation."
            )

    def _train(self, data: bytes) -> Payload:
        """Train, unless the last round is asked for again. Repeating its update spends neither time nor privacy."""
        digest = sha256(self._identity.encode() + data).hexdigest()
        path = self._folder / _LAST_REPLY
        with suppress(FileNotFoundError, UnusableError):
            last = Payload.decode(path.read_bytes())
            if last.values["digest"] == digest:
                print_safely("The coordinator has asked for the last round again, and gets the same update.")
                return Payload(last.values["reply"], last.arrays)
        reply = self._run(Request.TRAIN, data)
        if reply.arrays:
            with atomic_path(path) as temporary:
                temporary.write_bytes(Payload({"digest": digest, "reply": reply.values}, reply.arrays).encode())
            print_safely(f"Round {Payload.decode(data).values['round'] + 1} is trained.")
        return reply

    def _run(self, request: Request, data: bytes) -> Payload:
        job = self._folder / ".job.part"
        remove_path(job)  # A site that was killed has left this behind.
        job.mkdir(0o700)
        try:
            (job / REQUEST_FILE).write_bytes(data)
            self._run_job(request, job)
            return Payload.decode((job / REPLY_FILE).read_bytes())
        finally:
            remove_path(job)
            gc.collect()  # A Trainer and its module refer to each other, and would keep the model in memory.


def report_failure(error: Exception) -> Payload:
    """Show an error at the site, and return a reply that says only that there was one. Its text may quote a row."""
    if isinstance(error, InputError | OSError):
        print(f"error: {error}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
    return Payload({"failure": True})
