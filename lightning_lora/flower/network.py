"""The coordinator's connection to the sites, through a Flower ``Grid``."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from lightning_lora.core.text import size as size_text
from lightning_lora.flower.credentials import read_public_keys
from lightning_lora.flower.records import MESSAGE_TYPES, content_bytes, payload_bytes, payload_record
from lightning_lora.flower.secure_aggregation import secure_mean
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.network import Failure, SecureMean, TimeLimit, Traffic
from lightning_lora.sites.payloads import Request

Connection = AbstractContextManager[tuple[Grid, Context]]
"""A context within which a run is open on a SuperLink."""

_DISCONNECTED = Failure("it lost its connection")
_EXPIRED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


class GridNetwork:
    """A ``Network`` whose sites are the nodes that have proved to own one of the keys in the coordinator's folder."""

    def __init__(self, grid: Grid, context: Context, folder: Path) -> None:
        self.traffic: dict[str, Traffic] = {}
        self._grid = grid
        self._context = context
        self._site_of_key = read_public_keys(folder, Federation.read(folder, is_site=False).sites)
        self._node_ids: dict[str, int] = {}

    def online(self) -> dict[str, str]:
        known = [node for node in self._grid.get_nodes() if node.public_key in self._site_of_key]
        nodes = {self._site_of_key[node.public_key]: node for node in known}
        self._node_ids |= {site: node.node_id for site, node in nodes.items()}
        return {site: node.last_activated_at for site, node in nodes.items()}

    def ask(
        self, request: Request, payloads: Iterable[tuple[str, bytes]], limit: TimeLimit, max_bytes: int
    ) -> Iterator[tuple[str, bytes | Failure]]:
        contents = ((site, payload_record(data)) for site, data in payloads)
        for site, reply in self._exchange(MESSAGE_TYPES[request], contents, limit, max_bytes):
            yield site, reply if isinstance(reply, Failure) else payload_bytes(reply)

    def secure_mean(
        self, payloads: Mapping[str, bytes], size: int, min_sites: int, max_weight: int, limit: TimeLimit
    ) -> SecureMean:
        def exchange(contents: Mapping[str, RecordDict], max_bytes: int) -> dict[str, Message | Failure]:
            return dict(self._exchange(MESSAGE_TYPES[Request.TRAIN], contents.items(), limit, max_bytes))

        node_ids = {site: self._node_ids[site] for site in payloads}
        return secure_mean(exchange, self._context, node_ids, payloads, size, min_sites, max_weight)

    def _exchange(
        self, message_type: str, contents: Iterable[tuple[str, RecordDict]], limit: TimeLimit, max_bytes: int
    ) -> Iterator[tuple[str, Message | Failure]]:
        """Send each site a message, and yield its reply, or the reason why there will be none."""
        connections = self.online()
        pending: dict[str, str] = {}  # The site of each message that awaits a reply, by the message's id.
        for site, content in contents:
            if site not in connections:
                yield site, _DISCONNECTED
                continue
            self.traffic.setdefault(site, Traffic()).bytes_down += content_bytes(content)
            # Once its time is up, Flower drops the message, so that a site never starts on a round that is over.
            message = Message(content, self._node_ids[site], message_type, ttl=limit.seconds)
            (message_id,) = self._grid.push_messages([message])
            pending[message_id] = site

        too_late = Failure(f"it did not answer within {limit.seconds:g} seconds")
        for _ in limit.ticks():
            if not pending:
                return
            online = self.online()  # This comes first, since a site may reply and then disconnect.
            for message_id, site in list(pending.items()):
                if replies := list(self._grid.pull_messages([message_id])):
                    del pending[message_id]
                    yield site, self._checked(site, replies[0], max_bytes, online, too_late)
                elif online.get(site) != connections[site]:  # A site that has restarted has forgotten the message.
                    del pending[message_id]
                    yield site, _DISCONNECTED
        for site in pending.values():
            yield site, too_late

    def _checked(
        self, site: str, reply: Message, max_bytes: int, online: Mapping[str, str], too_late: Failure
    ) -> Message | Failure:
        if reply.has_error():  # Its text is not shown, since it may come from the site.
            if site not in online:
                return _DISCONNECTED
            return too_late if reply.error.code in _EXPIRED else Failure("its Flower node reported an error")
        received = content_bytes(reply.content)
        self.traffic[site].bytes_up += received
        if received > max_bytes:
            return Failure(f"its reply has {size_text(received)}, and may have {size_text(max_bytes)}")
        return reply
