"""Both sides of a round under Flower's SecAgg+ (Bell et al., CCS 2020), which masks each site's update.

Flower offers the protocol only for its older interface of strategies and ``FitRes``, so this module adapts to that.
"""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Parameters, Status, bytes_to_ndarray, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict, recorddict_to_fitins, recorddict_to_fitres
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey

from lightning_lora.errors import InputError
from lightning_lora.flower.records import payload_bytes, payload_record
from lightning_lora.sites.network import Failure, SecureMean
from lightning_lora.sites.payloads import Payload, Request, UnusableError
from lightning_lora.sites.roster import SPARE_BYTES, decode_reply
from lightning_lora.sites.secure import LARGEST_CHANGE, update_vector
from lightning_lora.sites.site import Site

Exchange = Callable[[Mapping[str, RecordDict], int], dict[str, Message | Failure]]
"""Sends each site a message's content, and returns the replies, which may have the given number of bytes."""

_MODULUS = 2**32
_MASKED_VALUE_BYTES = 8  # Flower sends each masked value as an int64.
_REPLY = "reply"


def quantization_levels(sites: int) -> int:
    """Return the most levels that a value may be rounded to. Their sum over the sites has to fit in an int32.

    Example:
        >>> quantization_levels(3) == 2**29, quantization_levels(100) == 2**24
        (True, True)
    """
    return 2 ** (31 - sites.bit_length())


def secure_mean(
    exchange: Exchange,
    context: Context,
    node_ids: Mapping[str, int],
    payloads: Mapping[str, bytes],
    size: int,
    min_sites: int,
    max_weight: int,
) -> SecureMean:
    """Run the four stages of the protocol. The arguments are those of ``Network.secure_mean``."""
    workflow = SecAggPlusWorkflow(
        num_shares=1.0,  # Every site shares its keys with all the others.
        reconstruction_threshold=min_sites,  # The sites refuse to unmask the sum of fewer.
        max_weight=float(max_weight),  # Flower's default of 1,000 would overflow for a site with more rows.
        clipping_range=LARGEST_CHANGE,
        quantization_range=quantization_levels(len(payloads)),
        modulus_range=_MODULUS,
    )
    round_ = _Round(exchange, node_ids, payloads, size)
    legacy = LegacyContext(context, strategy=cast(Any, round_))
    legacy.state = RecordDict(
        {MAIN_CONFIGS_RECORD: ConfigRecord({WorkflowKey.CURRENT_ROUND: 1}), MAIN_PARAMS_RECORD: ArrayRecord()}
    )
    try:
        workflow(cast(Any, round_), legacy)
    except (KeyError, ValueError, TypeError):  # Flower does not check the keys and shares that the sites send.
        reason = Failure("its own or another site's keys for secure aggregation were malformed")
        return SecureMean(None, {}, dict.fromkeys(payloads, reason) | round_.failures)
    return SecureMean(round_.mean, round_.replies, round_.failures)


class _Round:
    """Serves the workflow as its strategy and as its grid, and drops a site whose masked vector is malformed."""

    def __init__(
        self, exchange: Exchange, node_ids: Mapping[str, int], payloads: Mapping[str, bytes], size: int
    ) -> None:
        self.mean: torch.Tensor | None = None
        self.replies: dict[str, Payload] = {}
        self.failures: dict[str, Failure] = {}
        self._exchange = exchange
        self._sites = {node_id: site for site, node_id in node_ids.items()}
        self._payloads = payloads
        self._size = size

    def configure_fit(self, *_: Any) -> list[tuple[Any, FitIns]]:
        return [
            (SimpleNamespace(node_id=node_id), FitIns(Parameters([self._payloads[site]], "safetensors"), {}))
            for node_id, site in self._sites.items()
        ]

    def aggregate_fit(self, _round: int, results: list[tuple[Any, FitRes]], _failures: Any) -> tuple[None, Any]:
        _, result = results[0]  # Flower gives every result the mean as its parameters.
        self.mean = torch.tensor(bytes_to_ndarray(result.parameters.tensors[0]))
        self.failures = {site: failure for site, failure in self.failures.items() if site not in self.replies}
        return None, {}

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        contents = {self._sites[message.metadata.dst_node_id]: message.content for message in messages}
        stage = next(iter(contents.values())).config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        accepted = []
        for site, reply in self._exchange(contents, _MASKED_VALUE_BYTES * self._size + SPARE_BYTES).items():
            checked = reply if isinstance(reply, Failure) else self._checked(site, reply, stage)
            if isinstance(checked, Failure):
                self.failures[site] = checked
            else:
                accepted.append(checked)
        # Flower would later ask the others for the key shares of a site that has never sent any, and they would fail.
        if len(accepted) < len(contents) and stage in (Stage.SETUP, Stage.SHARE_KEYS):
            return []
        return accepted

    def _checked(self, site: str, reply: Message, stage: Any) -> Message | Failure:
        if RECORD_KEY_CONFIGS not in reply.content.config_records:
            reported = decode_reply(payload_bytes(reply))
            return reported if isinstance(reported, Failure) else Failure("its update is not masked")
        if stage != Stage.COLLECT_MASKED_VECTORS:
            return reply
        try:
            masked = cast(list[bytes], reply.content.config_records[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS])
            forms = [(array.shape, array.dtype.name) for array in map(bytes_to_ndarray, masked)]
            values = cast(bytes, recorddict_to_fitres(reply.content, keep_input=True).metrics[_REPLY])
            if forms != [((1,), "int64"), ((self._size,), "int64")]:  # These are the site's weight and its update.
                raise UnusableError
            self.replies[site] = Payload.decode(values)
        except (KeyError, ValueError, TypeError, EOFError, MemoryError):
            return Failure("its masked update is malformed")
        return reply


class _NoUpdateError(Exception):
    """The site has no update to mask. The argument is its reply, which says so."""


def masked_reply(site: Site, message: Message, context: Context) -> Message:
    """Answer any stage of the protocol at a site. The site trains in the third, and only a masked update leaves it."""

    def train(message: Message, _context: Context) -> Message:
        (data,) = recorddict_to_fitins(message.content, keep_input=True).parameters.tensors
        reply = site.answer(Request.TRAIN, data)
        if not reply.arrays:
            raise _NoUpdateError(reply)
        request = Payload.decode(data)
        vector = update_vector(reply.group("upload"), request.group("start"))
        result = FitRes(
            Status(Code.OK, ""),
            ndarrays_to_parameters([vector.numpy()]),
            num_examples=request.values["weight"],
            metrics={_REPLY: Payload(reply.values).encode()},
        )
        return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)

    settings = message.content.config_records.get(RECORD_KEY_CONFIGS, ConfigRecord())
    threshold = cast(int, settings.get(Key.THRESHOLD, 0))
    if not settings or (settings.get(Key.STAGE) == Stage.SETUP and threshold < site.federation.min_sites):
        raise InputError(
            f"The coordinator has asked for an update that is not hidden among those of {site.federation.min_sites} "
            "sites, as this site's federation.json requires. Agree on min_sites and secure_aggregation."
        )
    try:
        return secaggplus_mod(message, context, train)
    except _NoUpdateError as error:
        return Message(payload_record(error.args[0].encode()), reply_to=message)
