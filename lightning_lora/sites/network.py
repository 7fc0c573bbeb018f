"""What the coordinator needs of whatever carries its messages."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from lightning_lora.sites.payloads import Payload, Request

_SECONDS_BETWEEN_TICKS = 0.2


@dataclass(frozen=True)
class TimeLimit:
    """How long to wait for something, and a function to call meanwhile, which raises if the user has interrupted."""

    seconds: float
    check_interrupt: Callable[[], None]

    def ticks(self) -> Iterator[float]:
        """Yield the seconds that have passed, several times a second, until the time is up."""
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < self.seconds:
            yield elapsed
            self.check_interrupt()
            time.sleep(_SECONDS_BETWEEN_TICKS)


class Failure(NamedTuple):
    """Why a site gave no usable reply, as a clause that starts with "it" or "its"."""

    reason: str


class SecureMean(NamedTuple):
    """The result of a round under secure aggregation.

    Attributes:
        mean: The weighted mean of the updates as one vector, or ``None`` if too few sites stayed to the end.
        replies: The plain values that each site has sent with an update that is in the mean.
        failures: Why each of the other sites dropped out.
    """

    mean: Tensor | None
    replies: dict[str, Payload]
    failures: dict[str, Failure]


@dataclass
class Traffic:
    """The bytes that a site has sent and received."""

    bytes_up: int = 0
    bytes_down: int = 0


class Network(Protocol):
    """The coordinator's connection to the sites, which it knows by name.

    Attributes:
        traffic: What has travelled to and from each site. The caller may clear it.
    """

    traffic: dict[str, Traffic]

    def online(self) -> dict[str, str]:
        """Return the sites that are connected, each with a text that changes whenever the site connects anew."""

    def ask(
        self, request: Request, payloads: Iterable[tuple[str, bytes]], limit: TimeLimit, max_bytes: int
    ) -> Iterator[tuple[str, bytes | Failure]]:
        """Send each site its payload, and yield each site's reply as it comes. A reply may have ``max_bytes``."""

    def secure_mean(
        self, payloads: Mapping[str, bytes], size: int, min_sites: int, max_weight: int, limit: TimeLimit
    ) -> SecureMean:
        """Have the sites train, and return the mean of their updates, of ``size`` values, without seeing any one."""
