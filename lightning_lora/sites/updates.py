"""Collecting one round's updates from the sites, openly or by secure aggregation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.text import counted, one_line
from lightning_lora.errors import InputError, warn
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Client, Upload, byte_count
from lightning_lora.federated.metrics import MetricSums
from lightning_lora.sites.metric_sums import unpack_sums
from lightning_lora.sites.payloads import Payload, Request, UnusableError, under
from lightning_lora.sites.roster import Roster, checked
from lightning_lora.sites.secure import apply_update

_ATTEMPTS = 3


@dataclass
class Outcome:
    """What has come of asking the sites for a round's updates. Each entry is under its site's name.

    Attributes:
        senders: The sites whose updates count.
        failures: Why each other site that was asked does not count.
        local_sums: The metric sums of the weights that a site has just trained.
        epsilons: The epsilon that a private site has spent so far.
    """

    senders: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    local_sums: dict[str, MetricSums] = field(default_factory=dict)
    epsilons: dict[str, float] = field(default_factory=dict)


class UpdateCollector:
    """Asks the ``drawn`` sites to train a round, and asks again while fewer than ``min_sites`` have succeeded."""

    def __init__(
        self, roster: Roster, aggregator: Aggregator, round_: int, drawn: Sequence[str], min_sites: int
    ) -> None:
        self.outcome = Outcome()
        self._roster = roster
        self._aggregator = aggregator
        self._round = round_
        self._drawn = drawn
        self._min_sites = min_sites

    def collect(self, submit: Callable[[int, Arrays], None], settings: DataSettings, is_evaluated: bool) -> None:
        """Pass each valid upload to ``submit``, with its client's index."""

        def attempt(sites: list[str]) -> None:
            payloads = ((site, self._request(site, is_evaluated=is_evaluated)) for site in sites)
            weight_bytes = max(byte_count(self._aggregator.expected_upload(self._client(site))) for site in sites)
            for site, reply in self._roster.ask(Request.TRAIN, payloads, weight_bytes):
                try:
                    upload = self._accept(site, checked(reply), settings)
                except UnusableError as error:
                    self._note_failure(site, str(error))
                else:
                    submit(self._client(site).index or 0, upload)

        self._until_enough(attempt)

    def collect_securely(self) -> Upload:
        """Return the weighted mean of the uploads, as if one client had sent it."""
        aggregator = self._aggregator
        client = aggregator.clients[0]  # All clients start alike under an aggregator that needs only the mean.
        start = aggregator.upload(client, aggregator.start(client, self._round))
        size = sum(array.numel() for array in start.values())
        mean: dict[str, Arrays] = {}

        def attempt(sites: list[str]) -> None:
            # A site that fails before it has shared its keys ends the attempt for all, so it gets only one chance.
            reliable = [site for site in sites if site not in self.outcome.failures]
            if len(reliable) >= self._min_sites:
                sites = reliable
            weights = {site: self._roster.rows[site] if aggregator.weighting == "rows" else 1 for site in sites}
            payloads = {site: self._roster.encode(self._request(site, weight=weights[site])) for site in sites}
            network = self._roster.network
            result = network.secure_mean(payloads, size, self._min_sites, max(weights.values()), self._roster.limit)
            for site, failure in result.failures.items():
                self._note_failure(site, failure.reason)
            if result.mean is not None:
                mean["arrays"] = apply_update(start, result.mean)
                for site, reply in result.replies.items():
                    self._note_success(site, reply)

        self._until_enough(attempt)
        return Upload(client, mean["arrays"])

    def _until_enough(self, attempt: Callable[[list[str]], None]) -> None:
        senders = self.outcome.senders
        for _ in range(_ATTEMPTS):
            others = [site for site in self._drawn if site not in senders]
            attempt(self._roster.wait_for(others, needed=self._min_sites - len(senders)))
            if len(senders) >= self._min_sites:
                return
        raise InputError(
            f"Round {self._round + 1} needs {counted(self._min_sites, 'update')}, and has {len(senders)} after "
            f"{_ATTEMPTS} attempts. See to the sites that are named above. Then start this command again, which goes "
            "on from the last finished round."
        )

    def _client(self, site: str) -> Client:
        return next(client for client in self._aggregator.clients if client.name == site)

    def _request(self, site: str, **values: int) -> Payload:
        client = self._client(site)
        start = under("start", self._aggregator.start(client, self._round))
        return Payload({"round": self._round, **values}, start | under("state", self._aggregator.client_state(client)))

    def _accept(self, site: str, reply: Payload, settings: DataSettings) -> Arrays:
        """Record a site's reply and return its upload, or raise ``UnusableError``."""
        upload = reply.group("upload")
        if reason := self._aggregator.rejection_reason(Upload(self._client(site), upload)):
            raise UnusableError(one_line(reason, 200))  # The reason may quote a name that the site has chosen.
        local_sums = unpack_sums(reply.group("local"), settings) if reply.group("local") else None
        self._roster.note_counts(site, reply)
        self._note_success(site, reply)
        if local_sums is not None:
            self.outcome.local_sums[site] = local_sums
        return upload

    def _note_success(self, site: str, reply: Payload) -> None:
        if isinstance(epsilon := reply.values.get("epsilon"), float) and 0 <= epsilon < math.inf:
            self.outcome.epsilons[site] = epsilon
        self.outcome.senders.append(site)
        self.outcome.failures.pop(site, None)

    def _note_failure(self, site: str, reason: str) -> None:
        self.outcome.failures[site] = reason
        warn(f"Round {self._round + 1} has no update from site {site}, because {reason}.")
