"""The coordinator's knowledge of the sites: who is there, who has been accepted, and how many rows each has."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from lightning_lora.core.text import counted, listing
from lightning_lora.errors import InputError, warn
from lightning_lora.runtime.console import print_safely
from lightning_lora.sites.agreement import ASPECTS
from lightning_lora.sites.network import Failure, Network, TimeLimit
from lightning_lora.sites.payloads import Payload, Request, UnusableError

SPARE_BYTES = 2**20
"""The room in a reply for all but its weights: its counts and its metric sums."""
_MAX_ROWS = 10**9
_SECONDS_BETWEEN_ENROLMENTS = 30


class Roster:
    """Enrols the sites as they connect, and sends them requests.

    Args:
        network: The connection to the sites.
        description: The coordinator's description of its model, with which each site compares its own.
        limit: How long to wait for a reply, or for sites to connect.

    Attributes:
        rows: The number of training rows of each site that has been enrolled.
        validating: The sites that have validation rows, and so have agreed to send metrics.
    """

    def __init__(self, network: Network, description: Mapping[str, Any], limit: TimeLimit) -> None:
        self.network = network
        self.limit = limit
        self.rows: dict[str, int] = {}
        self.validating: set[str] = set()
        self._description = description
        self._enrolled: dict[str, str] = {}  # Each site's connection, when it was last asked to describe itself.
        self._refused: dict[str, float] = {}  # The time at which each refused site may be asked again.

    def wait_for(self, wanted: Collection[str], needed: int, patience: float = 0) -> list[str]:
        """Return those of the ``wanted`` sites that are connected and accepted.

        This waits until there are ``needed`` of them, and for up to ``patience`` seconds until there are all.
        """
        ready: list[str] = []
        announced: list[str] = []
        for elapsed in self.limit.ticks():
            online = self.network.online()
            self._enrol({site: online[site] for site in wanted if site in online})
            ready = [site for site in wanted if site in online and site not in self._refused]
            absent = [site for site in wanted if site not in online and site not in self._refused]
            if len(ready) >= needed and (not absent or elapsed >= patience):
                return ready
            if absent and absent != announced:
                print_safely(f"Waiting for {listing(absent, 10)}.")
                announced = absent
        if len(ready) < needed:
            raise InputError(
                f"The round needs {counted(needed - len(ready), 'more site')}, and has waited {self.limit.seconds:g} "
                f"seconds for {listing([site for site in wanted if site not in ready], 10)}. Start or mend those "
                "sites, and run this command again, which goes on from the last finished round."
            )
        return ready

    def encode(self, payload: Payload) -> bytes:
        """Return the bytes of a request, which always carries the coordinator's description."""
        return Payload({**payload.values, "description": self._description}, payload.arrays).encode()

    def ask(
        self, request: Request, payloads: Iterable[tuple[str, Payload]], weight_bytes: int = 0
    ) -> Iterator[tuple[str, Payload | Failure]]:
        """Send each site its payload, and yield each reply, which may have ``weight_bytes`` of weights."""
        encoded = ((site, self.encode(payload)) for site, payload in payloads)
        for site, reply in self.network.ask(request, encoded, self.limit, weight_bytes + SPARE_BYTES):
            yield site, reply if isinstance(reply, Failure) else decode_reply(reply)

    def note_counts(self, site: str, reply: Payload) -> None:
        """Take over the numbers of rows in a site's reply, or raise ``UnusableError``."""
        has_validation_rows = reply.number("validation_rows", 0, _MAX_ROWS) > 0
        self.rows[site] = reply.number("rows", 1, _MAX_ROWS)
        self.validating.discard(site)
        if has_validation_rows:
            self.validating.add(site)

    def _enrol(self, connections: Mapping[str, str]) -> None:
        """Ask the sites that have connected anew to compare their models with the coordinator's.

        A refused site is also asked again after a while, since it may only have been slow to load its model.
        """
        new = {
            site: connection
            for site, connection in connections.items()
            if self._enrolled.get(site) != connection or self._refused.get(site, math.inf) <= time.monotonic()
        }
        self._enrolled |= new
        for site, reply in self.ask(Request.DESCRIBE, ((site, Payload()) for site in new)):
            try:
                self.note_counts(site, checked(reply))
            except UnusableError as error:
                self._refused[site] = time.monotonic() + _SECONDS_BETWEEN_ENROLMENTS
                warn(f"Site {site} is refused, because {error}.")
            else:
                self._refused.pop(site, None)
                print_safely(f"Site {site} has joined, with {counted(self.rows[site], 'training row')}.")


def checked(reply: Payload | Failure) -> Payload:
    """Return a reply's payload, or raise ``UnusableError`` with the reason why there is none."""
    if isinstance(reply, Failure):
        raise UnusableError(reply.reason)
    return reply


def decode_reply(data: bytes) -> Payload | Failure:
    """Read a site's reply. If that reports a failure, the words for it are the coordinator's, and never the site's."""
    try:
        reply = Payload.decode(data)
    except UnusableError as error:
        return Failure(str(error))
    named = reply.values.get("differences")
    if isinstance(named, list) and (aspects := [aspect for aspect in ASPECTS if aspect in named]):
        return Failure(f"it differs from the coordinator in its {listing(aspects, len(ASPECTS))}")
    if "failure" in reply.values:
        return Failure("it met an error, which only its own terminal shows")
    return reply
